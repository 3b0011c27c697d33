"""The samples that a quantized model keeps, on which `export` checks and measures its file."""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from quantize.data.samples import Samples

HELD_OUT = 0.2  # The share at the end of `Samples.tuning_order` that tuning never fits.
_LEAST, _MOST = 16, 256
_MOST_VALUES = 2**24  # They stay in memory as long as the model does.


@dataclasses.dataclass(frozen=True, eq=False)
class Examples(Samples):
    fitted: int = 0  # How many of them tuning may have fitted, since there were too few others.
    effort: str = "best"  # As given to `prepare`.


def hold_out(samples: Samples, effort: str, is_series: bool) -> Examples:
    """Returns the samples that tuning leaves alone, and some more if those are too few to judge by.

    They stay among the calibration samples, since a range must cover them too.
    """
    total = len(samples)
    unfitted = math.ceil(total * HELD_OUT) if effort == "best" else total
    room = _MOST_VALUES // max(1, sum(x[0].size for x in samples.inputs))
    count = min(total, max(_LEAST, min(unfitted, room, _MOST)))
    rows = samples.tuning_order(is_series)[-count:]
    held = samples.take(np.sort(rows))
    return Examples(held.inputs, held.labels, held.notes, max(0, count - unfitted), effort)
