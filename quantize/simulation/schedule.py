"""When a model that trains from scratch starts to quantize, and when its statistics freeze."""

from __future__ import annotations

import dataclasses
import numbers

from quantize.errors import QuantizeError


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The delays count training steps.

    Training is in float before `quant_delay`. Batch norm uses the batch's statistics before
    `freeze_bn_delay`, or always if that is None. Until both have passed, ranges follow the
    activations as a moving average with `ema_decay`; after that they are learned.
    """

    quant_delay: int = 0
    freeze_bn_delay: int | None = None
    ema_decay: float = 0.9

    def __post_init__(self) -> None:
        delays = {"quant_delay": self.quant_delay, "freeze_bn_delay": self.freeze_bn_delay or 0}
        for name, delay in delays.items():
            if not isinstance(delay, numbers.Integral) or delay < 0:
                raise QuantizeError(f"{name} is {delay!r}, but must be a count of steps.")
        if not isinstance(self.ema_decay, numbers.Real) or not 0 <= self.ema_decay < 1:
            raise QuantizeError(f"ema_decay is {self.ema_decay!r}, but must be from 0 to below 1.")

    @property
    def end(self) -> int | None:
        """The step from which training is fine-tuning, if there is one."""
        return None if self.freeze_bn_delay is None else max(self.quant_delay, self.freeze_bn_delay)
