"""What a rewrite of a file's operator works with."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from graph_transforms import shapes
from graph_transforms.attributes import Shape
from quantize.ir.builder import Declined
from quantize.litert.operators import FileTensor, Operator, constant

Rewrite = Callable[["FileBuilder", Operator], None]
REWRITES: dict[str, Rewrite] = {}
_MAX_JOINED = 10  # The most inputs that every runtime concatenates.
_OPEN = "its sizes are open; give them in `input_shapes`, and a `batch_size`"


def rewrite(function: Rewrite) -> Rewrite:
    """Registers a rewrite under its name. It must write the operator's own outputs."""
    REWRITES[function.__name__] = function
    return function


def merged(sizes: Iterable[int | None]) -> int | None:
    return shapes.element_count(tuple(sizes))


def with_size(shape: Shape, axis: int, size: int | None) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def fixed(sizes: Iterable[int | None]) -> list[int]:
    if None in (sizes := list(sizes)):
        raise Declined(_OPEN)
    return [size for size in sizes if size is not None]


def values_of(x: FileTensor) -> Any:
    """Returns a stored operand, such as a list of axes, as Python numbers."""
    if x.data is None:
        raise Declined(_OPEN)
    return x.data.tolist()


class FileBuilder:
    """Collects the operators that take one's place."""

    def __init__(self, op: Operator, reshaped: Mapping[FileTensor, FileTensor]) -> None:
        """`reshaped` gives the input of each RESHAPE before `op`, by its output."""
        self.operators: list[Operator] = []
        self._name, self._reshaped = op.outputs[0].name, reshaped

    def tensor(self, like: FileTensor, shape: Shape | None = None, **changes: Any) -> FileTensor:
        """Returns a new activation. None marks an open size."""
        shape = like.signature if shape is None else shape
        return like.like(
            f"{self._name}/{len(self.operators)}",
            shape=tuple(1 if size is None else size for size in shape),
            open_axes=tuple(axis for axis, size in enumerate(shape) if size is None),
            data=None,
            table=None,
            **changes,
        )

    def emit(self, code: str, inputs: Sequence[Any], y: FileTensor, **attrs: Any) -> FileTensor:
        """Adds an operator that writes `y`. Operands that are no tensors are stored as int32."""
        self.operators.append(Operator(code, _tensors(inputs), [y], attrs))
        return y

    def repeat(
        self, op: Operator, inputs: Sequence[Any], *outputs: FileTensor, **attrs: Any
    ) -> FileTensor:
        """Adds a copy of an operator, with other operands and some other attrs."""
        changes: dict[str, Any] = {"inputs": _tensors(inputs), "outputs": list(outputs)}
        self.operators.append(dataclasses.replace(op, attrs=op.attrs | attrs, **changes))
        return outputs[0]

    def reshape(self, x: FileTensor, shape: Sequence[int | None]) -> FileTensor:
        if x.data is not None:
            return x.like(x.name, shape=tuple(fixed(shape)), data=x.data.reshape(fixed(shape)))
        while x.signature != tuple(shape) and x in self._reshaped:
            x = self._reshaped[x]
        return x if x.signature == tuple(shape) else self.copy(x, self.tensor(x, tuple(shape)))

    def copy(self, x: FileTensor, y: FileTensor) -> FileTensor:
        """Gives `y` the codes of `x`, whatever their shapes and scales."""
        if len(y.open_axes) > 1:
            raise Declined(_OPEN)
        return self.emit("RESHAPE", [x, [-1 if n is None else n for n in y.signature]], y)

    def finish(self, x: FileTensor, y: FileTensor) -> None:
        """Makes `x` the result `y`, without a copy if the last operator can write `y` itself."""
        last = self.operators[-1] if self.operators else None
        if last and last.outputs == [x] and x.signature == y.signature and x.has_codes_of(y):
            last.outputs = [y]
        else:
            self.copy(x, y)

    def concatenate(self, parts: Sequence[FileTensor], axis: int) -> FileTensor:
        if len(parts) > _MAX_JOINED:
            starts = range(0, len(parts), _MAX_JOINED)
            runs = [self.concatenate(parts[i : i + _MAX_JOINED], axis) for i in starts]
            return self.concatenate(runs, axis)
        if len(parts) == 1:
            return parts[0]
        shape = with_size(parts[0].signature, axis, sum(x.shape[axis] for x in parts))
        return self.emit("CONCATENATION", parts, self.tensor(parts[0], shape), axis=axis)

    def codes(self, x: FileTensor) -> FileTensor:
        """Returns a tensor's codes as plain int32."""
        if x.data is not None:
            return constant(x.name, x.data)
        return self.emit("CAST", [x], self.tensor(x, dtype="int32", scale=None, zero_point=0))


def _tensors(operands: Sequence[Any]) -> list[FileTensor]:
    return [x if isinstance(x, FileTensor) else constant("const", x) for x in operands]
