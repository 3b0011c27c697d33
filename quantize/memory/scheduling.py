"""The last step of building a file: fits it to its target's RAM, and says what it costs there."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from quantize.errors import ExportError
from quantize.litert import checking, flatbuffer
from quantize.litert.operators import FileGraph
from quantize.memory import fitting, vela, work
from quantize.memory.footprint import Footprint, footprint_of, is_hybrid
from quantize.targets.target import Target


def schedule(
    graph: FileGraph,
    target: Target,
    max_arena: int | str | None,
    sample: Sequence[np.ndarray],
) -> tuple[FileGraph, Footprint]:
    """Returns a graph with the same outputs, or the graph itself if nothing need change.

    A tiled graph is checked on the sample, which has the codes of each input.
    """
    if target.vela:
        if max_arena is not None:
            raise ExportError(
                f"max_arena does not apply to the target {target.name!r}, since Vela tiles the "
                "file and plans its memory. Give Vela --optimise=Size or --arena-cache-size."
            )
        estimate = vela.estimate(flatbuffer.encode(graph), *target.vela)
        return graph, Footprint(work.total_macs(graph.operators), vela=estimate)
    if any(x.open_axes for x in graph.tensors):
        if max_arena is not None:
            raise ExportError(
                "max_arena needs fixed sizes, and some of this file's are open. Give numbers in "
                "`batch_size` and `input_shapes`, and cut off any ops whose sizes depend on data."
            )
        return graph, Footprint(work.total_macs(graph.operators))
    if max_arena is not None and any(map(is_hybrid, graph.operators)):
        raise ExportError(
            "max_arena is for tflite-micro, which cannot run float activations with narrower "
            "weights. Prepare the model with activation_bits=8."
        )
    if max_arena is None and not target.has_arena:
        return graph, footprint_of(graph)
    fitted = fitting.fit(graph, max_arena)
    if fitted.stages:
        _check_unchanged(graph, fitted.graph, sample)
    return fitted.graph, dataclasses.replace(
        footprint_of(fitted.graph), stages=fitted.stages, extra_work=fitted.extra_work
    )


def _check_unchanged(before: FileGraph, after: FileGraph, sample: Sequence[np.ndarray]) -> None:
    """Runs both files on the reference kernels, as others round differently for some shapes."""
    runs = (checking.outputs_of(graph, sample, "reference") for graph in (before, after))
    if any(ours.tobytes() != theirs.tobytes() for ours, theirs in zip(*runs)):
        raise ExportError(
            "Tiling changed the file's outputs, so it was not written. That is a fault in "
            "tf-graph-quantize; leave out max_arena to get the untiled file."
        )
