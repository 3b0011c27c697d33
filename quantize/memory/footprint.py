"""What a file costs in RAM and arithmetic, as the reports give it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from quantize.litert.decoding import DecodedFile
from quantize.litert.operators import FileGraph, Operator
from quantize.memory import work
from quantize.memory.aliasing import Aliasing
from quantize.memory.arena import COVERED, OFFLINE_PLAN, Arena, Place
from quantize.memory.kernel_sets import CONVOLUTIONS, KernelSet
from quantize.memory.vela import VelaEstimate

_NAMED_OPS = 3
_NEAR_PEAK = 0.98


@dataclasses.dataclass(frozen=True)
class Footprint:
    macs: int  # Multiply-accumulates in one run.
    # tflite-micro's arena for each set of kernels. Empty if it cannot run the file as it is.
    arenas: Mapping[str, int] = dataclasses.field(default_factory=dict)
    live_bytes: tuple[int, ...] = ()  # Of tensors and scratch buffers, during each op.
    peak_ops: tuple[str, ...] = ()  # Those at or near the most of that, the highest first.
    stages: tuple[str, ...] = ()  # What `max_arena` tiled, and how.
    extra_work: float = 0.0  # What that cost, as a share of the untiled file's work.
    vela: VelaEstimate | None = None

    @property
    def arena_bytes(self) -> int | None:
        """Enough for the reference kernels, ESP-NN, and CMSIS-NN on any core without Helium."""
        return max(self.arenas[kernels] for kernels in COVERED) if self.arenas else None

    def lines(self) -> list[str]:
        lines = [f"{self.macs:,} multiply-accumulates a run"]
        if self.stages:
            lines[0] += f"; tiling added {self.extra_work:.1%} to the work, copies included"
        if size := self.arena_bytes:
            helium, peak = self.arenas[KernelSet.HELIUM], max(self.live_bytes, default=0)
            named = ", ".join(self.peak_ops[:_NAMED_OPS])
            more = len(self.peak_ops) - _NAMED_OPS
            lines += [
                f"tflite-micro arena: {size:,} bytes"
                + f" ({helium:,} with Helium)" * (helium > size),
                f"peak: {peak:,} bytes of tensors, at {named}" + f" and {more} more" * (more > 0),
            ]
        lines += [f"tiled: {stage}" for stage in self.stages]
        return [*lines, str(self.vela)] if self.vela else lines


def is_hybrid(op: Operator) -> bool:
    """Says whether an op has float activations and narrower weights, which tflite-micro refuses."""
    if op.code == "DEQUANTIZE":
        return op.reads("float16")
    is_weighted = op.code in (*CONVOLUTIONS, "FULLY_CONNECTED")
    return is_weighted and op.outputs[0].dtype == "float32" != op.inputs[1].dtype


def footprint_of(graph: FileGraph, tensors: Sequence[Place] = ()) -> Footprint:
    """Measures a file at its default sizes. `tensors` is as for `Arena`."""
    macs = work.total_macs(graph.operators)
    if any(map(is_hybrid, graph.operators)):
        return Footprint(macs)
    arena = Arena(graph, tensors)
    live = Aliasing(graph, shares=OFFLINE_PLAN in graph.metadata).live_bytes().tolist()
    least = _NEAR_PEAK * max(live, default=0)
    ranked = sorted(zip(live, graph.operators), key=lambda pair: -pair[0])
    return Footprint(
        macs,
        {kernels.value: arena.bytes_for(kernels) for kernels in KernelSet},
        tuple(live),
        tuple(
            f"{op.code} {op.outputs[0].name.partition(';')[0]!r}"
            for size, op in ranked
            if size >= least and op.outputs
        ),
    )


def footprint_of_file(file: DecodedFile) -> Footprint | None:
    """Returns None for a file with several signatures, as tflite-micro runs one."""
    if len(file.signatures) > 1:
        return None
    main = dataclasses.replace(file.graphs[0], metadata=file.metadata)
    graphs = zip([main, *file.graphs[1:]], file.indexed)
    return footprint_of(main, [(graph, x) for graph, tensors in graphs for x in tensors])
