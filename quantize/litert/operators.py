"""The file's contents before they are encoded: tensors with concrete shapes, and operators."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from quantize.kernels import KERNELS


@dataclasses.dataclass(eq=False)
class FileTensor:
    name: str
    shape: tuple[int, ...]
    dtype: str  # NumPy's name, or "int4" or "int2".
    scale: Any = None  # A float32 vector with one entry, or one for each channel of `axis`.
    zero_point: int = 0
    axis: int = 0
    data: np.ndarray | None = None
    open_axes: tuple[int, ...] = ()  # Those whose sizes may change; `shape` has a default for them.
    alias: str = ""  # An input's or output's name as a tensor, if not that in the signature.
    table: Any = None  # The schema's table, for a tensor that the converter wrote.
    # In place of `scale`, for a matrix whose rows are quantized in blocks: [rows, blocks] float16.
    block_scales: FileTensor | None = None

    @property
    def signature(self) -> tuple[int | None, ...]:
        return tuple(None if i in self.open_axes else n for i, n in enumerate(self.shape))

    @property
    def is_quantized(self) -> bool:
        return self.scale is not None

    def has_codes_of(self, other: FileTensor) -> bool:
        """Says whether a code stands for the same value in both tensors."""
        same = (self.dtype, self.zero_point) == (other.dtype, other.zero_point)
        return same and np.array_equal(self.scale, other.scale)

    def like(self, name: str, **changes: Any) -> FileTensor:
        return dataclasses.replace(self, name=name, **changes)

    def encode(self, values: np.ndarray) -> np.ndarray:
        """Returns real values as this tensor's codes. It has one scale."""
        if not self.is_quantized:
            return np.asarray(values, object if self.dtype == "string" else self.dtype)
        limits = np.iinfo(self.dtype)
        codes = np.rint(np.asarray(values) / self.scale[0]) + self.zero_point
        return np.clip(codes, limits.min, limits.max).astype(self.dtype)

    def decode(self, codes: np.ndarray) -> np.ndarray:
        if not self.is_quantized:
            return codes
        return (codes.astype(np.float32) - np.float32(self.zero_point)) * self.scale[0]


ABSENT = FileTensor("", (), "")  # An optional operand that is left out.


def constant(name: str, values: Any, dtype: str = "int32") -> FileTensor:
    array = np.asarray(values, dtype)
    return FileTensor(name, array.shape, dtype, data=array)


@dataclasses.dataclass(eq=False)
class Operator:
    code: str  # The builtin operator's name.
    inputs: list[FileTensor]  # In the file's order.
    outputs: list[FileTensor]
    attrs: dict[str, Any] = dataclasses.field(default_factory=dict)
    activation: str | None = None
    # For an operator that the converter wrote: the schema's tables for its code and for itself,
    # and the subgraphs that it runs, by the option that holds their number.
    tables: tuple[Any, Any] | None = None
    calls: dict[str, FileGraph] = dataclasses.field(default_factory=dict)

    @property
    def is_wide(self) -> bool:
        return any(tensor.dtype == "int16" for tensor in (*self.inputs, *self.outputs))

    @property
    def is_packed(self) -> bool:
        return any(tensor.dtype in ("int4", "int2") for tensor in self.inputs)

    @property
    def is_per_channel(self) -> bool:
        return any(x.is_quantized and len(x.scale) > 1 for x in self.inputs)

    @property
    def strides(self) -> list[int]:
        return [self.attrs["stride_h"], self.attrs["stride_w"]]

    @property
    def windows(self) -> list[int]:
        """The height and width that a convolution's filter spans, with its dilation."""
        rates = (self.attrs.get(f"dilation_{axis}_factor", 1) for axis in "hw")
        return [(size - 1) * rate + 1 for size, rate in zip(self.inputs[1].shape[1:3], rates)]

    @property
    def rank(self) -> int:
        return max(len(tensor.shape) for tensor in self.inputs)

    def reads(self, dtype: str, slot: int = 0) -> bool:
        return self.inputs[slot].dtype == dtype

    @property
    def version(self) -> int:
        """The oldest version of the kernel that runs this operator."""
        if self.tables:
            return int(self.tables[0].version)
        if self.code == "SHAPE":
            return 1
        kernel = KERNELS[self.code]
        is_quantized = any(tensor.is_quantized for tensor in (*self.inputs, *self.outputs))
        base = (
            kernel.versions[self.is_wide]
            if is_quantized
            else min(kernel.versions[0], 1 + (self.code == "BROADCAST_TO"))
        )
        return max(base, kernel.version(self) if kernel.version else 1)


@dataclasses.dataclass(eq=False)
class FileGraph:
    operators: list[Operator]
    inputs: list[FileTensor]  # Under their declared names, as are the outputs.
    outputs: list[FileTensor]
    # The tensors of the plan that the file holds, by their names in the plan.
    simulated: dict[str, FileTensor] = dataclasses.field(default_factory=dict)
    metadata: dict[str, bytes] = dataclasses.field(default_factory=dict)  # The whole file's.
    notes: list[str] = dataclasses.field(default_factory=list)  # For the report.

    @property
    def tensors(self) -> list[FileTensor]:
        """Every tensor, in the order of the file's indices."""
        used = (tensor for op in self.operators for tensor in (*op.inputs, *op.outputs))
        found = [x for x in dict.fromkeys([*self.inputs, *used, *self.outputs]) if x is not ABSENT]
        return found + [x.block_scales for x in found if x.block_scales]

    def copy(self) -> FileGraph:
        """Returns a graph whose operators can be edited apart from these. Tensors are shared."""
        return dataclasses.replace(self, operators=list(map(dataclasses.replace, self.operators)))

    @property
    def subgraphs(self) -> list[FileGraph]:
        """This graph, then those that it runs, directly or not."""
        graphs = [self]
        for graph in graphs:
            called = (callee for op in graph.operators for callee in op.calls.values())
            graphs += [callee for callee in dict.fromkeys(called) if callee not in graphs]
        return graphs


def shape_of(x: FileTensor) -> Operator:
    sizes = FileTensor(f"{x.name}/shape", (len(x.shape),), "int32")
    return Operator("SHAPE", [x], [sizes], {"out_type": "int32"})


def copying(x: FileTensor, y: FileTensor) -> list[Operator]:
    """Returns operators that copy a tensor. It has one name, so a second role needs a copy."""
    if not x.open_axes:
        return [Operator("RESHAPE", [x, constant("shape", x.shape)], [y])]
    sizes = shape_of(x)
    return [sizes, Operator("RESHAPE", [x, *sizes.outputs], [y])]
