"""Finds a model's Fourier transforms, and the inputs that they show to be sound."""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from quantize.data import Samples
from quantize.ir.graph import LoweredGraph, closure
from quantize.ir.ops import Op, Tensor
from quantize.kernels import KERNELS

FOURIER_WEIGHTS = "fourier_weights"  # The name of each constant that a transform becomes.
_LOUDER = 2
_LOUDEST = 4  # How many samples are repeated.
_SHORTEST = 128  # Fewer values are more likely to be features.


def is_transform(op: Op) -> bool:
    has_weights = KERNELS[op.kernel].weights is not None
    return has_weights and any(FOURIER_WEIGHTS in name for name in op.expressions[0].tensors())


def _is_waveform(graph: LoweredGraph, x: Tensor) -> bool:
    def onward(op: Op) -> list[Op]:
        return [] if op.kernel in ("FULLY_CONNECTED", "CONV_2D") else graph.after(op)

    *others, length = sorted([1, *(size or math.inf for size in x.shape[x.rank > 1 :])])
    is_line = x.is_real and length >= _SHORTEST and math.prod(others) < _SHORTEST // 4
    return is_line and any(map(is_transform, closure(graph.readers.get(x, ()), onward)))


def with_louder_sounds(graph: LoweredGraph, samples: Samples) -> Samples:
    """Adds the loudest sounds again, 6 dB up. A microphone's gain is not bound by the samples."""
    sounds = [
        i for i, x in enumerate(graph.inputs[: len(samples.inputs)]) if _is_waveform(graph, x)
    ]
    if not sounds:
        return samples
    rows = np.abs(samples.inputs[sounds[0]].reshape(len(samples), -1))
    # A clip with the highest peak need not have the strongest tone, nor the reverse.
    loudest = (np.argsort(size)[-_LOUDEST:] for size in (rows.max(1), np.square(rows).sum(1)))
    added = samples.take(np.union1d(*loudest))
    inputs = tuple(x * _LOUDER if i in sounds else x for i, x in enumerate(added.inputs))
    rare = np.zeros(len(samples), bool) if samples.rare is None else samples.rare
    return dataclasses.replace(
        samples.joined(dataclasses.replace(added, inputs=inputs)),
        rare=np.append(rare, np.ones(len(added), bool)),
    )
