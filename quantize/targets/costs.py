"""What an op costs on a target, in nanoseconds, by its size, its bit width and its form."""

from __future__ import annotations

from quantize.targets.measured import MEASURED

# Up to this many taps, XNNPACK has a kernel of its own for a depthwise convolution.
MAX_FAST_TAPS = 25
FLOAT_PRODUCT = 0.01  # In XNNPACK. The pretrained networks' float files take 0.009 to 0.013.
_DISPATCH = 50.0  # For any op, from the zoo's MLP, whose ops do next to no work.
_FREE = frozenset({"IDENTITY", "FAKE_QUANT"})  # They write no operator.
_ALIKE = {"TRANSPOSE_CONV": "CONV_2D", "TO_FLOAT": "QUANTIZE/width", "FROM_FLOAT": "QUANTIZE/width"}


def nanoseconds(
    target: str, form: str, bits: int, values: float, macs: float = 0, only_moves: bool = False
) -> float:
    """`form` is a kernel, or "KERNEL/variant". `macs` counts multiply-accumulates for each value.

    A kernel that was not measured counts as a transpose if it only moves values, and otherwise as
    a sum. A target that was not measured counts as a microcontroller.
    """
    if form in _FREE:
        return 0.0
    table = MEASURED.get(target, MEASURED["tflite-micro"])
    costs = table.get(_ALIKE.get(form, form)) or table["TRANSPOSE" if only_moves else "ADD"]
    each = {width: per_value + per_mac * macs for width, (per_value, per_mac) in costs.items()}
    # Twice the bytes take twice the RAM and half the SIMD lanes, which no portable kernel shows.
    cost = each[8] if bits == 8 or "/width" in form else max(each.get(16, 0), 2 * each[8])
    return _DISPATCH + values * cost
