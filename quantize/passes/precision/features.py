"""Finds the inputs whose features differ so much in size that one 8-bit scale would lose some."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from quantize.data import Samples
from quantize.errors import UnsupportedError
from quantize.ir.ops import Tensor
from quantize.passes.precision.priors import LOPSIDED
from quantize.settings import Settings
from quantize.simulation.executor import Executor, batches

MAX_SAMPLES = 64
# Shares of the outputs' variance that rounding an input may add: 13 dB, and 10 dB.
HARMFUL, RUINOUS = 0.05, 0.1
SHARES = (1, 1 / 4, 1 / 16)  # Of its range that an input may be clipped to, if that mends it.


def wide_inputs(
    executor: Executor,
    samples: Samples,
    extremes: Mapping[str, tuple[float, float]],
    settings: Settings,
) -> list[Tensor]:
    """Returns the inputs that need 16 bits, and refuses one for which those are too few."""
    if executor.program.states:
        return []
    few = Samples(tuple(x[:MAX_SAMPLES] for x in samples.inputs), None)
    readers = executor.lowered.readers
    wide = []
    for slot, (tensor, x) in enumerate(zip(executor.lowered.inputs, few.inputs)):
        rules = (settings.rule_for(*op.nodes) for op in readers.get(tensor, ()))
        if tensor.name not in extremes or any(rule.activation_bits for rule in rules):
            continue
        low, high = extremes[tensor.name]
        is_mask = x.min() < low or x.max() > high
        if is_mask or not _is_lopsided(x, high - low):
            continue
        exact = _outputs(executor, few)
        narrow = (_rounded(x, low * share, high * share, 8) for share in SHARES)
        if any(_harm(executor, few, slot, rounded, exact) <= HARMFUL for rounded in narrow):
            continue
        peak = max(high, -low)
        if _harm(executor, few, slot, _rounded(x, -peak, peak, 16), exact) > RUINOUS:
            raise UnsupportedError(
                f"The features of {executor.program.inputs[slot].name!r} differ so much in "
                "size that one scale loses the small ones, even at 16 bits. Standardize them "
                "outside the model and cut it there with `inputs`, or keep the layer that scales "
                "them float with a rule."
            )
        wide.append(tensor)
    return wide


def _is_lopsided(x: np.ndarray, span: float) -> bool:
    spreads = np.ptp(x.reshape(-1, x.shape[-1] if x.ndim > 1 else 1), axis=0)
    return bool(((spreads > 0) & (spreads * LOPSIDED < span)).any())


def _rounded(x: np.ndarray, low: float, high: float, bits: int) -> np.ndarray:
    step = (high - low) / (2**bits - 1)
    return (np.round(np.clip(x, low, high) / step) * step).astype(np.float32)


def _outputs(executor: Executor, samples: Samples) -> list[np.ndarray]:
    runs = [executor.run(batch) for batch in batches(executor.program, samples)]
    join = np.stack if executor.program.batch_size == 0 else np.concatenate
    return [join([np.atleast_1d(y) for y in parts]).astype(np.float64) for parts in zip(*runs)]


def _harm(
    executor: Executor, samples: Samples, slot: int, x: np.ndarray, exact: list[np.ndarray]
) -> float:
    """Returns the largest share of an output's variance that is error with `x` as one input."""
    inputs = list(samples.inputs)
    inputs[slot] = x
    rounded = _outputs(executor, Samples(tuple(inputs), None))
    shares = [
        np.mean((y - wanted) ** 2) / variance
        for y, wanted, tensor in zip(rounded, exact, executor.lowered.outputs)
        if tensor.is_real and y.shape == wanted.shape and (variance := wanted.var(0).mean()) > 0
    ]
    return float(np.nan_to_num(max(shares, default=0.0), nan=np.inf))
