"""The size of tflite-micro's arena, found by following the runtime's own allocation."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from quantize.litert.operators import FileGraph, FileTensor, Operator
from quantize.memory import kernel_sets
from quantize.memory.kernel_sets import ALIGNMENT, KernelSet, aligned, byte_size

OFFLINE_PLAN = "OfflineMemoryAllocation"
UNPLANNED = -1
# Helium's scratch buffers are far larger than the others', so it has a figure of its own.
COVERED = tuple(kernels for kernels in KernelSet if kernels is not KernelSet.HELIUM)

_ALLOCATOR_BYTES = 240
_RECORDER_BYTES = 352  # The Python wheel, which has the reference kernels, also keeps statistics.
_PORT_BYTES = 104  # The full description of an input or output.
# While it plans, the runtime holds a record of each tensor, and another of each buffer.
_TENSOR_PLANNING_BYTES, _BUFFER_PLANNING_BYTES = 32, 40
_REQUEST_BYTES, _SPARE_REQUESTS = 16, 12
# For padding between records, and an arena that does not start at an aligned address.
_SLACK = 4 * ALIGNMENT

Place = tuple[FileGraph, FileTensor]  # Subgraphs may share a tensor, and each has its own copy.


def _places(graph: FileGraph) -> list[Place]:
    return [(subgraph, x) for subgraph in graph.subgraphs for x in subgraph.tensors]


def encode_plan(graph: FileGraph, offsets: Mapping[Place, int]) -> bytes:
    """Returns the metadata that gives tensors their places. The runtime places all others."""
    places = [offsets.get(place, UNPLANNED) for place in _places(graph)]
    return np.array([0, len(graph.subgraphs), len(places), *places], "<i4").tobytes()


def lowest_free(intervals: Iterable[tuple[int, int]]) -> int:
    """Returns the least offset from zero up that is strictly inside none of the intervals."""
    offset = 0
    for low, high in sorted(intervals):
        if low >= offset:
            break
        if high > offset:
            offset = high
    return offset


@dataclasses.dataclass
class _Buffer:
    size: int
    first: int
    last: int
    offset: int = UNPLANNED


def _extent(buffers: Sequence[_Buffer]) -> int:
    """Places buffers as the runtime does: largest first, each in the lowest gap that holds it."""
    unplanned = [buffer for buffer in reversed(buffers) if buffer.offset == UNPLANNED]
    ordered = [buffer for buffer in buffers if buffer.offset != UNPLANNED]
    planned = len(ordered)
    ordered += sorted(unplanned, key=lambda buffer: -buffer.size)
    rows = [(buffer.size, buffer.first, buffer.last, buffer.offset) for buffer in ordered]
    sizes, firsts, lasts, offsets = np.array(rows, np.int64).reshape(-1, 4).T.copy()
    for i in range(planned, len(ordered)):
        live = np.flatnonzero((firsts[:i] <= lasts[i]) & (lasts[:i] >= firsts[i]))
        lows, highs = offsets[live] - sizes[i], offsets[live] + sizes[live]
        offsets[i] = lowest_free(zip(lows.tolist(), highs.tolist()))
    return int((offsets + sizes).max(initial=0))


class Arena:
    """The arena for a file, with the offline plan in its metadata if it has one."""

    def __init__(self, graph: FileGraph, tensors: Sequence[Place] = ()) -> None:
        """Takes the tensors in the file's order, for a file that another tool may have written."""
        self._graph = graph
        self._lifetimes: dict[Place, list[int]] = {}
        self._spans: dict[Operator, list[int]] = {}
        self._time = 0
        self._follow(graph)
        tensors = tensors or _places(graph)
        plan = np.frombuffer(graph.metadata.get(OFFLINE_PLAN, b""), "<i4")[3:].tolist()
        self._tensor_count, self._state_bytes = len(tensors), 0
        self._buffers = []
        for key, offset in zip(tensors, itertools.chain(plan, itertools.repeat(UNPLANNED))):
            if key[1].data is not None or not (size := aligned(byte_size(key[1]))):
                continue
            if key in self._lifetimes:
                first, last = self._lifetimes[key]
                self._buffers.append(_Buffer(size, first, last, offset))
            else:  # Nothing makes it, so it is an op's state.
                self._state_bytes += size
        self._extent = functools.cache(self._extent_with)

    def _follow(self, graph: FileGraph) -> None:
        """Notes when each tensor is in use. A loop's subgraphs count as one run inside its op."""

        def use(tensors: Sequence[FileTensor], is_made: bool) -> None:
            for x in tensors:
                if is_made or (graph, x) in self._lifetimes:
                    self._lifetimes.setdefault((graph, x), [self._time] * 2)[1] = self._time

        use(graph.inputs, True)
        for op in graph.operators:
            self._time += 1
            span = self._spans.setdefault(op, [self._time] * 2)
            use(op.outputs, True)
            for option in sorted(op.calls, key=lambda name: name.startswith(("body", "else"))):
                self._time += 1
                self._follow(op.calls[option])
            use((*op.inputs, *op.outputs), False)
            span[1] = self._time
        use(graph.outputs, False)

    def _extent_with(self, scratch: tuple[tuple[Operator, int], ...]) -> int:
        spans = self._spans
        extra = [_Buffer(aligned(size), spans[op][0], spans[op][1]) for op, size in scratch]
        return _extent([*self._buffers, *extra])

    def bytes_for(self, kernels: KernelSet) -> int:
        """Returns the least size in which the interpreter both starts and runs."""
        graph = self._graph
        operators = [op for g in graph.subgraphs for op in g.operators]
        scratch = tuple(
            (op, size) for op in self._spans for size in kernel_sets.scratch_buffers(op, kernels)
        )
        requests = _REQUEST_BYTES * (len(scratch) + _SPARE_REQUESTS)
        held = _ALLOCATOR_BYTES + 16 * len(graph.subgraphs)
        held += _RECORDER_BYTES * (kernels is KernelSet.REFERENCE)
        held += self._tensor_count * kernel_sets.tensor_record_bytes(kernels)
        # An op's state is allocated for all ops at once, and its larger tables op by op.
        tables = [kernel_sets.table_bytes(op, kernels) for op in operators]
        held += sum(kernel_sets.record_bytes(op, kernels) for op in operators)
        borrowed = map(kernel_sets.preparation_bytes, operators)
        preparing = held + max(map(sum, zip(itertools.accumulate(tables), borrowed)), default=0)
        held += sum(tables) + self._state_bytes + kernels.pointer_bytes * len(scratch)
        planning = held + _TENSOR_PLANNING_BYTES * (self._tensor_count + len(scratch))
        planning += _BUFFER_PLANNING_BYTES * (len(self._buffers) + len(scratch))
        running = held + self._extent(scratch) + _PORT_BYTES * len([*graph.inputs, *graph.outputs])
        return aligned(max(preparing + requests, planning + requests, running) + _SLACK)

    @functools.cached_property
    def bytes(self) -> int:
        return max(map(self.bytes_for, COVERED))
