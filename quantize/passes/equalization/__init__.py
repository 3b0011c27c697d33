"""Cross-layer equalization: gives each channel the scale at which its rounding costs the least.

The layers before a tensor multiply each channel by a factor, and those after it divide by it. This
also smooths a transformer's outlier channels into its weights. Where the factors meet an op that
cannot take them, such as a gate or a norm's statistics, a bridge undoes them for that op alone.
"""

from __future__ import annotations

import numpy as np

from quantize.analysis import latency
from quantize.ir.graph import LoweredGraph
from quantize.passes.compilation import Compilation
from quantize.passes.equalization.rescaling import Rescaling
from quantize.passes.equalization.search import Search

# In a classifier, clipping removes much of the error that a bridge would, so only this share of the
# estimate counts. The pretrained EfficientNet-B0 gives up 1 dB for it, and runs an eighth faster.
_BORNE_OUT = 0.1


def equalize(c: Compilation, is_clipped_later: bool = True) -> LoweredGraph:
    """Takes every free choice that helps, and the bridges that are worth their time and bytes."""
    search = Search(c)
    time, size = search.latency.of_all(c.graph.ops), search.latency.bytes(c.graph.ops)
    choices = search.choices()
    taken = [choice for choice in choices if not choice.bytes]
    priced = [choice for choice in choices if choice.bytes]
    priced.sort(key=lambda choice: (choice.nanoseconds / time + choice.bytes / size) / choice.gain)
    error = c.estimated_error() - sum(choice.gain for choice in taken)
    totals = np.cumsum([(0, 0, 0), *((x.gain, x.nanoseconds, x.bytes) for x in priced)], 0)
    share = _BORNE_OUT if is_clipped_later and c.results.holds_classes else 1.0
    penalties = [
        c.penalty(share * max(error - gain, 0), time + added) + np.log1p(bridges / size)
        for gain, added, bridges in totals
    ]
    chosen = taken + priced[: np.argmin(penalties)]
    return Rescaling(c).applied([scaled for choice in chosen for scaled in choice.spaces])


def equalize_if_needed(c: Compilation) -> LoweredGraph:
    """Leaves a model alone whose error no user would notice."""
    is_noticed = c.estimated_error() > 3 * latency.UNNOTICED
    return equalize(c, is_clipped_later=False) if is_noticed else c.graph
