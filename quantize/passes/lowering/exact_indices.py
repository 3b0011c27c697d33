"""Keeps whole numbers, and the bounds that guard them, exact on their way to a float cast."""

from __future__ import annotations

from collections.abc import Iterable

from graph_transforms.graph import Node, reachable
from quantize.ir.expressions import ELEMENTWISE
from quantize.kernels.logic import MOVES
from quantize.passes.lowering.region import Region

REASON = "its results become indices, which must be exact"
# A scale would miss the whole numbers and the bounds that these give.
_EXACT = {"Floor", "Ceil", "Round", "Rint", "FloorDiv", "Minimum", "Maximum", "ClipByValue"}
_CARRYING = {*ELEMENTWISE, *MOVES, *_EXACT, "Select", "Pack", "Unpack", "ConcatV2", "Split", "Tile"}


def before_casts(region: Region, floats: Iterable[Node]) -> list[Node]:
    """Returns the nodes from each rounding or clipping op to a cast that stays float."""

    def sources(node: Node) -> list[Node]:
        real = (x for x in node.inputs if x.dtype == "float32" and not region.is_static(x))
        return [x.node for x in real if x.node.op in _CARRYING and x not in region.inputs]

    casts = [node for node in floats if node.op == "Cast" and node.attr("DstT").is_integer]
    before = reachable(casts, sources)
    exact = [node for node in before if node.op in _EXACT]
    return list(reachable(exact, lambda node: [n for n in node.consumers if n in before]))
