"""Rewrites a file's graph to need less arena, with every output unchanged."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

from quantize.errors import ExportError
from quantize.litert.operators import FileGraph
from quantize.memory import ordering, placement, search, work
from quantize.memory.aliasing import Aliasing

LEAST = "least"
MAX_EXTRA_WORK = 0.25  # For `LEAST`, as a share of the untiled file's.
_FINALISTS = 4  # Candidates that get a whole plan, since the gaps in one cannot be foreseen.


class Fitted(NamedTuple):
    graph: FileGraph
    arena_bytes: int
    stages: tuple[str, ...] = ()  # What was tiled, and how.
    extra_work: float = 0.0  # As a share of the untiled file's.


def check_budget(max_arena: Any) -> None:
    is_size = isinstance(max_arena, numbers.Integral) and not isinstance(max_arena, bool)
    if not (max_arena > 0 if is_size else max_arena in (None, LEAST)):
        raise ExportError(
            f"max_arena must be a positive whole number of bytes, or {LEAST!r}; not {max_arena!r}."
        )


def fit(graph: FileGraph, max_arena: int | str | None = None) -> Fitted:
    """Returns the graph in its best order and with a memory plan, tiled if `max_arena` needs it."""
    orders = [graph]
    if (better := ordering.reordered(graph)).operators != graph.operators:
        orders.append(better)
    untiled = min((Fitted(*placement.with_plan(g)) for g in orders), key=_arena)
    if max_arena is None or (
        isinstance(max_arena, numbers.Integral) and _arena(untiled) <= max_arena
    ):
        return untiled
    # A stage is a run of consecutive ops, so each order has stages that the other lacks.
    ways = [(g, candidate) for g in orders for candidate in search.candidates(g)]
    ways.sort(key=lambda way: way[1].bytes)
    all_work, all_macs = work.total_work(graph.operators), work.total_macs(graph.operators)

    @functools.cache
    def planned(number: int) -> Fitted:
        g, candidate = ways[number]
        stages, share = tuple(candidate.describe(g)), candidate.extra_work / all_work
        return Fitted(*placement.with_plan(candidate.apply(g)), stages, share)

    def smallest(among: Sequence[int]) -> Fitted:
        return min([untiled, *map(planned, among)], key=_arena)

    light = [
        number
        for number, (_, candidate) in enumerate(ways)
        if candidate.extra_work <= MAX_EXTRA_WORK * all_work
        and candidate.extra_macs <= MAX_EXTRA_WORK * all_macs
    ][:_FINALISTS]
    if isinstance(max_arena, str):
        return smallest(light)
    held = _arena(untiled) - int(Aliasing(untiled.graph).live_bytes().max(initial=0))
    finalists = sorted({*light, *range(min(len(ways), _FINALISTS))})
    hopeful = {i for i, (_, way) in enumerate(ways) if held + way.bytes <= max_arena}
    for number in sorted(hopeful.union(finalists), key=lambda i: (ways[i][1].extra_work, i)):
        if _arena(planned(number)) <= max_arena:
            return planned(number)
    raise ExportError(_refusal(max_arena, untiled, smallest(sorted(hopeful.union(finalists)))))


def _arena(fitted: Fitted) -> int:
    return fitted.arena_bytes


def _refusal(max_arena: int, untiled: Fitted, best: Fitted) -> str:
    cost = f", for {best.extra_work:.0%} more work ({untiled.arena_bytes:,} untiled)"
    return (
        f"The file cannot fit an arena of {max_arena:,} bytes. The least found is "
        f"{best.arena_bytes:,} bytes{cost * bool(best.stages)}. Give max_arena={best.arena_bytes} "
        "or more, or use a smaller input or fewer channels."
    )
