"""Measures a file against the float model, on the samples that its quantized model kept."""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from quantize.analysis.scores import Accuracy
from quantize.calibration import imported_ranges
from quantize.data import Samples
from quantize.errors import DataError, ModelError
from quantize.inspection.outputs import score_outputs
from quantize.inspection.paired_runs import PairedRun
from quantize.inspection.tflite import File
from quantize.litert.building import build
from quantize.simulation.float_model import FloatModel
from quantize.simulation.model import QuantizedModel

# A first look takes as many samples as move so many values through the file: about a second's work.
_FIRST_LOOK_VALUES, _FIRST_LOOK_SAMPLES = 2**28, 24
_CLEAR_MARGIN = 2  # Times under the limits of error, at which more samples cannot turn the verdict.


def measure_file(qmodel: QuantizedModel, content: bytes) -> Accuracy | None:
    """Returns None if there are no samples, as in a model that was loaded."""
    if (examples := qmodel.examples) is None:
        return None
    pair = paired(qmodel, content, examples)
    values = sum(math.prod(tensor.shape) for tensor in pair.file.tensors) // pair.call_size
    count = min(max(_FIRST_LOOK_VALUES // max(values, 1), _FIRST_LOOK_SAMPLES), len(examples))

    def measured(samples: Samples, fitted: int) -> Accuracy:
        pair.samples = samples
        return Accuracy(len(samples), score_outputs(pair)[0], min(fitted, len(samples)))

    # Labels may be sorted, and a stateful model's samples follow one another.
    rows = np.arange(count) * (count if qmodel.program.states else len(examples)) // count
    first = measured(examples.take(rows), examples.fitted)
    has_rare = examples.extremes is not None and examples.extremes.rare is not None
    is_clear = not has_rare and not first.is_far(_CLEAR_MARGIN)
    if is_clear and count < len(examples):
        return first
    # A few samples may show neither a rare class nor how far the results really vary.
    everything = examples if qmodel.program.states else examples.with_extremes()
    second = measured(everything, examples.fitted + len(everything) - len(examples))
    if not has_rare:
        return first if is_clear and not second.is_far() else second
    # The size of rare samples' values would hide the error on all the others.
    pairs = zip(first.outputs, second.outputs)
    outputs = [b if b.is_classifier or b.sqnr < a.sqnr else a for a, b in pairs]
    return dataclasses.replace(second, outputs=tuple(outputs))


def paired(qmodel: QuantizedModel, content: bytes, samples: Samples) -> PairedRun:
    """A file that does not take the samples' shapes gives way to the same model at those."""
    program = qmodel.program
    # The source of a model that trains from scratch has only its initial weights.
    reference = FloatModel(program, qmodel.parameter_values() if qmodel.schedule else None)
    try:
        return PairedRun(program, qmodel.plan, File(content), samples, reference)
    except (DataError, ModelError):
        return PairedRun(program, qmodel.plan, File(build(qmodel).content), samples, reference)


def is_users_choice(qmodel: QuantizedModel) -> bool:
    """Says whether the user chose bit widths or trained, and so answers for the accuracy."""
    settings = qmodel.plan.settings
    sources = zip(qmodel.program.variables, qmodel.parameters)
    return bool(
        (settings.weight_bits, settings.activation_bits) != (8, 8)
        or any(rule.weight_bits or rule.activation_bits for rule in settings.rules)
        or qmodel.schedule
        or imported_ranges.is_trained(qmodel.plan)
        or np.any(qmodel.range_stretch)
        or not all(np.array_equal(source.value, now) for source, now in sources)
    )
