"""The samples that a quantized model keeps, on which `export` checks and measures its file."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np

from quantize.data.samples import Samples

HELD_OUT = 0.2  # The share at the end of `Samples.tuning_order` that tuning never fits.
_LEAST, _MOST = 16, 256
_MOST_VALUES = 2**24  # They stay in memory as long as the model does.


@dataclasses.dataclass(frozen=True, eq=False)
class Examples(Samples):
    """The held-out samples, with the most extreme ones beside them."""

    fitted: int = 0  # How many of them tuning may have fitted, since there were too few others.
    effort: str = "best"  # As given to `prepare`.
    extremes: Samples | None = None  # Those that matter to the most tensors come first.
    # For a tensor's name, the rows of `extremes` at which it is least and greatest.
    extreme_rows: Mapping[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)
    others: tuple[int, ...] = ()  # The rows of `extremes` that are not among these samples too.

    def with_extremes(self) -> Samples:
        return (
            self.joined(self.extremes.take(np.array(self.others, int))) if self.extremes else self
        )


def hold_out(
    samples: Samples,
    effort: str,
    is_series: bool,
    extreme_rows: Mapping[str, Sequence[int]] | None = None,
) -> Examples:
    """Returns the samples that tuning leaves alone, and some more if those are too few to judge by.

    They stay among the calibration samples, since a range must cover them too.
    """
    total, extreme_rows = len(samples), extreme_rows or {}
    rare = [] if samples.rare is None else np.flatnonzero(samples.rare).tolist()
    unfitted = math.ceil(total * HELD_OUT) if effort == "best" else total
    room = max(_LEAST, min(_MOST_VALUES // max(1, sum(x[0].size for x in samples.inputs)), _MOST))
    last = samples.tuning_order(is_series)[-min(max(_LEAST, unfitted), room) :]
    held = samples.take(chosen := np.setdiff1d(last, rare))

    # The model's last tensors decide what the user sees, so their rows come first among equals.
    votes = collections.Counter(row for rows in reversed([*extreme_rows.values()]) for row in rows)
    ranked = [row for row, _ in votes.most_common(room)]
    places = {row: i for i, row in enumerate(dict.fromkeys([*ranked, *rare[:_LEAST]]))}
    return Examples(
        held.inputs,
        held.labels,
        held.notes,
        fitted=max(0, len(held) - unfitted),
        effort=effort,
        extremes=samples.take(np.array(list(places))) if places else None,
        extreme_rows={
            name: tuple(places[row] for row in rows if row in places)
            for name, rows in extreme_rows.items()
        },
        others=tuple(i for row, i in places.items() if row not in chosen),
    )
