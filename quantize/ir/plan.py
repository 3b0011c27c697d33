"""The plan: a lowered graph whose bit widths and shared ranges are settled."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence

from quantize.ir.graph import LoweredGraph, listed
from quantize.ir.ops import Op, Tensor
from quantize.kernels import KERNELS
from quantize.settings import Settings

UNBOUNDED = (-math.inf, math.inf)


@dataclasses.dataclass(frozen=True)
class Range:
    """One scale and zero point, shared by one or more tensors."""

    name: str  # Of its first tensor.
    bits: int
    fixed: tuple[float, int] | None = None  # The (scale, zero point) that a kernel dictates.
    # What fused activations keep all of its tensors within.
    limits: tuple[float, float] = UNBOUNDED
    symmetric: bool = False  # Whether the zero point is 0 at 8 bits too.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan(LoweredGraph):
    settings: Settings
    ranges: tuple[Range, ...]
    range_numbers: Mapping[str, int]  # For each real tensor's name.
    widened: tuple[str, ...] = ()  # The layers, inputs and outputs that a measurement gave 16 bits.
    warning: str = ""  # Why the results are far from float, if no bit width could help.

    def range_of(self, tensor: Tensor) -> Range:
        return self.ranges[self.range_numbers[tensor.name]]

    def __str__(self) -> str:
        lines = [self._describe(op) for op in self.ops if op.kernel != "IDENTITY"]
        lines += [f"float {node.op} {node.name}: {node.reason}" for node in self.floats]
        return "\n".join([*lines, *self.notes()])

    def notes(self) -> list[str]:
        """Returns a line on what was widened and one with the warning, where there are any."""
        widened = f"16 bits, as 8 lost too much accuracy on the samples: {listed(self.widened)}"
        return [widened] * bool(self.widened) + [f"warning: {self.warning}"] * bool(self.warning)

    def _describe(self, op: Op) -> str:
        def ranges(tensors: Sequence[Tensor]) -> str:
            return " ".join(
                f"r{self.range_numbers[t.name]}" if t.is_real else t.dtype for t in tensors
            )

        kernel = "+".join(filter(None, [op.kernel, op.activation]))
        width = (f"W{op.weights}" if KERNELS[op.kernel].weights else "") + f"A{op.activations}"
        return f"{kernel:24} {width:5} {op.layer}  {ranges(op.tensors)} -> {ranges(op.outputs)}"
