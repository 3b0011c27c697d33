"""Gives composites, norms and softmax the forms that the lowering rules know.

Converters fold, reorder and reshape a norm's arithmetic in more ways than patterns could list. So
a candidate is run on probe values, and replaced if it gives a scaled and shifted norm.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from graph_transforms.graph import reachable
from quantize.errors import ModelError
from quantize.litert.operators import FileGraph, FileTensor, Operator
from quantize.sources.tflite.constants import constant, is_activation
from quantize.sources.tflite.translation import (
    ELEMENTWISE,
    RESHAPES,
    Producers,
    Translator,
    layer_name,
)
from quantize.sources.tflite.transposes import permuted, transpose

_SUMS = ("MEAN", "SUM")
_SIZE_ARITHMETIC = ("SHAPE", "STRIDED_SLICE", "PACK")
_IN_A_NORM = {*ELEMENTWISE, *_SUMS, *RESHAPES, *_SIZE_ARITHMETIC, "REDUCE_MAX", "BROADCAST_TO"}
# The deviation and mean of each probe. The first two show epsilon.
_PROBES = ((0, 0), (1e-3, 0), (1, 0), (1, 1), (0.1, -0.1), (3, -2), (20, 5), (2, 0))
_TOLERANCE = 1e-3
_CANDIDATES = 4  # How many results past the statistics may be the norm's.


def inline_composites(graph: FileGraph) -> list[Operator]:
    """A composite names an op, such as attention, and holds the operators that compute it."""
    operators = []
    for op in graph.operators:
        if (body := op.calls.get("decomposition")) is None:
            operators.append(op)
            continue
        name = layer_name(op.outputs[0])
        own = {y: y.like(f"{name}/{inner.code}") for inner in body.operators for y in inner.outputs}
        own |= zip(body.inputs, op.inputs, strict=True)
        copies = [
            dataclasses.replace(
                inner,
                inputs=[own.get(x, x) for x in inner.inputs],
                outputs=[own[y] for y in inner.outputs],
            )
            for inner in body.operators
        ]
        operators += inline_composites(FileGraph(copies, [], []))
        pairs = zip(body.outputs, op.outputs, strict=True)
        operators += [Operator("IDENTITY", [own.get(x, x)], [y]) for x, y in pairs]
    return operators


def restore_norms(graph: FileGraph) -> list[Operator]:
    """Rewrites layer, RMS, group and instance norms, and a softmax that is spelled out."""
    producers = {y: op for op in graph.operators for y in op.outputs}
    replaced: dict[Operator, list[Operator]] = {}
    for place, root in enumerate(graph.operators):
        if root.code in ("RSQRT", "SQRT", "EXP"):
            with contextlib.suppress(ModelError):  # It does not run on the probes.
                matches = _matches(root, graph.operators[place:], producers)
                replaced.update([match] if (match := next(matches, None)) else ())
    return [new for op in graph.operators for new in replaced.get(op, [op])]


def _matches(
    root: Operator, later: Sequence[Operator], producers: Producers
) -> Iterator[tuple[Operator, list[Operator]]]:
    """Yields the last operator of a norm, with the operators that replace it."""
    total, operand = _statistic(root, later, producers)
    if total is None or operand is None or total.inputs[1].data is None:
        return
    before = producers.get(operand)
    for x in [before.inputs[0], operand] if before and before.code == "SUB" else [operand]:
        if len(x.shape) != len(total.inputs[0].shape) or not x.shape or not is_activation(x):
            continue
        axes = sorted(set((total.inputs[1].data.ravel() % len(x.shape)).tolist()))
        axes = [axis for axis in axes if x.signature[axis] != 1]
        source = x  # A group norm takes its statistics from a reshaped copy.
        while (op := producers.get(source)) and op.code in RESHAPES:
            source = op.inputs[0]
        for cone in _cones(root, source, later, producers) if axes else ():
            last, (y,) = cone[-1], cone[-1].outputs
            plain = [*cone[:-1], dataclasses.replace(last, activation=None)]
            inputs, roots, results = _probed(plain, source, [x, root.inputs[0], y])
            for form in _forms(root, x, axes, inputs, roots):
                graph = FileGraph(form, [x], form[-1].outputs)
                normalized = np.stack([_run(graph, probe)[0] for probe in inputs])
                if terms := _fitted(normalized.reshape(results.shape), results):
                    yield last, _finished(form, terms, last)


def _statistic(
    root: Operator, later: Sequence[Operator], producers: Producers
) -> tuple[Operator | None, FileTensor | None]:
    """Returns the sum of a root's squares or of the powers, and what was squared or raised."""
    if root.code == "EXP":
        sums = (op for op in later if op.code == "SUM" and op.inputs[0] is root.outputs[0])
        return next(sums, None), root.inputs[0]
    pending = [root]
    for op in pending:
        if op.code in _SUMS:
            square = producers.get(op.inputs[0])
            return op, square.inputs[0] if square and square.code in ELEMENTWISE else None
        if op.code in _IN_A_NORM:
            pending += [producers[x] for x in op.inputs if producers.get(x, root) not in pending]
    return None, None


def _cones(
    root: Operator, source: FileTensor, later: Sequence[Operator], producers: Producers
) -> Iterator[list[Operator]]:
    """Yields the operators from `source` alone to each result of its size that follows `root`."""

    def feeders(op: Operator) -> list[Operator]:
        is_inside = op.code in _IN_A_NORM
        return [producers[x] for x in op.inputs if is_inside and x is not source and x in producers]

    following, count = set(root.outputs), 0
    for op in later:
        if op.code not in _IN_A_NORM or following.isdisjoint(op.inputs):
            continue
        following.update(op.outputs)
        y = op.outputs[0]
        is_whole = math.prod(y.shape) == math.prod(source.shape)
        if op.code in ELEMENTWISE and is_whole and len(y.open_axes) == len(source.open_axes):
            cone = reachable([op], feeders)
            made = {source, *(y for inner in cone for y in inner.outputs)}
            count += 1
            if count > _CANDIDATES or not all(
                inner.code in _IN_A_NORM
                and all(x in made for x in inner.inputs if is_activation(x))
                for inner in cone
            ):
                return
            yield [inner for inner in dict.fromkeys(producers.values()) if inner in cone]


def _probed(
    operators: list[Operator], source: FileTensor, outputs: list[FileTensor]
) -> list[np.ndarray]:
    """Returns each output's values, with a first axis for the probes."""
    rng, graph = np.random.default_rng(0), FileGraph(operators, [source], outputs)
    shape = [size or 3 for size in source.signature]
    probes = (rng.standard_normal(shape, np.float32) * scale + mean for scale, mean in _PROBES)
    return [np.stack(values) for values in zip(*(_run(graph, x) for x in probes))]


def _run(graph: FileGraph, x: np.ndarray) -> list[tf.Tensor]:
    return Translator().run(graph, [tf.constant(x)])


def _forms(
    root: Operator, x: FileTensor, axes: list[int], inputs: np.ndarray, roots: np.ndarray
) -> Iterator[list[Operator]]:
    """Yields the plain spelling of each function that a candidate may be."""
    name = layer_name(root.outputs[0])
    operators: list[Operator] = []

    def emit(code: str, *inputs: FileTensor, like: FileTensor = x, **attrs: object) -> FileTensor:
        operators.append(Operator(code, list(inputs), [like.like(name)], attrs))
        return operators[-1].outputs[0]

    if root.code == "EXP":
        if len(axes) == 1:
            order = [*(axis for axis in range(len(x.shape)) if axis != axes[0]), *axes]
            operators.append(transpose(x, order, rows := permuted(x.like(name), order)))
            rows = emit("SOFTMAX", rows, like=rows, beta=1.0)
            yield [*operators, transpose(rows, np.argsort(order).tolist(), x.like(name))]
        return
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    statistic = x.like(name, shape=shape, open_axes=tuple(set(x.open_axes) - set(axes)))
    for is_centred in (True, False):
        operators, centred, values = [], x, inputs[-1]
        if is_centred:
            centred = emit(
                "SUB", x, emit("MEAN", x, constant(axes), like=statistic, keep_dims=True)
            )
            values = values - values.mean(tuple(axes), keepdims=True)
        # The root's input is a multiple of the variance plus epsilon, such as a sum of squares.
        multiple = np.mean(roots[-1] - roots[0]) / np.mean(values**2)
        if multiple > 0 and (epsilon := roots[0].flat[0] / multiple) > 0:
            epsilon = roots[0].flat[0] if abs(multiple - 1) < _TOLERANCE else epsilon
            y = emit(
                "MEAN",
                emit("MUL", centred, centred),
                constant(axes),
                like=statistic,
                keep_dims=True,
            )
            y = emit("RSQRT", emit("ADD", y, constant(epsilon), like=statistic), like=statistic)
            emit("MUL", centred, y)
            yield operators


def _fitted(x: np.ndarray, y: np.ndarray) -> dict[str, np.ndarray] | None:
    """Returns the factor and the term that take each element of x to y on all probes, if any do."""
    gaps = x - x.mean(0)
    with np.errstate(all="ignore"):
        factor = (gaps * y).sum(0) / (gaps**2).sum(0)
        term = y.mean(0) - factor * x.mean(0)
        limit = _TOLERANCE * np.abs(y - term).mean()
        if not np.abs(factor * x + term - y).max() < 10 * limit:
            return None
    terms = {"MUL": factor, "ADD": term}
    for code, values in terms.items():
        for axis in range(values.ndim):
            middle = np.median(values, axis, keepdims=True)
            values = middle if np.abs(values - middle).max() < 10 * limit else values
        terms[code] = values.reshape(np.trim_zeros(np.subtract(values.shape, 1), "f") + 1)
    return terms


def _finished(form: list[Operator], terms: dict[str, np.ndarray], last: Operator) -> list[Operator]:
    """Returns a norm with its scale, shift and activation, in the shape of the old result."""
    (y,), operators = last.outputs, list(form)
    steps = [
        (code, constant(v)) for code, v in terms.items() if np.abs(v - (code == "MUL")).max() > 1e-5
    ]
    if form[-1].outputs[0].signature != y.signature:
        steps.insert(0, ("RESHAPE", constant([size or -1 for size in y.signature])))
    for code, operand in steps:
        operators.append(Operator(code, [*operators[-1].outputs, operand], [y.like(y.name)]))
    return [*operators, Operator("IDENTITY", operators[-1].outputs, [y], {}, last.activation)]
