"""Rewrites a file's graph to need less arena, with every output unchanged."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

from quantize.errors import ExportError
from quantize.litert import tidying
from quantize.litert.operators import FileGraph
from quantize.memory import ordering, placement, search, work
from quantize.memory.aliasing import Aliasing
from quantize.memory.placement import QUICK, THOROUGH
from quantize.memory.search import Candidate

LEAST = "least"
MAX_EXTRA_WORK = 0.25  # For `LEAST`, as a share of the untiled file's.
_SHORTLIST, _FINALISTS = 12, 3  # Candidates that get a quick plan, and a thorough one.


class Fitted(NamedTuple):
    graph: FileGraph
    arena_bytes: int
    stages: tuple[str, ...] = ()  # What was tiled, and how.
    extra_work: float = 0.0  # As a share of the untiled file's.


def check_budget(max_arena: Any, has_signatures: bool) -> None:
    if has_signatures and max_arena is not None:
        raise ExportError(
            "max_arena is for tflite-micro, which runs one signature. Prepare each by itself."
        )
    is_size = isinstance(max_arena, numbers.Integral) and not isinstance(max_arena, bool)
    if not (max_arena > 0 if is_size else max_arena is None or str(max_arena) == LEAST):
        raise ExportError(
            f"max_arena must be a positive whole number of bytes, or {LEAST!r}; not {max_arena!r}."
        )


class _Tilings:
    """The ways to tile a graph, and their plans as far as those have been needed."""

    def __init__(self, orders: Sequence[FileGraph]) -> None:
        # A stage is a run of consecutive ops, so each order has stages that the other lacks.
        found = (candidate for graph in orders for candidate in search.candidates(graph))
        self.all = sorted(found, key=lambda candidate: candidate.bytes)
        self._work = work.total_work(orders[0].operators)
        most_macs = MAX_EXTRA_WORK * work.total_macs(orders[0].operators)
        self.light = [
            candidate
            for candidate in self.all
            if candidate.extra_work <= MAX_EXTRA_WORK * self._work
            and candidate.extra_macs <= most_macs
        ]
        self.planned = functools.cache(self._planned)

    def _planned(self, candidate: Candidate, effort: int) -> Fitted:
        graph, size = placement.with_plan(tidying.with_fewer_records(candidate.apply()), effort)
        return Fitted(graph, size, tuple(candidate.describe()), candidate.extra_work / self._work)

    def finalists(self, candidates: Sequence[Candidate]) -> list[Fitted]:
        """Returns the smallest. The gaps in a plan cannot be foreseen, so several get one."""
        ranked = sorted(candidates[:_SHORTLIST], key=lambda c: _arena(self.planned(c, QUICK)))
        return [self.planned(candidate, THOROUGH) for candidate in ranked[:_FINALISTS]]


def fit(graph: FileGraph, max_arena: int | str | None = None) -> Fitted:
    """Returns the graph in its best order and with a memory plan, tiled if `max_arena` needs it."""
    graph = tidying.with_fewer_records(graph)
    orders = [graph]
    if (better := ordering.reordered(graph)).operators != graph.operators:
        orders.append(better)
    untiled = min((Fitted(*placement.with_plan(order, QUICK)) for order in orders), key=_arena)
    if isinstance(max_arena, str):
        tilings = _Tilings(orders)
        return min([untiled, *tilings.finalists(tilings.light)], key=_arena)
    if max_arena is None or untiled.arena_bytes <= max_arena:
        return untiled
    tilings = _Tilings(orders)
    held = untiled.arena_bytes - int(Aliasing(untiled.graph).live_bytes().max(initial=0))
    hopeful = [candidate for candidate in tilings.all if held + candidate.bytes <= max_arena]
    for candidate in sorted(hopeful, key=lambda candidate: candidate.extra_work):
        if _arena(fitted := tilings.planned(candidate, QUICK)) <= max_arena:
            return fitted
    finalists = [*tilings.finalists(tilings.light), *tilings.finalists(tilings.all)]
    if fitting := [fitted for fitted in finalists if fitted.arena_bytes <= max_arena]:
        return min(fitting, key=lambda fitted: fitted.extra_work)
    raise ExportError(_refusal(max_arena, untiled, min([untiled, *finalists], key=_arena)))


def _arena(fitted: Fitted) -> int:
    return fitted.arena_bytes


def _refusal(max_arena: int, untiled: Fitted, best: Fitted) -> str:
    cost = f", for {best.extra_work:.0%} more work ({untiled.arena_bytes:,} untiled)"
    return (
        f"The file cannot fit an arena of {max_arena:,} bytes. The least found is "
        f"{best.arena_bytes:,} bytes{cost * bool(best.stages)}. Give max_arena={best.arena_bytes} "
        "or more, or use a smaller input or fewer channels."
    )
