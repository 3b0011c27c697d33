"""The offline memory plan: an offset in the arena for each tensor."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence

import numpy as np

from quantize.litert.operators import FileGraph
from quantize.memory.aliasing import Aliasing, Block, carried_tensors
from quantize.memory.arena import OFFLINE_PLAN, Arena, encode_plan, lowest_free

_MAX_PLACEMENTS = 12_000  # Of single blocks, over all attempts.
_MAX_ATTEMPTS = 60


def _place(blocks: Sequence[Block]) -> dict[Block, int]:
    """Gives each block in turn the lowest offset at which it meets none of those before it."""
    segments = [segment for block in blocks for segment in block.segments]
    lows, highs, firsts, lasts = np.array(segments, np.int64).reshape(-1, 4).T.copy()
    offsets, count = {}, 0
    for block in blocks:
        own = slice(count, count + len(block.segments))
        is_met = (firsts[:count] <= lasts[own, None]) & (lasts[:count] >= firsts[own, None])
        ours, theirs = np.nonzero(is_met)
        offset = lowest_free(lows[theirs] - highs[own][ours], highs[theirs] - lows[own][ours])
        lows[own] += offset
        highs[own] += offset
        offsets[block], count = offset, own.stop
    return offsets


def _best_placement(blocks: Sequence[Block], least: int) -> dict[Block, int]:
    """Starts with the largest first, and then moves forward the blocks that ended up too high."""
    random = np.random.default_rng(0)
    priorities = {block: float(block.size) for block in blocks}
    best, lowest = {}, np.inf
    for _ in range(min(_MAX_PLACEMENTS // max(len(blocks), 1) + 1, _MAX_ATTEMPTS)):
        offsets = _place(sorted(blocks, key=lambda block: -priorities[block]))
        extent = max((offset + block.size for block, offset in offsets.items()), default=0)
        if extent < lowest:
            best, lowest = offsets, extent
        if extent <= least:
            break
        for block, offset in offsets.items():
            if offset + block.size > (least + lowest) / 2:
                priorities[block] *= random.uniform(1, 2)
    return best


def with_plan(graph: FileGraph) -> tuple[FileGraph, int]:
    """Returns the graph with a plan if that beats the runtime's own, and the arena's bytes."""
    aliasing = Aliasing(graph)
    places = _best_placement(aliasing.blocks, int(aliasing.live_bytes().max(initial=0)))
    planned = dataclasses.replace(graph)
    offsets = {
        (planned, x): start + offset
        for block, start in places.items()
        for x, offset in block.offsets.items()
    }
    callers = collections.Counter(
        callee for g in graph.subgraphs for op in g.operators for callee in op.calls.values()
    )
    for op in graph.operators:
        for callee in (callee for callee in op.calls.values() if callers[callee] == 1):
            carried = carried_tensors(op, callee)
            offsets |= {(callee, x): offsets[planned, y] for x, y in carried.items()}
    planned.metadata = {**graph.metadata, OFFLINE_PLAN: encode_plan(planned, offsets)}
    return min(((g, Arena(g).bytes) for g in (graph, planned)), key=lambda pair: pair[1])
