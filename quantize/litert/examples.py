"""The shapes of the file's inputs, and inputs of those shapes to simulate and check it on."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from graph_transforms.attributes import Shape
from quantize.errors import ExportError
from quantize.ir.ops import Tensor
from quantize.settings import check_choice
from quantize.simulation.model import QuantizedModel
from quantize.targets import TARGETS

Sizes = tuple[int, ...]
_MAX_TRIES = 81


def _size(what: str, size: Any) -> int | None:
    if size is None or size == -1:
        return None
    if not isinstance(size, numbers.Integral) or isinstance(size, bool) or int(size) < 1:
        raise ExportError(f"{what} is {size!r}, but must be a positive integer, or None for any.")
    return int(size)


def _by_name(asked: Any, names: Sequence[str]) -> Mapping[str, Any]:
    if asked is None or isinstance(asked, Mapping):
        return asked or {}
    if not isinstance(asked, Sequence | tf.TensorShape) or isinstance(asked, str):
        raise ExportError(
            f"input_shapes is {asked!r}, but must be a shape, or a list or dict of them."
        )
    is_list = len(asked) and isinstance(asked[0], Sequence | tf.TensorShape)
    shapes = asked if is_list else [asked]
    if len(shapes) != len(names):
        raise ExportError(f"input_shapes has {len(shapes)} shapes for {len(names)} inputs.")
    return dict(zip(names, shapes))


def usual_shapes(qmodel: QuantizedModel, batch_size: Any = 1) -> list[Any]:
    """Returns the inputs' full shapes, with the sizes that the samples had."""
    baked = qmodel.program.batch_size
    leading = (batch_size,) if baked is None else (baked,) if baked else ()
    return [(*leading, *shape) for shape in qmodel.sample_shapes]


def file_shapes(qmodel: QuantizedModel, batch_size: int | None, asked: Any) -> list[Shape]:
    """Returns the full shape of each of the file's inputs. None marks a size that stays open."""
    ports, baked = qmodel.program.inputs, qmodel.program.batch_size
    batch_size = _size("batch_size", batch_size)
    if baked is not None and batch_size not in (1, baked):
        fact = f"a batch size of {baked} built into it" if baked else "no batch axis"
        raise ExportError(
            f"The model has {fact}, so batch_size cannot be {batch_size}. Leave batch_size out, "
            "or build the model with an open batch size."
        )
    shapes = dict(zip((port.name for port in ports), usual_shapes(qmodel, batch_size)))
    for name, shape in _by_name(asked, list(shapes)).items():
        check_choice("A name in input_shapes", name, shapes)
        shapes[name] = tuple(_size(f"A size for {name!r}", size) for size in shape)
    for port, shape in zip(ports, shapes.values()):
        if not tf.TensorShape(shape).is_subtype_of(tf.TensorShape(port.shape)):
            raise ExportError(
                f"The input {port.name!r} has the shape {port.shape}, so it cannot be exported as "
                f"{shape}. Give the full shape, with its batch axis. A size can change only if it "
                "is None in the model, or in `input_shapes` of `prepare`."
            )
    target = qmodel.plan.settings.target
    if not TARGETS[target].has_open_sizes and any(None in shape for shape in shapes.values()):
        raise ExportError(
            f"The target {target!r} plans its memory ahead, so it has no dynamic sizes. Give every "
            "size in batch_size and input_shapes."
        )
    return list(shapes.values())


def candidates(qmodel: QuantizedModel, shapes: Sequence[Sizes]) -> Iterator[list[np.ndarray]]:
    """Yields inputs, the most telling first: calibration samples, or else noise in their range.

    Integers may be indices, lengths or divisors, so the model may reject some made-up values.
    """
    if qmodel.examples is not None:
        yield [np.resize(x, shape) for x, shape in zip(qmodel.examples.inputs, shapes)]
        return
    plan, bounds = qmodel.plan, qmodel.bounds().numpy()
    random = np.random.default_rng(0)

    def choices(tensor: Tensor, shape: Sizes) -> list[np.ndarray]:
        dtype = tf.as_dtype(tensor.dtype)
        if dtype.is_floating:
            low, high = bounds[plan.range_numbers[tensor.name]] if tensor.is_real else (0, 1)
            return [random.uniform(low, high, shape).astype(dtype.as_numpy_dtype)]
        if dtype == tf.string:
            return [np.full(shape, b"0", object)]
        spans = [(0, 256 if dtype == tf.uint8 else 2), (0, 1), (1, 2)]
        return [random.integers(*ends, shape).astype(dtype.as_numpy_dtype) for ends in spans]

    combinations = itertools.product(*map(choices, plan.inputs, shapes))
    yield from map(list, itertools.islice(combinations, _MAX_TRIES))
