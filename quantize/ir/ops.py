"""An op is one use of a kernel. The simulation runs ops, and the writer writes the same ones."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, Literal

from graph_transforms.attributes import Shape
from quantize.ir.expressions import Expr


@dataclasses.dataclass(frozen=True)
class Tensor:
    """A value that depends on the model's input."""

    name: str
    shape: Shape = dataclasses.field(compare=False)
    dtype: str = dataclasses.field(default="float32", compare=False)
    # Whether a rewrite made it, so that the source graph has no tensor with its values.
    is_internal: bool = dataclasses.field(default=False, compare=False)

    @property
    def is_real(self) -> bool:
        """Real values are quantized; indices and masks are exact as they are."""
        return self.dtype == "float32"

    @property
    def is_floating(self) -> bool:
        """Says whether the values are real numbers, be they quantized or left in float."""
        return self.dtype in ("float32", "float")

    @property
    def rank(self) -> int:
        return len(self.shape)

    def derived(self, label: str, **changes: Any) -> Tensor:
        """Returns a new internal tensor like this one."""
        return dataclasses.replace(self, name=f"{self.name}#{label}", is_internal=True, **changes)


Operand = Tensor | Expr


@dataclasses.dataclass(frozen=True)
class QuantSpec:
    """How an operand is quantized."""

    bits: int = 8
    # Scales are stored in the file, or found by the kernel on each call, or there are none.
    mode: Literal["static", "dynamic", "float"] = "static"
    per_channel: bool = False  # A scale for each place along the last axis.
    block_size: int | None = None  # A scale for each block of this many inputs, too.

    def __str__(self) -> str:
        prefix = {"static": "", "dynamic": "d", "float": "f"}[self.mode]
        return f"{prefix}{self.bits}" + (f"/{self.block_size}" if self.block_size else "")


@dataclasses.dataclass(frozen=True, eq=False)
class Op:
    """A kernel with weights reads (input, weights with output channels last, bias, ...)."""

    kernel: str
    inputs: tuple[Operand, ...]
    outputs: tuple[Tensor, ...]
    # The kernel's options, under the snake_case forms of their flatbuffer names.
    attrs: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    activation: str | None = None  # A fused "RELU", "RELU6" or "RELU_N1_TO_1".
    # The source graph's nodes that this op and its siblings stand for. The first names the layer.
    nodes: tuple[str, ...] = ()
    activations: QuantSpec = QuantSpec()  # Of every real operand but the weights and the bias.
    weights: QuantSpec = QuantSpec(per_channel=True)
    # The share of each channel's largest weight at which weights are clipped; None for no clipping.
    clip_ratio: Expr | None = None
    # The mean of what each weight multiplies. With it, the bias makes up for their rounding.
    input_mean: Expr | None = None
    # Whether its weights only undo a rewrite. They keep 8 bits, and calibration leaves them alone.
    is_exact: bool = False

    @property
    def layer(self) -> str:
        return self.nodes[0]

    @property
    def bits(self) -> int:
        return self.activations.bits

    @functools.cached_property
    def tensors(self) -> list[Tensor]:
        """The inputs that depend on the model's input."""
        return [operand for operand in self.inputs if isinstance(operand, Tensor)]

    @property
    def expressions(self) -> list[Expr]:
        operands = (*self.inputs, self.clip_ratio, self.input_mean)
        return [operand for operand in operands if isinstance(operand, Expr)]

    def replace(self, **changes: Any) -> Op:
        return dataclasses.replace(self, **changes)

    def with_bits(self, bits: int) -> Op:
        return self.replace(activations=dataclasses.replace(self.activations, bits=bits))

    def with_weights(self, **changes: Any) -> Op:
        return self.replace(weights=dataclasses.replace(self.weights, **changes))

    def renamed(self, tensors: Mapping[Tensor, Tensor]) -> Op:
        inputs = tuple(tensors.get(x, x) if isinstance(x, Tensor) else x for x in self.inputs)
        return self.replace(inputs=inputs, outputs=tuple(tensors.get(y, y) for y in self.outputs))
