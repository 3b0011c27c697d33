"""Ethos-U85, through the Vela compiler. It has masks, and lifts some of the U55's limits."""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING

from quantize.targets.runtimes import ethos_u, litert
from quantize.targets.target import Defect, names

if TYPE_CHECKING:
    from quantize.ir.ops import Op

_U55 = ethos_u.TARGET
_MASKS = litert.COMPARISONS | names(
    "LOGICAL_AND LOGICAL_NOT LOGICAL_OR REDUCE_ALL REDUCE_ANY SELECT_V2"
)


def _resize(op: Op) -> str | None:
    if all(factor >= 1 and math.log2(factor) % 1 == 0 for factor in ethos_u.resize_factors(op)):
        return None
    return "a bilinear resize enlarges each axis by a power of two"


TARGET = dataclasses.replace(
    _U55,
    name="ethos-u85",
    vela=("ethos-u85-256", "Ethos_U85_SYS_Flash_High"),
    kernels=(_U55.kernels or frozenset()) | _MASKS | names("CAST GATHER LOOKUP REVERSE_V2 TILE"),
    only_8_bits=names("GELU"),
    max_padded_stride=math.inf,
    objections={
        "TRANSPOSE_CONV": ethos_u.output_padding,
        "MAX_POOL_2D": ethos_u.pool_window,
        "AVERAGE_POOL_2D": ethos_u.pool_window,
        "RESIZE_BILINEAR": _resize,
    },
    defects=(
        litert.INEXACT_COMPARISON,
        Defect(
            "GATHER works along the first axis after the batch only",
            names("GATHER"),
            lambda op: op.attrs["axis"] != op.attrs["batch_dims"],
            "gather_on_first_axis",
        ),
        *_U55.defects,
    ),
)
