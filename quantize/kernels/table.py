"""The kernel table: one row for each integer op, with all that planning, simulation and export
need to know about it."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from quantize.ir.ops import Op
from quantize.targets import TARGETS
from quantize.targets.target import BOTH
from quantize.targets.target import ONLY_8 as ONLY_8

ACTIVATIONS: dict[str, Callable[[tf.Tensor], tf.Tensor]] = {
    "RELU": tf.nn.relu,
    "RELU6": tf.nn.relu6,
    "RELU_N1_TO_1": lambda x: tf.clip_by_value(x, -1.0, 1.0),
}


class RangeRule(enum.Enum):
    """Where the range of a kernel's output comes from."""

    OWN = "own"
    FOLLOWS = "follows the input"
    SHARED = "shared by all operands"
    FIXED = "fixed"


class Clipping(enum.Enum):
    """What it costs a kernel if its input's range leaves out a few extreme values."""

    HARMFUL = enum.auto()  # As for a root or a comparison.
    MAKES_TIES = enum.auto()  # It picks the largest values, and clipped ones are all equal.
    TOLERATED = enum.auto()  # A clipped value is an error like any other.
    FREE_WHERE_FLAT = enum.auto()  # Tolerated, and free on a side where the function is flat.


BELOW, ABOVE, BOTH_SIDES = (-1,), (1,), (-1, 1)


@dataclasses.dataclass(frozen=True)
class Weights:
    """How the file stores weights that an op holds with their output channels last."""

    permutation: tuple[int, ...]
    delegates_packed: bool = False  # Whether XNNPACK takes the op with packed weights.

    def is_packed(self, op: Op, target: str) -> bool:
        return op.weights.bits <= 4 and TARGETS[target].packs(op.kernel, op.bits)

    def rounds_twice(self, op: Op, target: str) -> bool:
        """Says whether a built-in kernel rescales the sums, by so little that its way shows."""
        is_delegated = self.delegates_packed and TARGETS[target].has_xnnpack
        return op.bits == 8 and self.is_packed(op, target) and not is_delegated

    @property
    def channel_axis(self) -> int:
        return self.permutation.index(len(self.permutation) - 1)


@dataclasses.dataclass(frozen=True)
class Kernel:
    name: str  # The builtin operator's.
    compute: Callable[..., Any]  # In float, from the op's operands and attrs.
    # Op versions for int8 and int16 operands; `version` may raise them for a use of the op.
    versions: tuple[int, int]
    rule: RangeRule = RangeRule.OWN
    # TensorFlow ops that become this kernel with the same operands. Others get a `lowers` rule.
    covers: str = ""
    options: str | None = None  # The flatbuffer table, less "Options".
    bits: tuple[int, ...] = BOTH  # The activation widths at which the operator is defined.
    weights: Weights | None = None
    fuses: bool = False  # Whether it takes a fused activation.
    written_as: str | None = None  # The builtin operator if it has another name, or "" for none.

    # What kind of function it is.
    elementwise: bool = False  # Of operands that broadcast against each other.
    only_reshapes: bool = False  # The same values, in the same order.
    reduces: bool = False  # Over the axes that its second operand lists.
    gathers: bool = False  # From its first operand, at the indices in its second.
    rectifies: bool = False  # It passes positive values on, and damps negative ones.
    # Whether a positive scale for each channel of the input comes out as the same on the output.
    commutes_with_scale: bool = False
    # The sides on which one value far beyond the rest is as good as another.
    saturates: tuple[int, ...] = ()
    takes_masks: bool = False  # Whether models hide values from it by making them very negative.
    clipping: Clipping = Clipping.HARMFUL

    # How it rounds, and what that asks of scales.
    # The output's (scale, zero point), for kernels that dictate it.
    fixed: Callable[[Op], tuple[float, int]] | None = None
    # Whether results fall between the levels of a range that the input shares.
    rounds: bool = False
    ties_outwards: bool = False  # Whether a result midway between two codes goes away from code 0.
    # Whether the kernel rescales the "sum" or the "product" of its inputs to the output's scale,
    # and the least and greatest ratio of scales that every runtime accepts for that.
    combines: str | None = None
    ratios: tuple[float, float] = (0.0, float("inf"))
    # The least span of the input's range, and the greatest that the 16-bit kernel takes.
    input_spans: tuple[float, float] = (0.0, float("inf"))
    interpolates: bool = False  # At 16 bits, between the 513 entries of a table.
    undefined: int | None = None  # That table's code for inputs up to zero, if they have no result.
    # Attrs with which `compute` rounds as the built-in kernel does, where XNNPACK's is finer.
    builtin_attrs: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    only_width: Callable[[Op], int | None] = lambda op: None  # Where a use has no choice.
    tolerance: tuple[int, int] = (1, 1)  # Steps from the simulation, at 8 and at 16 bits.
    order: tuple[int, ...] | None = None  # The operands' order in the file, if it differs.
    version: Callable[[Any], int] | None = None  # Of a `litert.operators.Operator`.

    def widths(self, target: str) -> tuple[int, ...]:
        """Returns the activation widths at which a target has this kernel."""
        return tuple(bits for bits in TARGETS[target].widths(self.name) if bits in self.bits)

    def least_ratio(self, bits: int) -> float:
        """The tighter limits are XNNPACK's, and it runs no 16-bit op."""
        return min(self.ratios[0], 2.0**-31) if bits == 16 else self.ratios[0]

    def greatest_ratio(self, bits: int) -> float:
        """A product of two 16-bit codes leaves MUL no room to scale up in 32 bits."""
        return 1.0 if self.name == "MUL" and bits == 16 else self.ratios[1]

    @property
    def tolerates_clipping(self) -> bool:
        return self.clipping in (Clipping.TOLERATED, Clipping.FREE_WHERE_FLAT)

    @property
    def keeps_range(self) -> bool:
        return self.rule in (RangeRule.FOLLOWS, RangeRule.SHARED)


KERNELS: dict[str, Kernel] = {}


def row(name: str, compute: Callable[..., Any], *args: Any, **fields: Any) -> Kernel:
    KERNELS[name] = Kernel(name, compute, *args, **fields)
    return KERNELS[name]


def by_width(at_8: tuple[float, int], at_16: tuple[float, int]) -> Callable[[Op], Any]:
    return lambda op: at_8 if op.bits == 8 else at_16


def as_builtin(op: Op) -> Op:
    """Returns an op as LiteRT's built-in kernels and tflite-micro's run it."""
    attrs = KERNELS[op.kernel].builtin_attrs
    return op.replace(attrs={**op.attrs, **attrs}) if attrs else op


def compute(op: Op, operands: list[tf.Tensor], activate: bool = True) -> list[tf.Tensor]:
    """Returns an op's outputs in float."""
    result = KERNELS[op.kernel].compute(*operands, **op.attrs)
    if op.activation and activate:
        result = ACTIVATIONS[op.activation](result)
    return list(result) if isinstance(result, list | tuple) else [result]


def kernels_where(has_property: Callable[[Kernel], object]) -> frozenset[str]:
    return frozenset(name for name, kernel in KERNELS.items() if has_property(kernel))
