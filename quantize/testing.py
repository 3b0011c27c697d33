"""Assertions about `.tflite` files, for any test framework. Each raises an AssertionError."""

from __future__ import annotations

import os
from typing import Any

from quantize.data import collect
from quantize.inspection import comparison, tflite
from quantize.inspection.paired_runs import PairedRun
from quantize.simulation.model import QuantizedModel

Path = str | os.PathLike[str]
_DEFAULT_SQNR = 20.0
_LISTED = 5


def assert_fully_integer(path: Path, *, allow_float_io: bool = False) -> None:
    """Fails if the file has a float tensor.

    `allow_float_io` lets through inputs that are quantized at once, and outputs that are
    dequantized last.
    """
    file = tflite.File(path)
    operators = (*file.operators, *file.nested)
    floats = {t: op for op in operators for t in (*op.inputs, *op.outputs) if tflite.is_float(t)}
    if allow_float_io and not file.float_operators():
        floats = {t: op for t, op in floats.items() if t not in (*file.inputs, *file.outputs)}
    if floats:
        listed = [f"{tensor.name!r} at {op.code}" for tensor, op in floats.items()][:_LISTED]
        raise AssertionError(f"{file.path} has {len(floats)} float tensors: {', '.join(listed)}.")


def assert_matches_simulation(
    qmodel: QuantizedModel, path: Path, data: Any, *, max_steps: float = 0.5, max_samples: int = 256
) -> None:
    """Fails if an output of the file is, on average, over `max_steps` from what `qmodel` gives.

    A step is one level of an 8-bit output, and what that would be for a 16-bit one. It is 1/255 of
    the largest value for an output in float, and 1/100 of the values for class numbers and masks.
    """
    program = qmodel.program
    samples = collect(data, max_samples, keeps_extremes=False).fit_to(
        program.inputs, program.batch_size
    )
    pair = PairedRun(program, qmodel.plan, tflite.File(path), samples, qmodel.executor())
    for score, tensor in zip(comparison.measure(pair).outputs, pair.outputs):
        stored = pair.file.before_dequantize(tensor)
        if stored.is_quantized and tflite.bits_of(stored) == 8:
            steps = score.mean_gap / float(stored.scale[0])
        elif stored.is_quantized:  # Its range has headroom.
            steps = score.mean_gap * 255 / (2 * score.peak or 1)
        elif tflite.is_float(stored):
            steps = score.mean_gap * 255 / (score.peak or 1)
        else:
            steps = 100 * (score.changed or 0)
        if not steps <= max_steps:
            raise AssertionError(
                f"The output {score.name!r} of {pair.file.path} is on average {steps:.2f} steps "
                f"from the simulation, where {max_steps:g} is allowed."
            )


def assert_close_to_float(
    model: Any,
    path: Path,
    data: Any,
    *,
    min_sqnr: float | None = None,
    max_changed: float | None = None,
    min_accuracy: float | None = None,
    **options: Any,
) -> None:
    """Fails if the file misses a limit against the float model, and says which layers cost most.

    With no limit given, the outputs' SQNR must be 20 dB. `options` are those of `compare`.
    """
    if min_sqnr is None and max_changed is None and min_accuracy is None:
        min_sqnr = _DEFAULT_SQNR
    data = collect(data, options.pop("max_samples", comparison.MAX_SAMPLES), keeps_extremes=False)
    figures = comparison.compare(model, path, data, layers=False, **options)
    missed = figures.misses(min_sqnr=min_sqnr, max_changed=max_changed, min_accuracy=min_accuracy)
    if missed:
        raise AssertionError(
            f"{' '.join(missed)}\n{comparison.compare(model, path, data, **options)}"
        )
