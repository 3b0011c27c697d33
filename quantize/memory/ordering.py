"""Orders a graph's ops so that the fewest bytes of tensors are in use at once."""

from __future__ import annotations

import collections
import dataclasses
import heapq
from typing import NamedTuple

from quantize.litert.operators import FileGraph, FileTensor
from quantize.memory.aliasing import ELEMENTWISE, RESHAPES
from quantize.memory.kernel_sets import byte_size

_MAX_EXTENSIONS = 200_000  # Of a partial order by one op, over the whole search.
_MAX_CHOICES = 16  # Of the next op, among those that became ready last.


class _Partial(NamedTuple):
    peak: int
    live: int
    ready: tuple[int, ...]  # The ops that may come next.
    order: tuple  # The last op, and the order before it.


def reordered(graph: FileGraph) -> FileGraph:
    """Searches over the sets of ops that have run, which is exact until those are too many.

    From then on it keeps the sets with the lowest peaks.
    """
    ops = graph.operators
    if any(op.code == "CALL_ONCE" or "VARIABLE" in op.code for op in ops):
        return graph  # Their order is not told by their tensors.
    makers = {y: i for i, op in enumerate(ops) for y in op.outputs}
    sizes = {x: byte_size(x) for x in (*graph.inputs, *makers)}
    operands = [[x for x in dict.fromkeys(op.inputs) if x in sizes] for op in ops]
    made = [sum(sizes[y] for y in op.outputs) for op in ops]
    # Sets of ops are the bits of an integer. One more op stands for the reader of the outputs.
    readers = collections.defaultdict[FileTensor, int](int)
    readers |= dict.fromkeys(graph.outputs, 1 << len(ops))
    needs, followers = [0] * len(ops), [set[int]() for _ in ops]
    for i, tensors in enumerate(operands):
        for x in tensors:
            readers[x] |= 1 << i
            if x in makers:
                needs[i] |= 1 << makers[x]
                followers[makers[x]].add(i)
    is_in_place = [op.code in ELEMENTWISE | RESHAPES for op in ops]
    # No order does better than the largest op, so peaks below that are all as good.
    least = max(
        (sum(map(sizes.__getitem__, xs)) + size * (not shares))
        for xs, size, shares in zip([[], *operands], [0, *made], [False, *is_in_place])
    )
    first = tuple(i for i, needed in enumerate(needs) if not needed)
    partials = {0: _Partial(least, sum(sizes[x] for x in graph.inputs), first, ())}
    for _ in ops:
        longer: dict[int, _Partial] = {}
        for before, (peak, live, ready, order) in partials.items():
            for i in ready[:_MAX_CHOICES]:
                done = before | 1 << i
                freed = [sizes[x] for x in operands[i] if not readers[x] & ~done]
                highest = max(peak, live + made[i] * (not (is_in_place[i] and made[i] in freed)))
                if done not in longer or highest < longer[done].peak:
                    freshly = (j for j in sorted(followers[i]) if not needs[j] & ~done)
                    after = (*freshly, *(j for j in ready if j != i))
                    longer[done] = _Partial(highest, live + made[i] - sum(freed), after, (i, order))
        choices = min(max(len(partial.ready) for partial in longer.values()), _MAX_CHOICES)
        width = _MAX_EXTENSIONS // (len(ops) * choices + 1)
        partials = dict(heapq.nsmallest(width + 1, longer.items(), key=lambda item: item[1][:2]))
    (best,) = partials.values()
    backwards, order = [], best.order
    while order:
        backwards.append(ops[order[0]])
        order = order[1]
    return dataclasses.replace(graph, operators=backwards[::-1])
