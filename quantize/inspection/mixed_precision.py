"""`choose_widths`: gives bits to the layers where they buy the most accuracy."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from quantize import progress
from quantize.data import Collected, collect
from quantize.errors import QuantizeError
from quantize.inspection import comparison, overview, sensitivity
from quantize.inspection.layers import Neighbours
from quantize.inspection.paired_runs import PairedRun
from quantize.inspection.remedies import rule_for
from quantize.inspection.tflite import File
from quantize.kernels import KERNELS
from quantize.litert.building import build
from quantize.preparation import prepare
from quantize.settings import Rule, Rules, read_rules

_NARROW, _WIDE = 4, 8
_EVERY_LAYER = "."
# Shares are estimates, so each layer is taken to cost at least this part of an even share.
_LEAST_SHARE = 0.05
_LEAST_TO_SPLIT = 24  # Samples.


@dataclasses.dataclass(frozen=True)
class _Upgrade:
    """Layers that get more bits together, since they share weights or a tensor."""

    layers: tuple[str, ...]
    bytes: int = 0
    share: float = 0.0  # Of the error.


class _Trial:
    """A real file, made with some rules, and measured."""

    def __init__(self, qmodel: Any, export_options: Mapping[str, Any], data: Collected) -> None:
        self.program = qmodel.program
        self._content = build(qmodel, **export_options)[0]
        self.rules, self.bytes = qmodel.plan.settings.rules, len(self._content)
        self._qmodel, self._data = qmodel, data
        if export_options.get("input_shapes"):  # Which need not be those of the samples.
            self._content = build(qmodel)[0]

    @functools.cached_property
    def _pair(self) -> PairedRun:
        return comparison.paired_run(self._qmodel, File(self._content), self._data)

    @functools.cached_property
    def figures(self) -> comparison.Comparison:
        return comparison.measure(self._pair)

    def weight_upgrades(self, fixed: Sequence[Rule]) -> list[_Upgrade]:
        """Returns the narrow weights, with those that cost the most for their size first."""
        shares = collections.defaultdict[str, float](float)
        for score in sensitivity.score_layers(self._pair)[0]:
            shares[score.name] += score.share
        readers = collections.defaultdict(list)
        for op in self._qmodel.plan.ops:
            is_fixed = any(rule.matches(name) for rule in fixed for name in op.nodes)
            if KERNELS[op.kernel].weights and op.weights.bits == _NARROW and not is_fixed:
                readers[op.inputs[1]].append(op.layer)
        values = overview.stored_operands(self._qmodel.executor())
        sizes = collections.Counter[tuple[str, ...]]()
        for weights, layers in readers.items():
            count = math.prod(values[weights].shape) if weights in values else 1
            sizes[tuple(dict.fromkeys(layers))] += math.ceil(count * (_WIDE - _NARROW) / 8)

        upgrades = [
            _Upgrade(names, size, sum(map(shares.__getitem__, names)) + _LEAST_SHARE / len(sizes))
            for names, size in sizes.items()
        ]
        return sorted(upgrades, key=lambda upgrade: -upgrade.share / upgrade.bytes)

    def activation_upgrades(self) -> list[_Upgrade]:
        """Returns each layer with its readers, with the costliest first."""
        scores, sites = sensitivity.score_layers(self._pair)
        neighbours = Neighbours(self._pair.lowered.ops)
        ranked = sorted(zip(scores, sites), key=lambda pair: -pair[0].share)
        return [_Upgrade(tuple(names)) for _, site in ranked if (names := neighbours.around(site))]


def _rules(upgrades: Sequence[_Upgrade], others: int, **fields: Any) -> tuple[Rule, ...]:
    names = sorted({layer for upgrade in upgrades for layer in upgrade.layers})
    rest = Rule(_EVERY_LAYER, weight_bits=others)
    return (rule_for(names, weight_bits=_WIDE, **fields), rest) if names else (rest,)


def _fitting(upgrades: Sequence[_Upgrade], room: int) -> list[_Upgrade]:
    chosen = []
    for upgrade in upgrades:
        if upgrade.bytes <= room:
            chosen.append(upgrade)
            room -= upgrade.bytes
    return chosen


class _Search:
    def __init__(self, make: Callable[[tuple[Rule, ...]], _Trial], fixed: tuple[Rule, ...]) -> None:
        self._make, self._fixed = make, fixed
        self.narrowest = make(_rules((), _NARROW))

    @functools.cached_property
    def _upgrades(self) -> list[_Upgrade]:
        return self.narrowest.weight_upgrades(self._fixed)

    @functools.cached_property
    def _widest(self) -> _Trial:
        return self._make(_rules((), _WIDE))

    def within(self, max_bytes: int) -> _Trial:
        """Spends a budget that the narrowest file meets."""
        room = max_bytes - self.narrowest.bytes
        while True:
            # By worth alone, small layers could crowd out a large one that matters more.
            by_share = sorted(self._upgrades, key=lambda upgrade: -upgrade.share)
            choices = _fitting(self._upgrades, room), _fitting(by_share, room)
            chosen = max(choices, key=lambda choice: sum(upgrade.share for upgrade in choice))
            if not chosen:
                return self.narrowest
            is_all = len(chosen) == len(self._upgrades)
            trial = self._widest if is_all else self._make(_rules(chosen, _NARROW))
            if trial.bytes <= max_bytes:
                return trial
            room = sum(upgrade.bytes for upgrade in chosen) - (trial.bytes - max_bytes)

    def smallest(self, meets: Callable[[_Trial], bool]) -> _Trial:
        """Returns the file with the fewest upgrades that meets a goal, or else the widest one."""
        if meets(self.narrowest):
            return self.narrowest
        if meets(self._widest):
            return self._bisect(self._upgrades, self._widest, meets, _NARROW)
        finest = self._make((Rule(_EVERY_LAYER, weight_bits=_WIDE, activation_bits=16),))
        if not meets(finest):
            return finest
        upgrades = self._widest.activation_upgrades()
        return self._bisect(upgrades, finest, meets, _WIDE, activation_bits=16)

    def _bisect(
        self,
        upgrades: Sequence[_Upgrade],
        best: _Trial,
        meets: Callable[[_Trial], bool],
        others: int,
        **fields: Any,
    ) -> _Trial:
        """`best` has all of the upgrades, and meets the goal; a file with none does not."""
        failing, passing = 0, len(upgrades)
        while passing - failing > 1:
            count = (failing + passing) // 2
            trial = self._make(_rules(upgrades[:count], others, **fields))
            if meets(trial):
                best, passing = trial, count
            else:
                failing = count
        return best


def choose_widths(
    model: Any,
    data: Any,
    *,
    max_bytes: int | None = None,
    max_changed: float | None = None,
    min_accuracy: float | None = None,
    min_sqnr: float | None = None,
    validation_data: Any = None,
    export_options: Mapping[str, Any] | None = None,
    rules: Rules = (),
    max_samples: int = 1024,
    **options: Any,
) -> tuple[Rule, ...]:
    """Returns rules with which `prepare(model, data, rules=..., **options)` meets the limits.

    With `max_bytes` alone, the bytes are spent on 8-bit weights where they help most. With a limit
    on accuracy, as few layers as will meet it go from 4-bit weights to 8, then to 16-bit
    activations. Every candidate is exported and run.

    Args:
      model: as for `prepare`.
      data: as for `prepare`.
      max_bytes: the most that the file may hold.
      max_changed: the largest share of predictions that may differ from the float model's.
      min_accuracy: the least top-1 accuracy, as a share. It needs labels.
      min_sqnr: the least ratio of signal to error at the outputs, in decibels.
      validation_data: the samples to measure on. Without them, `max_changed` and `min_sqnr` must
        also hold on a third of `data` for a file that was tuned to the rest.
      export_options: the keywords that `export` will get.
      rules: settings that stay as they are. They come first in the result.
      max_samples: as for `prepare`.
      **options: other keywords of `prepare`.

    Raises:
      QuantizeError: if no choice meets the limits. It gives the best figure that was reached.
    """
    floors: dict[str, Any] = {"max_changed": max_changed, "min_accuracy": min_accuracy}
    for name, share in floors.items():
        if share is not None and not 0 <= share <= 1:
            raise QuantizeError(f"{name} is {share!r}, but must be a share from 0 to 1.")
    floors["min_sqnr"] = min_sqnr
    for name, limit in (("max_bytes", max_bytes), ("min_sqnr", min_sqnr)):
        if limit is not None and (not isinstance(limit, numbers.Real) or math.isnan(limit)):
            raise QuantizeError(f"{name} is {limit!r}, but must be a number.")
    has_floor = any(floor is not None for floor in floors.values())
    if max_bytes is None and not has_floor:
        raise QuantizeError("Give a limit: max_bytes, max_changed, min_accuracy or min_sqnr.")
    fixed, data = read_rules(rules), collect(data, max_samples)
    held_out = data if validation_data is None else collect(validation_data, comparison.MAX_SAMPLES)

    with progress.bar("Trying widths", 0) as advance:

        def make(chosen: tuple[Rule, ...]) -> _Trial:
            nonlocal model
            qmodel = prepare(model, data, rules=fixed + chosen, **options)
            model = qmodel.program  # Read and traced once, for all trials.
            advance(1)
            return _Trial(qmodel, export_options or {}, held_out)

        def misses(trial: _Trial) -> str:
            missed = trial.figures.misses(**floors)
            # A file is closer to float on the samples that it was tuned to than on any others.
            if not missed and validation_data is None and (max_changed, min_sqnr) != (None, None):
                samples = data.fit_to(trial.program.inputs, trial.program.batch_size)
                if len(samples) >= _LEAST_TO_SPLIT and not trial.program.states:
                    is_seen = np.arange(len(samples)) % 3 > 0
                    seen, unseen = (
                        [x[rows] for x in samples.inputs] for rows in (is_seen, ~is_seen)
                    )
                    qmodel = prepare(model, seen, rules=trial.rules, **options)
                    figures = _Trial(qmodel, {}, collect(unseen, max_samples)).figures
                    missed = figures.misses(max_changed=max_changed, min_sqnr=min_sqnr)
            return " ".join(missed)

        search = _Search(make, fixed)
        return _choose(search, max_bytes, functools.cache(misses) if has_floor else None).rules


def _choose(
    search: _Search, max_bytes: int | None, misses: Callable[[_Trial], str] | None
) -> _Trial:
    if max_bytes is not None and search.narrowest.bytes > max_bytes:
        raise QuantizeError(
            f"No choice of widths fits in {max_bytes:,} bytes. The smallest file, with 4-bit "
            f"weights wherever they save room, has {search.narrowest.bytes:,}."
        )
    if misses is None:
        assert max_bytes is not None
        return search.within(max_bytes)
    trial = search.smallest(lambda trial: not misses(trial))
    if misses(trial):
        raise QuantizeError(
            "No choice of widths is accurate enough, not even 8-bit weights with 16-bit "
            f"activations. {misses(trial)} Ease the limit, or fine-tune."
        )
    if max_bytes is None or trial.bytes <= max_bytes:
        return trial
    if misses(fitting := search.within(max_bytes)):
        raise QuantizeError(
            f"No choice of widths meets both limits: the accuracy takes {trial.bytes:,} bytes. In "
            f"{max_bytes:,}, this is the best. {misses(fitting)}"
        )
    return fitting
