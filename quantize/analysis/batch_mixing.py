"""Finds models whose result for one sample depends on the others in its batch."""

from __future__ import annotations

import dataclasses

from quantize.ir.graph import LoweredGraph
from quantize.ir.program import Program


def mixes_samples(lowered: LoweredGraph) -> bool:
    """Says whether an op reduces the batch axis away, as in `x / tf.reduce_max(x)`."""
    return any(
        any(x.shape[:1] == (None,) for x in op.tensors) and None not in y.shape
        for op in lowered.ops
        for y in op.outputs
    )


def as_deployed(program: Program, lowered: LoweredGraph) -> Program:
    """Returns the program to calibrate. If it mixes samples, it gets one a run, as a file does."""
    is_mixing = program.batch_size is None and mixes_samples(lowered)
    return dataclasses.replace(program, batch_size=1) if is_mixing else program
