"""A step is one use of a kernel. The simulation runs steps, and the writer writes the same ones."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from graph_transforms.attributes import Shape
from quantize.kernels.expressions import Expr


@dataclasses.dataclass(frozen=True)
class Tensor:
    """A value that depends on the input: a tensor of the graph, or one made for it ("name#1")."""

    name: str
    shape: Shape = dataclasses.field(compare=False)
    dtype: str = dataclasses.field(default="float32", compare=False)

    @property
    def is_real(self) -> bool:
        """Real values are quantized; indices and masks are exact as they are."""
        return self.dtype == "float32"

    @property
    def rank(self) -> int:
        return len(self.shape)


Operand = Tensor | Expr


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """A kernel with weights reads (input, weights with output channels last, bias, ...)."""

    kernel: str
    inputs: tuple[Operand, ...]
    outputs: tuple[Tensor, ...]
    # The kernel's options, under the snake_case forms of their flatbuffer names.
    attrs: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    activation: str | None = None  # A fused "RELU", "RELU6" or "RELU_N1_TO_1".
    # The graph's nodes that this step and its siblings stand for. The first names the layer.
    nodes: tuple[str, ...] = ()
    bits: int = 8
    weight_bits: int = 8
    per_channel: bool = True
    # The share of each channel's largest weight that its grid reaches; None for all of it.
    weight_reach: Expr | None = None
    # The mean of what each weight multiplies. With it, the bias makes up for their rounding.
    input_mean: Expr | None = None

    @property
    def layer(self) -> str:
        return self.nodes[0]

    @property
    def tensors(self) -> list[Tensor]:
        """The inputs that depend on the model's input."""
        return [operand for operand in self.inputs if isinstance(operand, Tensor)]

    @property
    def expressions(self) -> list[Expr]:
        operands = (*self.inputs, self.weight_reach, self.input_mean)
        return [operand for operand in operands if isinstance(operand, Expr)]

    def replace(self, **changes: Any) -> Step:
        return dataclasses.replace(self, **changes)

    def renamed(self, tensors: Mapping[Tensor, Tensor]) -> Step:
        inputs = tuple(tensors.get(x, x) if isinstance(x, Tensor) else x for x in self.inputs)
        return self.replace(inputs=inputs, outputs=tuple(tensors.get(y, y) for y in self.outputs))
