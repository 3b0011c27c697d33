"""Finds the loops that a flat graph spells out step by step, from its structure alone.

Uses of one weight that depend on each other are in successive steps. From those, the match
spreads to the ops that feed them. Any kind of graph will do, described as `Vertex` objects.
"""

from __future__ import annotations

import bisect
import collections
import dataclasses
import itertools
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from typing import Any

from graph_transforms.graph import reachable

MIN_STEPS = 3


@dataclasses.dataclass(frozen=True, eq=False)
class Vertex:
    op: Any
    key: Hashable  # Equal for ops that compute the same from their inputs.
    inputs: Sequence[Any]
    outputs: Sequence[Any]
    weights: Hashable = None  # What identifies the real constants that it reads, if any.


@dataclasses.dataclass(frozen=True, eq=False)
class Loop:
    """Tensors go by the one that the first step has in their place."""

    # For each op of the first step, in execution order, its copy in each step. The last step
    # lacks those whose results nothing would read.
    copies: dict[Vertex, list[Vertex]]
    series: dict[Any, list[Any]]  # The same for each tensor that the first step reads or makes.
    carried: dict[Any, Any]  # Each initial state, and the tensor that the next step reads for it.
    sequences: list[Any]  # What comes from outside, and differs in each step.
    invariants: list[Any]
    length: int

    @property
    def body(self) -> list[Any]:
        return [vertex.op for vertex in self.copies]

    @property
    def recurrent(self) -> list[Vertex]:
        """The first step's ops that depend on a state. Two loops may share the others."""
        varying, found = set(self.carried), []
        for vertex in self.copies:
            if not varying.isdisjoint(vertex.inputs):
                varying.update(vertex.outputs)
                found.append(vertex)
        return found

    @property
    def results(self) -> list[list[Any]]:
        """The series of the tensors that depend on a state."""
        return [self.series[y] for vertex in self.recurrent for y in vertex.outputs]


def find_loops(vertices: Sequence[Vertex]) -> list[Loop]:
    """Returns the loops among ops in execution order. Stacked layers come out as one loop."""
    finder = Finder(vertices)
    chains, loops = finder.chains(), []
    # A layer that runs backwards over another's results matches only once that one is taken.
    for chain in chains * 2:
        if finder.taken.isdisjoint(chain) and (loop := finder.loop_through(chain)):
            loops.append(loop)
            finder.taken.update(*(loop.copies[vertex] for vertex in loop.recurrent))
    finder.taken.update(*(copies for loop in loops for copies in loop.copies.values()))
    return [finder.with_outputs(loop) for loop in loops]


class Finder:
    def __init__(self, vertices: Sequence[Vertex]) -> None:
        self.positions = {vertex: i for i, vertex in enumerate(vertices)}
        self.producers = {y: vertex for vertex in vertices for y in vertex.outputs}
        self.readers = collections.defaultdict(list)
        for vertex in vertices:
            for x in dict.fromkeys(vertex.inputs):
                self.readers[x].append(vertex)
        self.taken: set[Vertex] = set()

    def chains(self) -> list[list[Vertex]]:
        """Returns runs of uses of one weight, each after the one before. Later runs come first."""
        groups = collections.defaultdict(list)
        for vertex in self.positions:
            if vertex.weights is not None:
                groups[vertex.key, vertex.weights].append(vertex)
        found = [c for g in groups.values() if len(g) >= MIN_STEPS for c in self._linked(g)]
        found = [chain for chain in found if len(chain) >= MIN_STEPS]
        return sorted(found, key=lambda chain: -self.positions[chain[-1]])

    def _linked(self, group: Sequence[Vertex]) -> Iterable[list[Vertex]]:
        numbers = {vertex: i for i, vertex in enumerate(group)}
        latest: dict[Any, int] = {}  # For each tensor, the last member that it depends on.
        by_end: dict[int, list[Vertex]] = {}
        first, last = self.positions[group[0]], self.positions[group[-1]]
        for vertex in itertools.islice(self.positions, first, last + 1):
            before = max((latest.get(x, -1) for x in vertex.inputs), default=-1)
            if vertex in numbers:
                by_end[numbers[vertex]] = [*by_end.pop(before, ()), vertex]
            latest.update(dict.fromkeys(vertex.outputs, numbers.get(vertex, before)))
        return by_end.values()

    def _successors(self, chain: Sequence[Vertex]) -> dict[Vertex, Vertex]:
        """Returns, for the chain's ops and those that feed them, the same op in the next step."""
        following: dict[Vertex, Vertex] = {}
        reached: set[Vertex] = set()

        def match(pairs: list[tuple[Vertex, Vertex]]) -> None:
            for a, b in pairs:
                is_free = a not in following and b not in reached and self.taken.isdisjoint((a, b))
                if a is not b and a.key == b.key and is_free:
                    following[a] = b
                    reached.add(b)
                    pairs += [
                        (self.producers[x], self.producers[y])
                        for x, y in zip(a.inputs, b.inputs)
                        if x in self.producers and y in self.producers
                    ]

        match(list(itertools.pairwise(chain)))
        # The last step's later ops feed no use of the weight, so they are matched forwards.
        for vertex in self.positions:
            if vertex in reached and vertex not in following:
                match([(vertex, twin) for twin in self._twins(vertex, following)][:1])
        return following

    def _twins(self, vertex: Vertex, following: dict[Vertex, Vertex]) -> Iterator[Vertex]:
        """Yields the ops like this one that read the next step's tensors where those are known."""
        known = {
            slot: following[source].outputs[source.outputs.index(x)]
            for slot, x in enumerate(vertex.inputs)
            if (source := self.producers.get(x)) in following
        }
        for twin in self.readers[next(iter(known.values()))] if known else ():
            if twin.key == vertex.key and all(twin.inputs[i] == x for i, x in known.items()):
                yield twin

    def runs(self, chain: Sequence[Vertex]) -> list[list[Vertex]]:
        """Returns the copies, step by step, of each op that a chain's recurrence needs."""
        following = self._successors(chain)
        firsts = sorted(following.keys() - following.values(), key=self.positions.__getitem__)
        runs = [
            list(reachable([first], lambda v: [following[v]] if v in following else []))
            for first in firsts
        ]
        ends = {run[-1]: run for run in runs if len(run) >= max(len(chain) - 2, MIN_STEPS - 1)}
        # The match runs on into a similar encoder, whose ops are over before the chain starts.
        own = ends.keys() - self._upstream(chain[0].inputs)
        kept = reachable(own, lambda end: (v for v in self._makers(end.inputs) if v in ends))
        return [run for end, run in ends.items() if end in kept]

    def loop_through(self, chain: Sequence[Vertex]) -> Loop | None:
        runs = self.runs(chain)
        if not runs:
            return None
        longest, shortest = max(map(len, runs)), min(map(len, runs))
        if shortest >= longest - 1 and (loop := self._checked(runs)):
            # If the last step has no input, each step has taken the first ops of the next.
            is_fed = (loop.series[x][-1] != loop.series[x][-2] for x in loop.sequences)
            if not loop.sequences or any(is_fed):
                return loop

        def last(count: int) -> Loop | None:
            return self._checked([run[-count:] for run in runs])

        # The first steps may differ from the rest, as when a constant state was folded into them.
        counts = range(shortest, MIN_STEPS - 1, -1)
        place = bisect.bisect_left(counts, True, key=lambda count: last(count) is not None)
        return last(counts[place]) if place < len(counts) else None

    def _checked(self, runs: Collection[list[Vertex]]) -> Loop | None:
        """Returns the loop in which each run is one op's copies, if they are wired as one."""
        ordered = sorted(runs, key=lambda run: self.positions[run[0]])
        copies = {run[0]: list(run) for run in ordered}
        series: dict[Any, list[Any]] = {}
        for first, run in reversed(copies.items()):
            # What a later op reads in the last step must be made there too.
            ends = [series[y][-1] for y in first.outputs if len(series.get(y, ())) > len(run)]
            if ends:
                if ends[0] not in self.producers or self.producers[ends[0]].key != first.key:
                    return None
                run.append(self.producers[ends[0]])
            for tensors in map(list, zip(*((*v.inputs, *v.outputs) for v in run))):
                known = series.setdefault(tensors[0], tensors)
                if any(x != y for x, y in zip(known, tensors)):
                    return None
                series[tensors[0]] = max(known, tensors, key=len)
        members = {vertex for run in copies.values() for vertex in run}
        loop = Loop(copies, series, {}, [], [], max(map(len, runs)))
        outer = []
        for x, tensors in reversed(series.items()):
            if self.producers.get(x) in copies:
                continue
            if self.producers.get(tensors[1]) in copies:
                if tensors[1:] != series[tensors[1]][: len(tensors) - 1]:
                    return None
                loop.carried[x] = tensors[1]
            elif len(set(tensors)) == 1:
                loop.invariants.append(x)
            else:
                loop.sequences.append(x)
                tensors += tensors[-1:] * (loop.length - len(tensors))  # No result depends on it.
            outer += [x] if x in loop.carried else tensors
        is_loop = loop.carried and loop.length >= MIN_STEPS
        return loop if is_loop and members.isdisjoint(self._upstream(outer)) else None

    def _makers(self, tensors: Iterable[Any]) -> list[Vertex]:
        return [self.producers[x] for x in tensors if x in self.producers]

    def _upstream(self, tensors: Iterable[Any]) -> Collection[Vertex]:
        return reachable(self._makers(tensors), lambda vertex: self._makers(vertex.inputs))

    def reading(self, run: Sequence[Vertex]) -> Iterator[list[Vertex]]:
        """Yields the runs of ops that are not taken, and that read a run's results alike."""
        for series in zip(*(vertex.outputs for vertex in run)):
            for first in self.readers[series[0]]:
                slot = list(first.inputs).index(series[0])
                twins = (
                    (v for v in self.readers[y] if v.key == first.key and v.inputs[slot] == y)
                    for y in series
                )
                found = [next((v for v in t if v not in self.taken), None) for t in twins]
                if all(found) and first not in self.taken:
                    yield list(filter(None, found))

    def with_outputs(self, loop: Loop) -> Loop:
        """Adds what each step does with its results that the cell's next step does not need."""
        runs = [loop.copies[vertex] for vertex in loop.recurrent]
        for run in (found for known in runs for found in self.reading(known)):
            if longer := self._checked([*loop.copies.values(), run]):
                loop = longer
                runs.append(run)
                self.taken.update(run)
        return loop
