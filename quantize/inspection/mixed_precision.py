"""`choose_widths`: gives bits to the layers where they buy the most accuracy."""

from __future__ import annotations

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from quantize import progress
from quantize.analysis.channels import weight_users
from quantize.data import Collected, collect
from quantize.errors import QuantizeError
from quantize.inspection import comparison
from quantize.inspection.remedies import rule_for
from quantize.inspection.tflite import File
from quantize.litert.building import build
from quantize.passes.compilation import Compilation
from quantize.passes.precision import solver
from quantize.preparation import lower_program, prepare
from quantize.settings import Rule, Rules, Settings, read_rules

_NARROW, _WIDE = 4, 8
_EVERY_LAYER = "."
_LEAST_TO_SPLIT = 24  # Samples.


@dataclasses.dataclass(frozen=True)
class _Upgrade:
    """Layers that get more bits together, since they share weights or a tensor."""

    layers: tuple[str, ...]
    bytes: int = 0
    error: float = 0.0  # That it removes.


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
    def figures(self) -> comparison.Comparison:
        return comparison.measure(
            comparison.paired_run(self._qmodel, File(self._content), self._data)
        )

    @functools.cached_property
    def _float(self) -> Compilation:
        """The model as lowered, on which the precision solver's estimates are made."""
        samples, settings = (
            self._data.fit_to(self.program.inputs, self.program.batch_size),
            self._qmodel.plan.settings,
        )
        # Trials have rules of their own, which would leave the solver nothing to choose.
        open_settings = Settings(
            target=settings.target, per_channel=settings.per_channel, allow_float=True
        )
        program, graph = lower_program(
            self.program, open_settings, [x.shape[1:] for x in samples.inputs]
        )
        return Compilation(graph, open_settings, program, samples)

    def weight_upgrades(self, fixed: Sequence[Rule]) -> list[_Upgrade]:
        """Returns the narrow weights, with those that cost the most for their size first."""
        c, upgrades = self._float, []
        narrow = {op.layer for op in self._qmodel.plan.ops if op.weights.bits == _NARROW}
        for weights, ops in weight_users(c.graph).items():
            is_fixed = any(rule.matches(name) for rule in fixed for op in ops for name in op.nodes)
            if ops[0].layer in narrow and not is_fixed:
                size = math.ceil(math.prod(c.evaluate(weights).shape) * (_WIDE - _NARROW) / 8)
                error = sum(c.weight_error(op, _NARROW) for op in ops)
                upgrades.append(_Upgrade(tuple(dict.fromkeys(op.layer for op in ops)), size, error))
        return sorted(upgrades, key=lambda upgrade: -upgrade.error / upgrade.bytes)

    def activation_upgrades(self) -> list[_Upgrade]:
        """Returns the layers in the order in which the precision solver would widen them."""
        return [_Upgrade(layers) for layers in solver.widening_order(self._float)]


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
            by_error = sorted(self._upgrades, key=lambda upgrade: -upgrade.error)
            choices = _fitting(self._upgrades, room), _fitting(by_error, room)
            chosen = max(choices, key=lambda choice: sum(upgrade.error for upgrade in choice))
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
