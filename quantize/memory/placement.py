"""The offline memory plan: an offset in the arena for each tensor."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import math
import random
from collections.abc import Sequence

import numpy as np

from quantize.litert.operators import FileGraph
from quantize.memory.aliasing import Aliasing, Block, carried_tensors
from quantize.memory.arena import OFFLINE_PLAN, Arena, encode_plan, lowest_free
from quantize.memory.kernel_sets import aligned

QUICK, THOROUGH = 40_000, 500_000  # How many placements of single blocks to try.
_HARDNESS = 24  # Of the soft maximum by which plans are compared.


def _clashes(blocks: Sequence[Block]) -> list[list[tuple[int, int, int]]]:
    """Lists for each block the others that it meets, and the offsets from them that are barred."""
    rows = [(i, *segment) for i, block in enumerate(blocks) for segment in block.segments]
    owners, lows, highs, firsts, lasts = np.array(rows, np.int64).reshape(-1, 5).T
    found = []
    for i in range(len(blocks)):
        own = np.flatnonzero(owners == i)
        is_met = (firsts <= lasts[own, None]) & (lasts >= firsts[own, None]) & (owners != i)
        ours, theirs = np.nonzero(is_met)
        gaps = owners[theirs], lows[theirs] - highs[own[ours]], highs[theirs] - lows[own[ours]]
        merged: list[tuple[int, int, int]] = []
        for other, low, high in sorted(zip(*(column.tolist() for column in gaps))):
            if merged and merged[-1][0] == other and low < merged[-1][2]:
                _, low, reached = merged.pop()
                high = max(high, reached)
            merged.append((other, low, high))
        found.append(merged)
    return found


def _pack(blocks: Sequence[Block], least: int, effort: int) -> dict[Block, int]:
    """Gives each block in turn the lowest offset that is free, and searches for the best order.

    It starts with the largest first. Under a soft maximum, lowering one of many high blocks counts.
    """
    clashes, sizes = _clashes(blocks), [aligned(block.size) for block in blocks]

    def height(i: int, offset: int) -> float:
        return sizes[i] * ((offset + sizes[i]) / least) ** _HARDNESS

    def extent(offsets: dict[int, int]) -> int:
        return max((offset + sizes[i] for i, offset in offsets.items()), default=0)

    def place(order: list[int], offsets: dict[int, int], limit: float) -> float:
        """Adds the blocks that `offsets` lacks, and gives up once their height passes the limit."""
        total = sum(itertools.starmap(height, offsets.items()))
        for i in order[len(offsets) :]:
            taken = [
                (offsets[j] + low, offsets[j] + high) for j, low, high in clashes[i] if j in offsets
            ]
            offsets[i] = lowest_free(taken)
            if (total := total + height(i, offsets[i])) > limit:
                break
        return total

    order, offsets = sorted(range(len(blocks)), key=lambda i: -sizes[i]), dict[int, int]()
    total, best, rng = place(order, offsets, math.inf), offsets, random.Random(0)
    effort = min(effort, 20 * len(blocks) ** 2)
    while effort > 0 and extent(best) > least:
        # Either a high block goes earlier, or a large one makes way for others.
        is_high = rng.random() < 0.5
        odds = [height(i, offsets[i]) if is_high else sizes[i] for i in order]
        (old,) = rng.choices(range(len(order)), odds)
        new = rng.randint(0, old if is_high else min(2 * old + 4, len(order) - 1))
        tried_order, kept = list(order), min(old, new)
        tried_order.insert(new, tried_order.pop(old))
        tried = {i: offsets[i] for i in order[:kept]}
        if (tried_total := place(tried_order, tried, total)) <= total:
            order, offsets, total = tried_order, tried, tried_total
            best = min(best, offsets, key=extent)
        effort -= len(tried) - kept + len(order) // 8 + 1
    return {blocks[i]: offset for i, offset in best.items()}


def with_plan(graph: FileGraph, effort: int) -> tuple[FileGraph, int]:
    """Returns the graph with a plan if that beats the runtime's own, and the arena's bytes."""
    aliasing = Aliasing(graph)
    places = _pack(aliasing.blocks, int(aliasing.live_bytes().max(initial=1)), effort)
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
