"""The one way to make ops: lowering rules and passes both emit through an `OpBuilder`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from graph_transforms.attributes import Shape
from quantize.ir.expressions import Expr, call, literal, named, vector
from quantize.ir.ops import Op, Operand, QuantSpec, Tensor

Size = int | Expr


class Declined(Exception):
    """A lowering rule or a rewrite does not apply. The message says why."""


def product(sizes: Sequence[Size]) -> Size:
    fixed = math.prod(size for size in sizes if isinstance(size, int))
    return math.prod((size for size in sizes if isinstance(size, Expr)), start=fixed)


class OpBuilder:
    """Collects ops in `ops`, and names their results by a prefix and a number."""

    def __init__(self, prefix: str, activations: QuantSpec, nodes: tuple[str, ...] = ()) -> None:
        self.ops: list[Op] = []
        self._prefix, self._activations, self._nodes = prefix, activations, nodes

    def emit(
        self,
        kernel: str,
        *inputs: Operand | float,
        shape: Shape | None = None,
        dtype: str | None = None,
        activation: str | None = None,
        **attrs: Any,
    ) -> Tensor:
        """Adds an op. Its output is like its first tensor unless `shape` or `dtype` is given.

        A number among the operands has the type of that first tensor.
        """
        like = next(operand for operand in inputs if isinstance(operand, Tensor))
        operands = [x if isinstance(x, Tensor | Expr) else literal(x, like.dtype) for x in inputs]
        shapes = [like.shape if shape is None else shape]
        return self.emit_many(kernel, operands, shapes, dtype or like.dtype, activation, **attrs)[0]

    def emit_many(
        self,
        kernel: str,
        inputs: Sequence[Operand],
        shapes: Sequence[Shape],
        dtype: str | Sequence[str],
        activation: str | None = None,
        **attrs: Any,
    ) -> list[Tensor]:
        stem = f"{self._prefix}{len(self.ops)}"
        names = [stem] if len(shapes) == 1 else [f"{stem}.{i}" for i in range(len(shapes))]
        dtypes = [dtype] * len(shapes) if isinstance(dtype, str) else dtype
        outputs = tuple(
            Tensor(name, tuple(shape), kind, is_internal=True)
            for name, shape, kind in zip(names, shapes, dtypes)
        )
        op = Op(kernel, tuple(inputs), outputs, attrs, activation, self._nodes, self._activations)
        self.ops.append(op)
        return list(outputs)

    def sizes(self, x: Tensor) -> list[Size]:
        """Returns a tensor's sizes, with expressions for those that may vary."""
        whole = call("shape", named(x.name))
        return [call("gather", whole, i) if n is None else n for i, n in enumerate(x.shape)]

    def reshape(self, x: Tensor, sizes: Sequence[Size]) -> Tensor:
        shape = tuple(size if isinstance(size, int) and size >= 0 else None for size in sizes)
        if shape.count(None) <= 1:
            if shape == x.shape:
                return x
            sizes = [-1 if size is None else size for size in shape]
        return self.emit("RESHAPE", x, vector(sizes), shape=shape)

    def transpose(self, x: Tensor, permutation: Sequence[int]) -> Tensor:
        if list(permutation) == list(range(x.rank)):
            return x
        shape = tuple(x.shape[axis] for axis in permutation)
        return self.emit("TRANSPOSE", x, vector(permutation), shape=shape)

    def move_axis(self, x: Tensor, source: int, destination: int) -> Tensor:
        axes = list(range(x.rank))
        axes.insert(destination % x.rank, axes.pop(source))
        return self.transpose(x, axes)

    def clip(self, x: Tensor, low: float, high: float) -> Tensor:
        return self.emit("MAXIMUM", self.emit("MINIMUM", x, high), low)

    def reduce(self, kernel: str, x: Tensor, axis: int) -> Tensor:
        """Reduces one axis to a size of 1."""
        shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        return self.emit(kernel, x, vector([axis]), shape=shape, keep_dims=True)


class Rewrite(OpBuilder):
    """Builds what takes one op's place. Each pass has a `label` of its own, for the new names."""

    def __init__(self, op: Op, label: str) -> None:
        super().__init__(f"{op.outputs[0].name}#{label}", op.activations, op.nodes)
        self.op = op

    def emit_like(self, op: Op, *inputs: Operand, **changes: Any) -> Tensor:
        """Adds a copy of an op with other operands. `changes` are to its output."""
        like: dict[str, Any] = {"shape": op.outputs[0].shape, "dtype": op.outputs[0].dtype}
        y = self.emit(op.kernel, *inputs, **(like | changes))
        self.ops[-1] = op.replace(inputs=inputs, outputs=(y,))
        return y

    def finished(self) -> list[Op]:
        """Returns the ops. The last gives the old op's results, and takes its fused activation."""
        *parts, last = self.ops
        activation = self.op.activation or last.activation
        return [*parts, last.replace(outputs=self.op.outputs, activation=activation)]
