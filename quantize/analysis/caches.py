"""Finds the caches that a caller feeds from one call's outputs to the next one's inputs."""

from __future__ import annotations

from collections.abc import Callable, Hashable

from graph_transforms.graph import reachable
from quantize.ir.graph import LoweredGraph
from quantize.ir.ops import Op, Tensor
from quantize.kernels import KERNELS

_WRITES = ("DYNAMIC_UPDATE_SLICE", "CONCATENATION")


def find_caches(graph: LoweredGraph) -> dict[Tensor, list[Tensor]]:
    """Returns each input that is a cache, with the outputs that may be fed to it.

    One of those is the input itself, with new entries written into it. The others hold what the
    same layers give, in the same shape: a cache that another signature starts.
    """
    count = len(graph.outputs) - graph.states
    outputs = [y for y in graph.outputs[:count] if y.is_real and y.rank > 1]
    caches = {}
    for y in outputs:
        held = _sources(
            graph, y, lambda op: KERNELS[op.kernel].keeps_range or op.kernel == "QUANTIZE"
        )
        kernels = {graph.producers[x].kernel for x in held if x in graph.producers}
        inputs = [x for x in graph.inputs if x in held and x.is_real and _fits(y, x)]
        if inputs and not kernels.isdisjoint(_WRITES):
            layers = _layers(graph, y)
            others = [z for z in outputs if z != y and _fits(z, inputs[0]) and layers]
            caches[inputs[0]] = [y, *(z for z in others if _layers(graph, z) == layers)]
    return caches


def _fits(output: Tensor, cache: Tensor) -> bool:
    sizes = zip(output.shape, cache.shape)
    return output.rank == cache.rank and all(a == b or None in (a, b) for a, b in sizes)


def _sources(graph: LoweredGraph, y: Tensor, passes: Callable[[Op], bool]) -> dict[Tensor, None]:
    def before(tensor: Tensor) -> list[Tensor]:
        op = graph.producers.get(tensor)
        return [x for x in op.tensors if x.is_real] if op and passes(op) else []

    return reachable([y], before)


def _layers(graph: LoweredGraph, y: Tensor) -> set[Hashable]:
    """Returns the weights of the last layers before a tensor."""
    sources = _sources(graph, y, lambda op: not KERNELS[op.kernel].weights)
    ops = (graph.producers[x] for x in sources if x in graph.producers)
    return {op.inputs[1] for op in ops if KERNELS[op.kernel].weights}
