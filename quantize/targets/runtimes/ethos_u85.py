"""Ethos-U85, through the Vela compiler. It lifts several of the smaller NPUs' limits."""

from __future__ import annotations

import dataclasses
import math

from quantize.targets.runtimes import ethos_u

TARGET = dataclasses.replace(
    ethos_u.TARGET,
    name="ethos-u85",
    vela=("ethos-u85-256", "Ethos_U85_SYS_Flash_High"),
    max_padded_stride=math.inf,
    objections={
        **{k: v for k, v in ethos_u.TARGET.objections.items() if k.startswith("RESIZE")},
        "TRANSPOSE_CONV": ethos_u.output_padding,
        "MAX_POOL_2D": ethos_u.pool_window,
        "AVERAGE_POOL_2D": ethos_u.pool_window,
    },
)
