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
    dtype: str  # NumPy's name, or "int4".
    scale: Any = None  # A float32 vector with one entry, or one for each channel of `axis`.
    zero_point: int = 0
    axis: int = 0
    data: np.ndarray | None = None

    @property
    def is_quantized(self) -> bool:
        return self.scale is not None

    def like(self, name: str, **changes: Any) -> FileTensor:
        return dataclasses.replace(self, name=name, **changes)

    def encode(self, values: np.ndarray) -> np.ndarray:
        """Returns real values as this tensor's codes. It has one scale."""
        if not self.is_quantized:
            return np.asarray(values, self.dtype)
        limits = np.iinfo(self.dtype)
        codes = np.rint(np.asarray(values) / self.scale[0]) + self.zero_point
        return np.clip(codes, limits.min, limits.max).astype(self.dtype)

    def decode(self, codes: np.ndarray) -> np.ndarray:
        if not self.is_quantized:
            return codes
        return (codes.astype(np.float32) - np.float32(self.zero_point)) * self.scale[0]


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

    @property
    def is_wide(self) -> bool:
        return any(tensor.dtype == "int16" for tensor in (*self.inputs, *self.outputs))

    @property
    def is_packed(self) -> bool:
        return any(tensor.dtype == "int4" for tensor in self.inputs)

    @property
    def rank(self) -> int:
        return max(len(tensor.shape) for tensor in self.inputs)

    def reads(self, dtype: str, slot: int = 0) -> bool:
        return self.inputs[slot].dtype == dtype

    @property
    def version(self) -> int:
        """The oldest version of the kernel that runs this operator."""
        kernel = KERNELS[self.code]
        is_quantized = any(tensor.is_quantized for tensor in (*self.inputs, *self.outputs))
        base = (
            kernel.versions[self.is_wide]
            if is_quantized
            else min(kernel.versions[0], 1 + (self.code == "BROADCAST_TO"))
        )
        return max(base, kernel.version(self) if kernel.version else 1)


@dataclasses.dataclass
class FileGraph:
    operators: list[Operator]
    inputs: list[FileTensor]  # Under their declared names, as are the outputs.
    outputs: list[FileTensor]
    # The tensors of the plan that the file holds, by their names in the plan.
    simulated: dict[str, FileTensor]

    @property
    def tensors(self) -> list[FileTensor]:
        """Every tensor, in the order of the file's indices."""
        used = (tensor for op in self.operators for tensor in (*op.inputs, *op.outputs))
        return list(dict.fromkeys([*self.inputs, *used]))
