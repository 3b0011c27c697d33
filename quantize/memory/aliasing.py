"""Which tensors can share their bytes, and when each byte is in use.

A result shares bytes with an operand only where each value is written to the very address that it
is read from. That holds whatever order a kernel works in, so it holds for every vendor's.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
import math
from collections.abc import Container
from typing import NamedTuple

import numpy as np

from quantize.kernels import kernels_where
from quantize.litert.operators import FileGraph, FileTensor, Operator
from quantize.memory import kernel_sets
from quantize.memory.kernel_sets import ALIGNMENT, KernelSet, aligned, byte_size

APART = "apart"  # An attr that gives an op's result a block of its own. The file does not hold it.
RESHAPES = kernels_where(lambda kernel: kernel.only_reshapes)
ELEMENTWISE = frozenset(
    {
        *("ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE", "PRELU", "ABS", "RSQRT"),
        *("RELU", "RELU6", "LEAKY_RELU", "ELU", "HARD_SWISH", "LOGISTIC", "TANH"),
        *("QUANTIZE", "DEQUANTIZE", "CAST"),
    }
)


class Segment(NamedTuple):
    """Bytes of a block from `low` up to `high`, in use from the op `first` to the op `last`."""

    low: int
    high: int
    first: int
    last: int


@dataclasses.dataclass(eq=False)
class Block:
    """Tensors at fixed offsets from each other. One with none stands for an op's scratch."""

    size: int
    offsets: dict[FileTensor, int]
    segments: list[Segment] = dataclasses.field(default_factory=list)


def _span(op: Operator) -> tuple[int, int]:
    """Returns the bytes of its first operand that an op reads from, and up to."""
    x, size = op.inputs[0], byte_size(op.inputs[0])
    if op.code != "SLICE" or op.inputs[1].data is None or not byte_size(op.outputs[0]):
        return 0, size
    low, high = 0, 0
    begins = op.inputs[1].data.view(op.inputs[1].dtype).tolist()
    for begin, count, whole in zip(begins, op.outputs[0].shape, x.shape):
        low, high = low * whole + begin, high * whole + begin + count - 1
    item = size // math.prod(x.shape)
    return low * item, (high + 1) * item


def _is_join(op: Operator) -> bool:
    """Says whether the op's result is its operands' bytes, one after another."""
    is_concatenation = op.code == "CONCATENATION" and "axis" in op.attrs
    return is_concatenation and math.prod(op.outputs[0].shape[: op.attrs["axis"]]) == 1


class Aliasing:
    """The blocks of a graph's own tensors. Those inside its loops are not among them."""

    def __init__(
        self, graph: FileGraph, placed: Container[FileTensor] = (), shares: bool = True
    ) -> None:
        """Leaves out tensors that are `placed` already. Without a plan, none `shares` its bytes."""
        self._graph = graph
        self._last_reads = {x: i for i, op in enumerate(graph.operators) for x in op.inputs}
        self._last_reads |= dict.fromkeys(graph.outputs, len(graph.operators))
        # The last op to join each tensor to others end to end, which is the one to hold it longest.
        self._joins = {x: op for op in graph.operators if _is_join(op) for x in op.inputs}
        self._blocks: dict[FileTensor, Block] = {}
        for x in graph.inputs:
            if x not in placed:
                self._allocate(x)
        for time, op in enumerate(graph.operators):
            results = [y for y in op.outputs if y not in placed]
            if APART in op.attrs:
                self._joins.pop(op.outputs[0], None)
            elif shares and results:
                self._alias(op, time)
            for y in results:
                if y not in self._blocks:
                    self._allocate(y)
        self.blocks = list(dict.fromkeys(self._blocks.values()))
        self._find_segments(shares)

    def _allocate(self, x: FileTensor) -> Block:
        self._blocks[x] = Block(byte_size(x), {x: 0})
        return self._blocks[x]

    def _share(self, y: FileTensor, x: FileTensor, offset: int = 0) -> None:
        block = self._blocks[x]
        # A part of one block cannot also be a part of another, and joining saves more.
        if y not in self._blocks and (y not in self._joins or block.size == byte_size(y)):
            self._blocks[y], block.offsets[y] = block, block.offsets[x] + offset

    def _can_overwrite(self, x: FileTensor, op: Operator, time: int) -> bool:
        if x not in self._blocks:
            return False
        offsets = self._blocks[x].offsets
        low, high = offsets[x], offsets[x] + byte_size(x)
        for other, start in offsets.items():
            end = start + byte_size(other)
            if start < high and low < end:
                is_shifted = other in op.inputs and (start, end) != (low, high)
                if is_shifted or other in op.outputs or self._last_reads.get(other, 0) > time:
                    return False
        return True

    def _alias(self, op: Operator, time: int) -> None:
        if op.code in RESHAPES or op.code == "SLICE":
            (low, high), (y,) = _span(op), op.outputs
            if op.inputs[0] in self._blocks and high - low == byte_size(y) and not low % ALIGNMENT:
                self._share(y, op.inputs[0], low)
        elif op.code in ELEMENTWISE:
            (y,) = op.outputs
            for x in op.inputs:
                is_alike = (x.shape, byte_size(x)) == (y.shape, byte_size(y))
                if is_alike and self._can_overwrite(x, op, time):
                    self._share(y, x)
        elif op.code == "WHILE":
            blocks = [self._blocks.get(x) for x in op.inputs]
            for x, y, block in zip(op.inputs, op.outputs, blocks):
                if blocks.count(block) == 1 and self._can_overwrite(x, op, time):
                    self._share(y, x)
        elif _is_join(op):
            self._join(op)

    def _join(self, op: Operator) -> None:
        """Has the operands made in their places in the result."""
        whole = self._allocate(op.outputs[0])
        for x, start in zip(op.inputs, itertools.accumulate(map(byte_size, op.inputs), initial=0)):
            part = self._blocks.get(x, whole) if self._joins.get(x) is op else whole
            if part is not whole and part.size == byte_size(x) and not start % ALIGNMENT:
                whole.offsets |= {tensor: start + at for tensor, at in part.offsets.items()}
                self._blocks |= dict.fromkeys(part.offsets, whole)

    def _find_segments(self, shares: bool) -> None:
        """A byte is in use from the first op that touches it to the last."""
        graph, touches = self._graph, collections.defaultdict(list)

        def touch(x: FileTensor, time: int, span: tuple[int, int] | None = None) -> None:
            if block := self._blocks.get(x):
                low, high = (block.offsets[x] + end for end in span or (0, byte_size(x)))
                touches[block].append((low - low % ALIGNMENT, aligned(high), time))

        for x in graph.inputs:
            touch(x, 0)
        for time, op in enumerate(graph.operators):
            for x in (*op.inputs, *op.outputs):
                is_sliced = shares and op.code == "SLICE" and x is op.inputs[0]
                touch(x, time, _span(op) if is_sliced else None)
            if scratch := _scratch_bytes(op):
                self.blocks.append(Block(scratch, {}, [Segment(0, scratch, time, time)]))
        for y in graph.outputs:
            touch(y, max(len(graph.operators) - 1, 0))
        for block, spans in touches.items():
            edges = sorted({edge for span in spans for edge in span[:2]})
            for low, high in itertools.pairwise(edges):
                times = [time for start, end, time in spans if start <= low and high <= end]
                block.segments.append(Segment(low, high, times[0], times[-1]))

    def live_bytes(self) -> np.ndarray:
        """Returns the bytes of tensors and scratch buffers that are in use during each op."""
        changes = [0] * (len(self._graph.operators) + 2)
        for low, high, first, last in (s for block in self.blocks for s in block.segments):
            changes[first] += high - low
            changes[last + 1] -= high - low
        return np.cumsum(changes[:-2], dtype=np.int64)


def _scratch_bytes(op: Operator) -> int:
    """Returns room for the op's scratch in any of the vendors' kernels, or for its subgraphs."""
    if op.calls:
        inner = (Aliasing(callee, carried_tensors(op, callee)) for callee in op.calls.values())
        return max(int(aliasing.live_bytes().max(initial=0)) for aliasing in inner)
    sets = (KernelSet.REFERENCE, KernelSet.DSP)
    return max(sum(map(aligned, kernel_sets.scratch_buffers(op, kernels))) for kernels in sets)


def carried_tensors(op: Operator, callee: FileGraph) -> dict[FileTensor, FileTensor]:
    """Maps tensors of a loop's subgraph to the loop's results whose bytes they can share.

    Each turn copies the results to the inputs, and the body's outputs back to the results.
    """
    if op.code != "WHILE":
        return {}
    moved = [y for x, y in zip(callee.inputs, callee.outputs) if x is not y]
    carried = {x: y for x, y in zip(callee.inputs, op.outputs) if x not in moved}
    for x, y in zip(callee.inputs, callee.outputs):
        readers = [reader for reader in callee.operators if x in reader.inputs]
        if x in carried and readers and readers[-1].code == "DYNAMIC_UPDATE_SLICE":
            update = readers[-1]
            if update.outputs == [y] and x not in update.inputs[1:]:
                carried[y] = carried[x]
    return carried
