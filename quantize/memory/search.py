"""Chooses the stages to tile, and how finely.

For a limit on the bytes in use at once, the cheapest set of stages is a shortest path through the
ops. A stage costs work, and also RAM, since each copy of an op has its own records in the arena.
Writing a stage out to measure it is slow, so each has an optimistic price until a path takes it.
"""

from __future__ import annotations

import bisect
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from quantize.litert.operators import FileGraph, Operator
from quantize.memory import kernel_sets, tiling, work
from quantize.memory.aliasing import Aliasing
from quantize.memory.kernel_sets import KernelSet, aligned, byte_size

_MAX_STAGE_OPS, _MAX_PARTS = 40, 64
_COLUMNS, _THIN = (2, 4), 4  # A strip is thin below this many rows.
_OP_BYTES = 200  # The records of a typical op, less its multipliers.
_LIMIT_RATIO = 0.96  # Of each limit to the peak before it.
_PATIENCE = 1.1  # The search ends once the records have swollen the arena by this much.
# The price of doubling the work, as a multiple of the limit. Each gives a search of its own.
_WORK_PRICES = (0.1, 1.0, 10.0)


def _held_bytes(ops: Sequence[Operator]) -> int:
    kernels = KernelSet.CMSIS_NN
    tensors = {x for op in ops for x in (*op.inputs, *op.outputs)}
    size = sum(
        kernel_sets.record_bytes(op, kernels) + kernel_sets.table_bytes(op, kernels) for op in ops
    )
    return size + len(tensors) * kernel_sets.tensor_record_bytes(kernels)


class _Trial(NamedTuple):
    """A stage in so many parts, with the records, work and multiply-accumulates that it adds."""

    parts: int
    peak: int
    held: int
    work: int
    macs: int = 0
    operators: Sequence[Operator] = ()  # A guess has none.


class _Choice(NamedTuple):
    stage: _Stage
    trial: _Trial


@dataclasses.dataclass(eq=False)
class _Stage:
    start: int
    stop: int
    axis: int
    columns: int
    floor: int  # The bytes in use before or after it, whichever is more.
    most_parts: int
    part_bytes: int  # The least that each further part holds.
    trials: list[_Trial]  # By their parts. The first is a guess at the stage in one part.
    finer: _Stage | None  # The same in more columns.

    def offer(self, limit: int) -> _Choice | None:
        """Once strips are thin, their overlap is most of them, and columns may do better."""
        choices = [self._own_offer(limit)]
        if self.finer and (not choices[0] or choices[0].trial.parts > self.most_parts // _THIN):
            choices.append(self.finer.offer(limit))
        return min(filter(None, choices), key=lambda choice: choice.trial.held, default=None)

    def _own_offer(self, limit: int) -> _Choice | None:
        """Returns the trial with the fewest parts within a limit, or a guess at a better one."""
        place = next((i for i, t in enumerate(self.trials) if t.operators and t.peak <= limit), 0)
        fitting, last = self.trials[place] if place else None, self.trials[place - 1]
        # What stands above the floor shrinks at best in proportion.
        wanted = math.ceil(last.parts * (last.peak - self.floor) / (limit - self.floor))
        parts = max(wanted, last.parts + 1 + last.parts // 8)
        if fitting and parts >= fitting.parts:
            return _Choice(self, fitting)
        if parts > self.most_parts:
            return None
        held = max((parts - 1) * self.part_bytes, last.held * parts // last.parts)
        return _Choice(self, _Trial(parts, limit, held, last.work))


@dataclasses.dataclass(eq=False)
class Candidate:
    """A way to tile a graph."""

    graph: FileGraph
    peak: int  # Of the bytes in use at once.
    extra_held: int
    extra_work: int
    extra_macs: int
    choices: tuple[_Choice, ...]

    @property
    def bytes(self) -> int:
        """The arena's size, less the untiled graph's records, if no gaps are left."""
        return self.peak + self.extra_held

    def apply(self) -> FileGraph:
        operators = list(self.graph.operators)
        for stage, trial in reversed(self.choices):
            operators[stage.start : stage.stop] = trial.operators
        return dataclasses.replace(self.graph, operators=operators)

    def describe(self) -> Iterator[str]:
        for stage, trial in self.choices:
            last = self.graph.operators[stage.stop - 1].outputs[0]
            kind = "channel groups" if stage.axis == len(last.shape) - 1 else "strips"
            columns = f" of {stage.columns} columns" * (stage.columns > 1)
            count = stage.stop - stage.start
            yield f"the {count} ops up to {last.name}, in {trial.parts} {kind}{columns}"


class _Search:
    def __init__(self, graph: FileGraph) -> None:
        self._graph = graph
        self._ops = ops = graph.operators
        self.live = Aliasing(graph).live_bytes()
        self.work = work.total_work(ops)
        self._made = dict.fromkeys(graph.inputs, -1)
        self._made |= {y: i for i, op in enumerate(ops) for y in op.outputs}
        self._last_reads = {x: i for i, op in enumerate(ops) for x in op.inputs}
        self._last_reads |= dict.fromkeys(graph.outputs, len(ops))
        # The bytes in use just before each op, and after the last.
        changes = np.zeros(len(ops) + 2, np.int64)
        for x, made in self._made.items():
            changes[made + 1] += aligned(byte_size(x))
            changes[self._last_reads.get(x, made) + 1] -= aligned(byte_size(x))
        self._between = changes.cumsum().tolist()
        self._held = np.cumsum([0, *(_held_bytes([op]) for op in ops)]).tolist()
        self._stages = [list(self._ending_at(stop)) for stop in range(1, len(ops) + 1)]

    def _ending_at(self, stop: int) -> Iterator[_Stage]:
        ops = self._ops[max(stop - _MAX_STAGE_OPS, 0) : stop]
        shape = ops[-1].outputs[0].shape if ops[-1].outputs else ()
        lengths = [sum(1 for _ in tiling.cuts(ops, axis)) for axis in range(len(shape))]
        for axis, length in enumerate(lengths):
            for count in range(1, length + 1):
                is_image = len(shape) == 4 and axis in (1, 2) and count <= min(lengths[1:3])
                if is_image and axis == 2 and shape[2] <= shape[1]:
                    continue  # Strips of rows are as thin, and need no copies.
                stage = None
                for columns in reversed(_COLUMNS if is_image and axis == 1 else ()):
                    if tiling.takes_columns(ops[-count:], columns):
                        stage = self._stage(stop - count, stop, axis, columns, stage)
                yield self._stage(stop - count, stop, axis, 1, stage)

    def _stage(
        self, start: int, stop: int, axis: int, columns: int, finer: _Stage | None
    ) -> _Stage:
        shape = self._ops[stop - 1].outputs[0].shape
        floor = max(self._between[start], self._between[stop])
        whole = _Trial(1, floor + (int(self.live[start:stop].max()) - floor) // columns, 0, 0)
        most, held = shape[axis], self._held[stop] - self._held[start]
        if axis == len(shape) - 1:  # Channels share out their multipliers.
            most, held = most // tiling.CHANNEL_GROUP, _OP_BYTES * (stop - start)
        most, held = min(most, _MAX_PARTS), columns * held
        return _Stage(start, stop, axis, columns, floor, most, held, [whole], finer)

    def _try(self, stage: _Stage, parts: int) -> None:
        ops = self._ops[stage.start : stage.stop]
        touched = dict.fromkeys(x for op in ops for x in (*op.inputs, *op.outputs))
        variable = [x for x in touched if x in self._made]
        inputs = [x for x in variable if self._made[x] < stage.start]
        results = [x for x in variable if self._last_reads.get(x, stage.stop) >= stage.stop]
        tiled = tiling.tiled(ops, results, stage.axis, parts, stage.columns)
        passing = self._between[stage.start] - sum(aligned(byte_size(x)) for x in inputs)
        trial = _Trial(
            parts,
            passing + int(Aliasing(FileGraph(tiled, inputs, results)).live_bytes().max()),
            _held_bytes(tiled) - _held_bytes(ops),
            work.total_work(tiled) - work.total_work(ops),
            work.total_macs(tiled) - work.total_macs(ops),
            tiled,
        )
        bisect.insort(stage.trials, trial, key=lambda trial: trial.parts)

    def cheapest(self, limit: int, work_price: float, most_held: float) -> Candidate | None:
        """Returns the cheapest way to keep the bytes in use within a limit.

        Returns None if there is none, or if its further records would pass `most_held` bytes.
        """

        def priced(stage: _Stage) -> tuple[float, _Choice | None]:
            if not (choice := stage.offer(limit)):
                return math.inf, None
            return choice.trial.held + work_price * choice.trial.work, choice

        offers = [
            {s: priced(s) for s in stages if s.floor < limit < s.trials[0].peak}
            for stages in self._stages
        ]
        while True:
            # The least cost of the ops before each, and the stages that give it.
            costs, paths = [0.0], [dict[_Stage, _Choice]()]
            for i, ending in enumerate(offers):
                cost, path = costs[i] if self.live[i] <= limit else math.inf, paths[i]
                for stage, (price, choice) in ending.items():
                    if choice and costs[stage.start] + price < cost:
                        cost, path = (
                            costs[stage.start] + price,
                            {**paths[stage.start], stage: choice},
                        )
                costs.append(cost)
                paths.append(path)
            if cost == math.inf or sum(trial.held for _, trial in path.values()) > most_held:
                return None
            guesses = {
                stage: choice for stage, choice in path.items() if not choice.trial.operators
            }
            if not guesses:
                return self._candidate(tuple(path.values()))
            for stage, (form, trial) in guesses.items():
                self._try(form, trial.parts)
                offers[stage.stop - 1][stage] = priced(stage)

    def _candidate(self, choices: tuple[_Choice, ...]) -> Candidate:
        live = self.live.copy()
        for stage, trial in choices:
            live[stage.start : stage.stop] = trial.peak
        held, extra, macs = np.sum([(t.held, t.work, t.macs) for _, t in choices], 0).tolist()
        return Candidate(self._graph, int(live.max()), held, extra, macs, choices)


def candidates(graph: FileGraph) -> list[Candidate]:
    """Returns ways to tile a graph, from the lightest to those that need the least RAM."""
    search, found = _Search(graph), {}
    for price in _WORK_PRICES:
        peak = least = int(search.live.max(initial=0))
        while peak:
            limit = int(peak * _LIMIT_RATIO)
            candidate = search.cheapest(
                limit, price * peak / search.work, _PATIENCE * least - limit
            )
            if not candidate:
                break
            found[candidate.bytes, candidate.extra_work] = candidate
            peak, least = candidate.peak, min(least, candidate.bytes)
    return list(found.values())
