"""Looks the samples over before calibration: for constant ones, and for a few far larger ones.

A large sample may be the very event that the model is there to find, or a glitch that would
coarsen every range. Only the model can tell, so it is asked.
"""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from quantize.analysis import observation
from quantize.data import Samples
from quantize.errors import DataError
from quantize.ir.graph import LoweredGraph
from quantize.ir.ops import Tensor
from quantize.ir.program import Program
from quantize.simulation.executor import Executor, batches
from quantize.simulation.simulator import FloatSimulator

# A sample this many times larger than nine tenths of the others costs them 3 bits; at 256 times,
# all 8.
_LARGE, _HUGE = 8, 256
_GLITCH_SHARE = 0.03  # More huge samples than this are part of the data, whatever they cost.
_TOLERANCE = 0.05  # Of the span of an output, within which a result counts as the same.
_USUAL_ROWS, _TRIED_ROWS = 128, 32


def screen(program: Program, lowered: LoweredGraph, samples: Samples) -> Samples:
    """Returns the samples to calibrate on. Large ones that stay are marked as `rare`."""
    _refuse_ambiguous(program, samples)
    samples = _refuse_constant(program, samples)
    ratios = _size_ratios(samples)
    large = np.flatnonzero(ratios > _LARGE)
    if program.states or len(samples) < 4 or not large.size:
        return samples
    large = large[np.argsort(-ratios[large])]
    probe = _Probe(program, lowered, samples.take(ratios <= _LARGE))
    notes, count = [], 0

    huge = int(np.sum(ratios > _HUGE))
    if 0 < huge <= max(1, _GLITCH_SHARE * len(samples)):
        glitches = samples.take(large[:huge])
        if probe.clipping_changes(glitches) and probe.covering_changes(glitches):
            count = huge
            message = (
                f"Calibration left out {_described(ratios[large[:huge]])}, because a range that "
                "covered those would round all others to zero. The file clips such inputs, and its "
                "results for them are wrong. If they matter, rescale them outside the model, as "
                "with a logarithm."
            )
            warnings.warn(message, stacklevel=4)
            notes.append(f"warning: {message}")
    first = count
    while count < min(large.size, first + _TRIED_ROWS):
        if probe.clipping_changes(samples.take(large[count : count + 1])):
            break
        count += 1
    if count > first:
        described = _described(ratios[large[first:count]])
        notes.append(f"calibration left out {described}, as clipping those changes no result")
    if count < large.size:
        notes.append(f"the ranges cover {_described(ratios[large[count:]])}")
    rare = ratios > _LARGE if count < large.size else None
    samples = dataclasses.replace(samples, notes=(*samples.notes, *notes), rare=rare)
    return samples.take(np.setdiff1d(np.arange(len(samples)), large[:count]))


def _described(ratios: np.ndarray) -> str:
    return f"{len(ratios)} of the samples, up to {ratios.max():,.0f} times as large as the usual"


def _refuse_ambiguous(program: Program, samples: Samples) -> None:
    kinds = {(port.shape, port.dtype) for port in program.inputs}
    is_named = isinstance(program.input_structure, Mapping)
    if samples.is_by_position and is_named and len(kinds) < len(program.inputs):
        raise DataError(
            f"The model takes its inputs by name, and a list cannot say which array is which. Give "
            f"a dict with the keys {[port.name for port in program.inputs]}."
        )


def _refuse_constant(program: Program, samples: Samples) -> Samples:
    """One constant input among others may be meant, such as a mask of ones or a first state."""

    def is_constant(x: np.ndarray) -> bool:
        if len(x) == 1:
            return bool(x.size > 1 and x.min() == x.max())
        return all(np.array_equal(row, x[0]) for row in x[1:])

    pairs = list(zip(program.inputs, samples.inputs))
    reals = [port.name for port, x in pairs if x.dtype.kind == "f" and is_constant(x)]
    if reals and not program.states and all(x.dtype == object or is_constant(x) for _, x in pairs):
        raise DataError(
            f"The samples for {reals[0]!r} are all the same, so they show nothing of the ranges "
            "that real inputs need. Give a few hundred real samples, scaled as in training."
        )
    zeros = [port.name for port, x in pairs if port.name in reals and not x[0].any()]
    notes = [f"warning: every sample for {x!r} is zero, so it has no range" for x in zeros]
    return dataclasses.replace(samples, notes=(*samples.notes, *notes))


def _size_ratios(samples: Samples) -> np.ndarray:
    """Returns how many times larger each sample is than nine tenths of them."""
    ratios = np.zeros(len(samples))
    for x in samples.inputs:
        if x.dtype.kind == "f" and x.size:
            rows = x.reshape(len(x), -1)
            peaks = np.maximum(rows.max(1), -rows.min(1))
            if usual := np.quantile(peaks, 0.9, method="lower"):  # Silence loses nothing.
                ratios = np.maximum(ratios, peaks / np.float64(usual))
    return ratios


class _Probe:
    """Runs the float model with one effect of quantization at a time."""

    def __init__(self, program: Program, lowered: LoweredGraph, usual: Samples) -> None:
        self._usual = usual.take(usual.tuning_order(is_series=False)[:_USUAL_ROWS])
        values = {variable.tensor: variable.value for variable in program.variables}
        self._executor = Executor(program, lowered, values)
        self._extremes = observation.observe(self._executor, self._usual).extremes
        self._results = self._run(self._usual)

    def clipping_changes(self, large: Samples) -> bool:
        """Says whether large samples get other results within the ranges of the usual ones."""
        clip = {
            name: lambda x, ends=ends: np.clip(x, *ends) for name, ends in self._extremes.items()
        }
        exact = self._run(large)
        return self._differ(exact, self._run(large, clip), exact)

    def covering_changes(self, large: Samples) -> bool:
        """Says whether the usual samples get other results at 8 bits of the large ones' range."""
        rounders = {}
        for tensor, x in zip(self._executor.lowered.inputs, large.inputs):
            if tensor.is_real and (scale := np.abs(x).max() / 127):
                rounders[tensor.name] = lambda x, scale=scale: np.round(x / scale) * scale
        return self._differ(self._results, self._run(self._usual, rounders), self._run(large))

    def _differ(self, *results: list[np.ndarray]) -> bool:
        """Compares the first two. The third, of large samples, tells probabilities from others."""
        for usual, exact, actual, large in zip(self._results, *results):
            if exact.shape != actual.shape:
                return True
            if exact.dtype.kind != "f" or not usual.size:
                if not np.array_equal(exact, actual):
                    return True
                continue
            is_probability = all(((x >= 0) & (x <= 1)).all() for x in (usual, large))
            span = (
                1 if is_probability and large.max(initial=0) + usual.max() > 0.5 else np.ptp(usual)
            )
            if not np.allclose(exact, actual, rtol=0, atol=_TOLERANCE * span):
                return True
        return False

    def _run(
        self, samples: Samples, changes: Mapping[str, Callable[[np.ndarray], np.ndarray]] = {}
    ) -> list[np.ndarray]:
        """Returns each output as one flat array, with `changes` made to the tensors they name."""

        def change(simulator: FloatSimulator, tensor: Tensor, value: Any) -> None:
            if tensor.name in changes:
                simulator.admit(tensor, changes[tensor.name](np.asarray(value)))

        executor, results = self._executor, []
        for batch in batches(executor.program, samples):
            visit = functools.partial(change, executor.simulator(batch))
            results.append(executor.run(batch, visit))
        return [np.concatenate(parts, axis=None) for parts in zip(*results)]
