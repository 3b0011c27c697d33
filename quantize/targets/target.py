"""What the rest of the product may ask about a runtime."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from quantize.ir.ops import Op

BOTH = (8, 16)
ONLY_8 = (8,)


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


def literal_values(op: Op, slot: int) -> tuple[int, ...]:
    """Returns the numbers of an operand that lowering wrote out, such as a reduction's axes."""
    operand: Any = op.inputs[slot]
    return operand.payload[2] if operand.op == "literal" else ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Target:
    """Kernels go by the names of their rows. The defaults describe a runtime without limits."""

    name: str

    # What it has.
    kernels: frozenset[str] | None = None  # None stands for every row of the kernel table.
    only_8_bits: frozenset[str] = frozenset()  # Kernels whose 16-bit form it lacks.
    # For "bool", "int32" and "int64", the kernels that do not work on that type.
    lacking_for: Mapping[str, frozenset[str]] = field(default_factory=dict)
    has_int64: bool = True  # Without it, indices are held as int32.
    has_open_sizes: bool = False
    has_xnnpack: bool = False  # Whether XNNPACK runs the 8-bit ops that it can.
    float_operators: frozenset[str] | None = None  # For float islands. None is all of LiteRT's.

    # For each kernel, the activation widths at which it reads packed 4-bit weights correctly.
    packed_weights: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    packs_per_tensor: frozenset[str] = frozenset()  # Kernels that read those with one scale only.
    compresses_weights: bool = False  # Whether narrow weights save space when stored in bytes.

    # For each kernel, the operand that must have a zero point of 0.
    symmetric_operands: Mapping[str, int] = field(default_factory=dict)

    # Limits that lowering composes its way around.
    max_concatenated: float = math.inf  # Inputs of one CONCATENATION.
    max_padded_stride: float = math.inf  # Longer strides need VALID padding, and no depthwise op.
    averages_one_image: bool = False  # MEAN takes no batch, and no depth beside other axes.
    has_row_products: bool = True  # Whether a BATCH_MATMUL of many single rows is quick.
    slices_backwards: bool = True
    pads_batches_with_zero_point: bool = True  # Else SPACE_TO_BATCH_ND pads with code 0.
    max_ranks: Mapping[str, int] = field(default_factory=dict)

    # For each kernel, why the runtime cannot run a use of it, or None if it can.
    objections: Mapping[str, Callable[[Op], str | None]] = field(default_factory=dict)

    def widths(self, kernel: str) -> tuple[int, ...]:
        if self.kernels is not None and kernel not in self.kernels:
            return ()
        return ONLY_8 if kernel in self.only_8_bits else BOTH

    def lacks(self, kernel: str, dtype: str) -> bool:
        return kernel in self.lacking_for.get(dtype, ())

    def packs(self, kernel: str, activation_bits: int) -> bool:
        """Says whether a kernel's weights of up to 4 bits are stored two to a byte."""
        return activation_bits in self.packed_weights.get(kernel, ())

    def objection(self, op: Op) -> str | None:
        rank = max(x.rank for x in (*op.tensors, *op.outputs))
        if rank > self.max_ranks.get(op.kernel, rank):
            return f"{op.kernel} takes at most {self.max_ranks[op.kernel]} axes"
        return self.objections[op.kernel](op) if op.kernel in self.objections else None
