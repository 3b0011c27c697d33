"""Runs the pipeline for `prepare`."""

from __future__ import annotations

from quantize import pipeline
from quantize.data import Samples
from quantize.ir.graph import LoweredGraph
from quantize.ir.program import Program
from quantize.passes.compilation import Compilation
from quantize.settings import Settings


def calibration_of(
    program: Program,
    lowered: LoweredGraph,
    settings: Settings,
    samples: Samples,
    effort: str,
    from_scratch: bool,
) -> Compilation:
    passes = pipeline.passes_for(lowered, effort, from_scratch)
    return Compilation(lowered, settings, program, samples).run(passes)
