"""What the rest of the product may ask about a runtime."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import field
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from quantize.ir.ops import Op
    from quantize.litert.operators import Operator

BOTH = (8, 16)
ONLY_8 = (8,)
_ISLANDS = ("FLOAT", "TO_FLOAT", "FROM_FLOAT")  # Every target has these rows.


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


def literal_values(op: Op, slot: int) -> tuple[int, ...]:
    """Returns the numbers of an operand that lowering wrote out, such as a reduction's axes."""
    operand: Any = op.inputs[slot]
    return operand.payload[2] if operand.op == "literal" else ()


class Release(NamedTuple):
    package: str  # As pip knows it.
    version: str
    runtime_version: str  # TensorFlow's number for it, which `min_runtime_version` metadata uses.
    # The operators' versions that it was the first to have.
    operator_versions: Mapping[str, int] = {}

    def __str__(self) -> str:
        return f"{self.package} {self.version}"


@dataclasses.dataclass(frozen=True)
class Defect:
    """A form of a file's operators that a runtime refuses, or gets wrong."""

    description: str
    codes: frozenset[str] | None  # None stands for all operators.
    applies: Callable[[Operator], object]
    rewrite: str | None = None  # The function in `litert/legalize` that writes it another way.
    fixed_in: str | None = None  # The version of the first release without the defect.


def has_many_axes(op: Operator) -> bool:
    rank = max(len(t.shape) for t in (*op.inputs, *op.outputs))
    most = 6 if op.code in ("DYNAMIC_UPDATE_SLICE", "GATHER_ND") else 4  # As a stacked cache has.
    return op.code != "RESHAPE" and rank > most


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
    has_signatures: bool = False  # Whether a file may have several entry points.
    has_hybrid_kernels: bool = False  # For integer weights with float activations.
    runs_mediapipe: bool = False
    has_arena: bool = False  # Whether it runs a file as it is in tflite-micro, whose RAM we plan.
    vela: tuple[str, str] | None = None  # The accelerator and the system to ask Vela about.
    has_xnnpack: bool = False  # Whether XNNPACK runs the 8-bit ops that it can.
    float_operators: frozenset[str] | None = None  # For float islands. None is all of LiteRT's.

    # For each kernel, the activation widths at which it reads packed 4-bit weights correctly.
    packed_weights: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    packs_per_tensor: frozenset[str] = frozenset()  # Kernels that read those with one scale only.
    compresses_weights: bool = False  # Whether narrow weights save space when stored in bytes.

    # For each kernel, the operand that must have a zero point of 0.
    symmetric_operands: Mapping[str, int] = field(default_factory=dict)
    overwrites_aliases: bool = False  # See `litert/legalize/aliases.py`.

    # Recurrences of fewer steps are written out, and longer ones become a WHILE.
    min_loop_steps: float = math.inf
    updates_in_place: frozenset[str] = frozenset()  # The types that DYNAMIC_UPDATE_SLICE takes.

    # Limits that lowering composes its way around.
    max_concatenated: float = math.inf  # Inputs of one CONCATENATION.
    max_padded_stride: float = math.inf  # Longer strides need VALID padding, and no depthwise op.
    averages_one_image: bool = False  # MEAN takes no batch, and no depth beside other axes.
    has_row_products: bool = True  # Whether a BATCH_MATMUL of many single rows is quick.
    slices_backwards: bool = True
    pads_batches_with_zero_point: bool = True  # Else SPACE_TO_BATCH_ND pads with code 0.
    max_mean_axis: float = math.inf  # The longest axis that MEAN reduces.
    max_rank: float = math.inf
    max_scale: float = math.inf
    resizes_freely: bool = True  # Else repetition is a resize only where both axes grow alike.

    # For each kernel, why the runtime cannot run a use of it, or None if it can.
    objections: Mapping[str, Callable[[Op], str | None]] = field(default_factory=dict)
    defects: tuple[Defect, ...] = ()  # The first that applies to an operator is dealt with first.
    releases: tuple[Release, ...] = ()  # From the oldest that the target supports.

    def widths(self, kernel: str) -> tuple[int, ...]:
        if self.kernels is not None and kernel not in self.kernels and kernel not in _ISLANDS:
            return ()
        return ONLY_8 if kernel in self.only_8_bits else BOTH

    def lacks(self, kernel: str, dtype: str) -> bool:
        return kernel in self.lacking_for.get(dtype, ())

    def packs(self, kernel: str, activation_bits: int) -> bool:
        """Says whether a kernel's weights of up to 4 bits are stored two to a byte."""
        return activation_bits in self.packed_weights.get(kernel, ())

    def objection(self, op: Op) -> str | None:
        if max(x.rank for x in (*op.tensors, *op.outputs)) > self.max_rank:
            return f"a tensor has at most {self.max_rank} axes"
        return self.objections[op.kernel](op) if op.kernel in self.objections else None

    def defects_of(self, op: Operator) -> Iterator[Defect]:
        """Float islands are the converter's work, and stay as it wrote them."""
        for defect in () if op.tables else self.defects:
            if (defect.codes is None or op.code in defect.codes) and defect.applies(op):
                yield defect

    def oldest_release(self, operators: Iterable[Operator]) -> Release | None:
        """Returns the first release that has these operators, after the last to get one wrong."""
        needed: set[str | None] = set()
        for op in operators:
            needed.update(defect.fixed_in for defect in self.defects_of(op))
            needed.update(
                release.version
                for release in self.releases
                if release.operator_versions.get(op.code, math.inf) <= op.version
            )
        found = [release for release in self.releases if release.version in needed]
        return found[-1] if found else next(iter(self.releases), None)
