"""What a lowering rule works with: it reads a node and emits the ops that compute it."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from graph_transforms.attributes import Shape
from graph_transforms.graph import Graph, Node, Value
from quantize.ir.builder import Declined, OpBuilder
from quantize.ir.expressions import Expr, call, literal, named
from quantize.ir.ops import Operand, QuantSpec, Tensor
from quantize.kernels.table import KERNELS, RangeRule
from quantize.settings import Settings
from quantize.targets import TARGETS


class Region(Protocol):
    """What rules may ask about the part of the graph that is being planned."""

    graph: Graph

    def is_static(self, value: Value) -> bool:
        """Says whether a value is fixed once the weights and the input shapes are."""

    def is_parameter(self, value: Value) -> bool:
        """Says whether a value is fixed by the weights alone."""

    def readers(self, value: Value) -> list[Node]:
        """Returns the nodes that need a value's contents; the graph's sink for an output."""

    def free_reader(self, value: Value) -> Node | None:
        """Returns a value's only reader, if a rule may absorb that node."""

    def position(self, node: Node) -> int:
        """Returns a node's place in execution order."""


Lowering = Callable[[Node, "Builder"], Tensor | Sequence[Tensor]]


@dataclasses.dataclass(frozen=True)
class Claim:
    """Several nodes that are lowered as one, at their root."""

    nodes: Sequence[Node]
    lower: Lowering


Recogniser = Callable[[Node, "Builder"], Claim | None]
LOWERINGS: dict[str, Lowering] = {}
RECOGNISERS: dict[str, list[Recogniser]] = collections.defaultdict(list)


def lowers(ops: str) -> Callable[[Lowering], Lowering]:
    """Registers the rule for TensorFlow op types, given as "A|B"."""

    def register(rule: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(ops.split("|"), rule))
        return rule

    return register


def recognises(ops: str) -> Callable[[Recogniser], Recogniser]:
    """Registers a search for a pattern of several nodes whose last has one of these types."""

    def register(recogniser: Recogniser) -> Recogniser:
        for op in ops.split("|"):
            RECOGNISERS[op].append(recogniser)
        return recogniser

    return register


def shape_of(value: Value) -> Shape:
    if value.shape is None:
        raise Declined(f"the rank of {value.name!r} is unknown; give the input's shape")
    return value.shape


def constant(value: Value, what: str) -> np.ndarray:
    if (array := value.constant) is None:
        raise Declined(f"its {what} is not a constant")
    return array


def known(*sizes: int | None) -> list[int]:
    if None in sizes:
        raise Declined("it needs sizes that the model leaves open; give the input's shape")
    return [size for size in sizes if size is not None]


def tensor_of(value: Value) -> Tensor:
    assert value.dtype is not None
    return Tensor(value.name, shape_of(value), value.dtype.name)


class Builder(OpBuilder):
    """Collects the ops for one layer: a node, and any later ones that its rule absorbs."""

    def __init__(
        self, region: Region, node: Node, settings: Settings, claimed: Sequence[Node] = ()
    ) -> None:
        self.region = region
        self.target = TARGETS[settings.target]
        self.in_place = settings.in_place
        self.bits = settings.rule_for(node.name).activation_bits or settings.activation_bits
        self.nodes = list(dict.fromkeys(claimed)) or [node]
        self.last = node  # The node whose outputs the rule returns.
        super().__init__(f"{self.nodes[0].name}#", QuantSpec(self.bits))
        self.stand_ins: dict[Value, Tensor] = {}

    def has(self, kernel: str) -> bool:
        """Says whether the target has a kernel at this layer's width."""
        return self.bits in KERNELS[kernel].widths(self.target.name)

    def operand(self, value: Value) -> Operand:
        return named(value.name) if self.region.is_static(value) else self.tensor(value)

    def operands(self, values: Sequence[Value]) -> list[Operand]:
        operands = [self.operand(value) for value in values]
        # The small targets hold int64 indices as int32, and their constants must match.
        if any(
            v.dtype == "int64" and getattr(x, "dtype", "") == "int32"
            for v, x in zip(values, operands)
        ):
            return [
                call("int32", x) if isinstance(x, Expr) and value.dtype == "int64" else x
                for value, x in zip(values, operands)
            ]
        return operands

    def tensor(self, value: Value) -> Tensor:
        if self.region.is_static(value):
            raise Declined(f"its data {value.name!r} is constant, but another operand is not")
        tensor = self.stand_ins.get(value) or tensor_of(value)
        if tensor.dtype not in ("float32", "int32", "int64", "uint8", "bool"):
            raise Declined(f"it works on {tensor.dtype}")
        return tensor

    def static(self, value: Value, what: str) -> Expr:
        if not self.region.is_static(value):
            raise Declined(f"its {what} depends on the input's values")
        return named(value.name)

    def index(self, value: Value, what: str) -> Expr:
        """Returns a shape, an axis or the like as int32."""
        if (array := value.constant) is not None and array.size <= 64:
            return literal(np.clip(array, -(2**31), 2**31 - 1), "int32")
        return call("int32", self.static(value, what))

    def emit_many(
        self,
        kernel: str,
        inputs: Sequence[Operand],
        shapes: Sequence[Shape],
        dtype: str | Sequence[str],
        activation: str | None = None,
        **attrs: Any,
    ) -> list[Tensor]:
        if dtype == "bool" and (moved := self._moved_masks(kernel, inputs, shapes, attrs)):
            return moved
        # The type that the kernel works on: its result's, unless that is a position.
        worked = dtype if not kernel.startswith("ARG_") else getattr(inputs[0], "dtype", "")
        if isinstance(worked, str) and self.target.lacks(kernel, worked):
            hint = "; use int32" * (not self.target.lacks(kernel, "int32"))
            raise Declined(f"on {self.target.name}, {kernel} does not work on {worked}{hint}")
        outputs = super().emit_many(kernel, inputs, shapes, dtype, activation, **attrs)
        op, row = self.ops[-1], KERNELS[kernel]
        if not row.widths(self.target.name):
            raise Declined(f"{self.target.name} has no integer {kernel}")
        if reason := self.target.objection(op):
            raise Declined(f"on {self.target.name}, {reason}")
        return outputs

    def _moved_masks(
        self, kernel: str, inputs: Sequence[Operand], shapes: Sequence[Shape], attrs: dict[str, Any]
    ) -> list[Tensor]:
        """Moves masks as numbers, if the target's kernel does not take them as they are."""
        if not self.target.lacks(kernel, "bool"):
            return []
        dtype = "float32" if self.target.lacks(kernel, "int32") else "int32"
        one, zero = literal(1, dtype), literal(0, dtype)

        def number(mask: Operand) -> Operand:
            if isinstance(mask, Expr):
                return call(dtype, mask)
            if dtype == "int32":
                return self.emit("CAST", mask, dtype=dtype, to=dtype)
            return self.emit("SELECT_V2", mask, one, zero, dtype=dtype)

        count = len(inputs) if kernel == "PACK" else 1
        operands = [*map(number, inputs[:count]), *inputs[count:]]
        moved = self.emit_many(kernel, operands, shapes, dtype, **attrs)
        return [self.emit("NOT_EQUAL", y, zero, dtype="bool") for y in moved]

    def like(self, node: Node, kernel: str, *inputs: Operand, **attrs: Any) -> Tensor:
        """Adds an op whose output has the shape and type of a node's."""
        output = tensor_of(node.output())
        # What only moves ids that were declared as floats leaves them integers.
        dtype = None if KERNELS[kernel].rule is RangeRule.FOLLOWS else output.dtype
        if dtype == "int64" and not self.target.has_int64 and kernel != "CAST":
            dtype = None
        return self.emit(kernel, *inputs, shape=output.shape, dtype=dtype, **attrs)

    def absorb(self, *nodes: Node) -> None:
        """Takes later nodes into this layer, whose result is then the last one's."""
        self.nodes += nodes
        self.last = nodes[-1] if nodes else self.last

    def activation_after(self, value: Value) -> tuple[str | None, list[Node]]:
        """Returns the activation that can be fused after a value, and the nodes that it takes."""
        nodes = []
        while node := self.region.free_reader(value):
            nodes.append(node)
            if node.op in ("Relu", "Relu6") and node.output().dtype == "float32":
                return node.op.upper(), nodes
            if node.op != "Identity":
                break
            value = node.output()
        return None, []

    def fuse_activation(self) -> str | None:
        activation, nodes = self.activation_after(self.last.output())
        self.absorb(*nodes)
        return activation
