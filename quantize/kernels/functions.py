"""Recognises activation functions that are written as arithmetic, by what they compute.

Hard-swish has a dozen spellings, and PReLU and GELU have several. Running the candidate on probe
values covers them all, where a list of patterns would miss some.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from graph_transforms.graph import Node, Value
from quantize import tf_internals
from quantize.ir.expressions import ELEMENTWISE, Evaluator, Expr, call, literal, named
from quantize.ir.ops import Tensor
from quantize.kernels.activations import square_root
from quantize.kernels.builder import LOWERINGS, Builder, Claim, Region, recognises
from quantize.kernels.signs import is_never_negative
from quantize.kernels.table import KERNELS
from quantize.kernels.whole_numbers import rounds_to_indices

MAX_NODES = 16
X = named("x")
_OPS = frozenset({*ELEMENTWISE, "Select", "Cast", "LeakyRelu"})
_FAR = np.geomspace(8.0, 1e6, 12)
_PROBES = np.concatenate([-_FAR, np.linspace(-8, 8, 1601), _FAR]).astype(np.float32)

_KNOWN: list[tuple[str, dict[str, bool], Callable[[tf.Tensor], tf.Tensor]]] = [
    *(
        (name, {}, KERNELS[name].compute)
        for name in ("HARD_SWISH", "ELU", "RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1")
    ),
    ("GELU", {"approximate": False}, tf.nn.gelu),
    ("GELU", {"approximate": True}, lambda x: tf.nn.gelu(x, approximate=True)),
    ("SWISH", {}, tf.nn.silu),
    ("SQUARE", {}, tf.square),
    ("IDENTITY", {}, tf.identity),
]


@dataclasses.dataclass(frozen=True)
class Cone:
    """Elementwise nodes that compute a function of one activation and of some parameters."""

    x: Value
    nodes: tuple[Node, ...]
    function: Expr  # Of X, and of tensors named by their place in `parameters`.
    parameters: tuple[Value, ...]


def _cones(root: Node, region: Region) -> Iterator[Cone]:
    """Yields the cones that end at a node, smallest first."""
    nodes: list[Node] = []
    frontier = {root.output()}
    while len(nodes) < MAX_NODES:
        value = max(frontier, key=lambda v: region.position(v.node))
        node = value.node
        types = (tf.int32,) if node.op.startswith("Bit") else (tf.float32, tf.bool)
        if node.op not in _OPS or value.dtype not in types:
            return
        if nodes and not set(region.readers(value)) <= set(nodes):
            return
        if value.shape != root.output().shape:
            return
        nodes.append(node)
        frontier = (frontier - {value}) | {v for v in node.inputs if not region.is_static(v)}
        (x, *others) = frontier
        if not others and x.dtype == tf.float32 and x.shape == value.shape:
            yield _cone(x, nodes)


def _cone(x: Value, nodes: list[Node]) -> Cone:
    terms = {x: X}
    parameters: list[Value] = []
    for node in reversed(nodes):
        for value in node.inputs:
            if value in terms:
                continue
            if value.node.op in ("ZerosLike", "OnesLike") and value.dtype == tf.float32:
                terms[value] = literal(float(value.node.op == "OnesLike"))
            elif (number := uniform(value)) is not None:
                terms[value] = literal(number)
            else:
                terms[value] = named(str(len(parameters)))
                parameters.append(value)
        args = [terms[value] for value in node.inputs]
        if node.op == "LeakyRelu":
            term = call("Relu", *args) - call("Relu", -args[0]) * node.attr("alpha")
        elif node.op == "Cast":
            is_test = node.output().dtype == tf.bool
            term = call("Greater", call("Abs", *args), 0.0) if is_test else call("float32", *args)
        else:
            term = call("SelectV2" if node.op == "Select" else node.op, *args)
        terms[node.output()] = term
    return Cone(x, tuple(nodes), terms[nodes[0].output()], tuple(parameters))


def uniform(value: Value) -> float | None:
    """Returns the one number that fills a constant."""
    array = value.node.inputs[1].constant if value.node.op == "Fill" else value.constant
    is_uniform = array is not None and array.size and (array == array.flat[0]).all()
    return array.flat[0].item() if array is not None and is_uniform else None


def _probe(function: Expr, x: Any, parameter: float = 0.0) -> np.ndarray:
    def read(name: str) -> Any:
        return x if name == "x" else np.float32(parameter * (1 + 0.37 * int(name)))

    return Evaluator(read)(function).numpy()


def _agree(actual: np.ndarray, wanted: np.ndarray) -> bool:
    # Loose enough for 0.16667 in place of a sixth; tight enough to tell the two GELUs apart.
    return np.allclose(actual, wanted, rtol=3e-4, atol=2e-5)


@functools.lru_cache(maxsize=256)
def _identify(function: Expr, has_parameters: bool) -> tuple[str, dict[str, bool]] | None:
    # A session's graph may be the default one, and these probes do not belong in it.
    with tf_internals.eager_mode():
        if not has_parameters:
            values = _probe(function, _PROBES)
            for name, attrs, reference in _KNOWN:
                if _agree(values, reference(tf.constant(_PROBES)).numpy()):
                    return name, attrs
            below = values[_PROBES < 0]
            is_root = _agree(values[_PROBES >= 0], np.sqrt(_PROBES[_PROBES >= 0]))
            if is_root and _agree(np.nan_to_num(below), np.zeros_like(below)):
                return "SQRT", {"clips": bool(np.isfinite(below).all())}
        for parameter in (-1.7, 0.3, 2.3):
            slope = -_probe(function, np.float32(-1), parameter)
            if not np.isfinite(slope).all():
                return None
            wanted = np.where(_PROBES > 0, _PROBES, slope * _PROBES)
            if not _agree(_probe(function, _PROBES, parameter), wanted):
                return None
    return "PRELU", {}


def _lower(cone: Cone, name: str, attrs: dict[str, Any], b: Builder) -> Tensor:
    x = b.tensor(cone.x)
    if name == "SWISH":
        return b.emit("MUL", x, b.emit("LOGISTIC", x))
    if name == "SQUARE":
        return b.emit("MUL", x, x)
    if name == "SQRT":
        is_signed = attrs["clips"] and not is_never_negative(cone.x.node)
        return square_root(b, b.emit("RELU", x) if is_signed else x)
    if name == "LOOKUP":
        return b.emit("LOOKUP", x, function=cone.function)
    if name != "PRELU":
        return b.emit(name, x, **attrs)
    if not cone.parameters:
        with tf_internals.eager_mode():
            return b.emit("LEAKY_RELU", x, alpha=-float(_probe(cone.function, np.float32(-1))))
    real = {named(str(i)): named(value.name) for i, value in enumerate(cone.parameters)}
    return b.emit("PRELU", x, -cone.function.substitute({X: literal(-1.0), **real}))


def _lacks_kernel(node: Node, b: Builder) -> bool:
    return node.op not in LOWERINGS or (node.op in ("Exp", "Log") and not b.has(node.op.upper()))


@recognises("|".join(sorted(_OPS)))
def _function(root: Node, b: Builder) -> Claim | None:
    if root.output().dtype != tf.float32 or root.op == "Cast" or rounds_to_indices(root, b):
        return None
    cones = [
        cone
        for cone in _cones(root, b.region)
        if all(v.dtype == tf.float32 and b.region.is_parameter(v) for v in cone.parameters)
    ]

    def claim(cone: Cone, name: str, attrs: dict[str, bool]) -> Claim:
        return Claim(cone.nodes[::-1], lambda _, b: _lower(cone, name, attrs, b))

    for cone in reversed(cones):
        if len(cone.nodes) == 1 and root.op in LOWERINGS and root.op != "Maximum":
            break
        if found := _identify(cone.function, bool(cone.parameters)):
            name = "LEAKY_RELU" if found[0] == "PRELU" and not cone.parameters else found[0]
            if name == "SQRT" and b.bits > 16:  # In float, negative inputs keep their results.
                continue
            if name not in KERNELS or name == "SQRT" or b.has(name):
                return claim(cone, *found)
            if name == "GELU" and KERNELS[name].widths(b.target.name):
                return claim(cone, *found)
    for cone in reversed(cones):
        if not cone.parameters and any(_lacks_kernel(node, b) for node in cone.nodes):
            return claim(cone, "LOOKUP", {})
    return None
