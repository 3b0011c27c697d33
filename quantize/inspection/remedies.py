"""What one layer costs, and the rule that would remove that error."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

from quantize.inspection.layers import Site
from quantize.settings import Rule

OVERALL_ADVICE = {
    "weights": "Fine-tune. If weights have under 8 bits, `choose_widths` can give more layers 8.",
    "rounding": "Give the whole model 16-bit activations, or fine-tune.",
    "clipping": "Calibrate on samples like these.",
}


@dataclasses.dataclass(frozen=True)
class Spread:
    """A layer's values before they are clipped and rounded, against the file's range for them."""

    range: tuple[float, float]
    ends: tuple[float, float]  # Of the histogram.
    counts: tuple[int, ...]
    clipped: float  # The share of values outside the range.


@dataclasses.dataclass(frozen=True)
class LayerScore:
    name: str
    kernel: str
    weight_bits: int | None
    activation_bits: int
    share: float  # Of the outputs' squared error, that this layer itself causes.
    sqnr: float  # Of its result, with the errors of all layers before it.
    cause: str  # "weights", "rounding" or "clipping".
    sources: tuple[int, ...]  # The positions of the layers that it reads.
    spread: Spread | None = None
    rule: Rule | None = None
    advice: str = ""

    @property
    def width(self) -> str:
        return width_label(self.weight_bits, self.activation_bits)


def width_label(weight_bits: int | None, activation_bits: int) -> str:
    return (f"W{weight_bits}" if weight_bits else "") + f"A{activation_bits}"


def rule_for(names: Sequence[str], **fields: Any) -> Rule:
    """Returns a rule for exactly these layers."""
    pattern = "|".join(map(re.escape, names))
    return Rule(f"^({pattern})$" if len(names) > 1 else f"^{pattern}$", **fields)


def remedy(score: LayerScore, site: Site, neighbours: Sequence[str]) -> tuple[Rule | None, str]:
    """Returns the cheapest rule that removes a layer's main cause of error, and says why."""
    if not site.stored.is_quantized:
        return None, "It is float."
    if score.cause == "weights" and score.weight_bits and site.weights:
        if score.weight_bits < 8:
            advice = f"Its {score.weight_bits}-bit weights are too coarse. Give them 8 bits."
            return rule_for([site.name], weight_bits=8, per_channel=True), advice
        if site.weights.is_quantized and len(site.weights.scale) == 1 < site.stored.shape[-1]:
            advice = "Its weights share one scale. Give each channel its own."
            return rule_for([site.name], weight_bits=8, per_channel=True), advice
        advice = "Its weights differ from the float model's even at 8 bits. Fine-tune, or keep it "
        return rule_for([site.name], keep_float=True), advice + "float."
    if score.cause == "clipping":
        advice = (
            "Its range clips values that matter. Give 16 bits to it and to the layers that read "
            "it, which makes room for them; and calibrate on samples like these."
        )
    elif score.activation_bits < 16:
        advice = "Its range is too wide for 8 bits. Give 16 to it and to the layers that read it."
    else:
        return rule_for(neighbours, keep_float=True), "Even 16 bits are too few. Keep it float."
    return rule_for(neighbours, activation_bits=16) if neighbours else None, advice
