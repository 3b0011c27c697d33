"""Writes an activation as `x * gate(x)`, in which the value may carry a scale for each channel."""

from __future__ import annotations

import math

from quantize.ir.builder import OpBuilder, Rewrite
from quantize.ir.expressions import Expr, call, literal, named
from quantize.ir.ops import Op, Tensor

_X = named("x")
_NORMAL = 0.5 * (1.0 + call("Erf", _X * math.sqrt(0.5)))
_NEARLY_NORMAL = call("Sigmoid", _X * (_X * _X * 0.044715 + 1.0) * math.sqrt(8 / math.pi))
# For each kernel that has a gate: the kernel that computes it, and the inputs over which it opens.
GATES = {"HARD_SWISH": ("FAKE_QUANT", (-3.0, 3.0)), "GELU": ("LOOKUP", (-4.0, 4.0))}


def scale_channels(b: OpBuilder, x: Tensor, scale: Expr, shift: float = 0.0) -> Tensor:
    """Emits `x * scale + shift` as a 1x1 depthwise convolution, whose weights round exactly."""
    channels = x.shape[-1]
    assert channels is not None
    y = b.emit(
        "DEPTHWISE_CONV_2D",
        x if x.rank == 4 else b.reshape(x, [1, -1, 1, channels]),
        call("broadcast", scale, [1, 1, 1, channels]),
        call("broadcast", shift, [channels]),
        padding="VALID",
        depth_multiplier=1,
        stride_h=1,
        stride_w=1,
        dilation_h_factor=1,
        dilation_w_factor=1,
    )
    is_uniform = scale.op == "literal" and not scale.payload[1]
    b.ops[-1] = b.ops[-1].replace(is_exact=True).with_weights(per_channel=not is_uniform)
    return y if x.rank == 4 else b.reshape(y, b.sizes(x))


def gate_form(op: Op, unscale: Expr | None = None) -> list[Op]:
    """`unscale` takes the input's channels back to the units in which the gate reads them."""
    b, (x,) = Rewrite(op, "gate"), op.tensors
    if op.kernel == "HARD_SWISH":
        # The range of the result does the clipping.
        ramp = scale_channels(b, x, literal(1 / 6) if unscale is None else unscale / 6.0, 0.5)
        gate = b.emit("FAKE_QUANT", ramp, low=0.0, high=1.0, bits=8)
    else:
        function = _NEARLY_NORMAL if op.attrs["approximate"] else _NORMAL
        gate = b.emit("LOOKUP", scale_channels(b, x, unscale or literal(1.0)), function=function)
    b.emit("MUL", x, gate)
    return b.finished()
