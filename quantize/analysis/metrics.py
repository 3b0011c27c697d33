"""Measures how far a model's results are from the float model's."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from quantize.ir.graph import LoweredGraph
from quantize.ir.ops import Op, Tensor
from quantize.kernels import KERNELS
from quantize.simulation.lockstep import Lockstep

Results = Sequence[Sequence[np.ndarray]]  # For each judged tensor, its batches.


def is_softmax(op: Op | None) -> bool:
    return op is not None and op.kernel == "SOFTMAX"


class Judge:
    """Looks at the outputs, or where they are indices or masks, at the values that decide them."""

    def __init__(self, plan: LoweredGraph) -> None:
        self._producers = plan.producers
        pending = list(plan.outputs)
        seen = set(pending)
        for tensor in pending:
            if not tensor.is_real and tensor in self._producers:
                new = [x for x in self._producers[tensor].tensors if x not in seen]
                seen.update(new)
                pending += new
        self.tensors = [tensor for tensor in pending if tensor.is_real]
        self._is_softmax = [is_softmax(self.origin(tensor)) for tensor in self.tensors]

    def origin(self, tensor: Tensor) -> Op | None:
        """Returns the op that computes the values which a tensor passes on."""
        while op := self._producers.get(tensor):
            reals = [x for x in op.tensors if x.is_real]
            if not reals or not (KERNELS[op.kernel].keeps_range or op.kernel == "QUANTIZE"):
                return op
            tensor = reals[0]
        return None

    def results(self, lockstep: Lockstep) -> Results:
        return [lockstep[tensor] for tensor in self.tensors]

    def losses(self, exact: Results, actual: Results) -> np.ndarray:
        """Returns a loss for each sample, or for each batch where the samples cannot be told apart.

        Probabilities count by distance, as changed predictions do, and the rest by its square.
        """
        found = []
        for is_share, wanted, given in zip(self._is_softmax, exact, actual):
            spread = (
                np.mean([float(np.var(x, dtype=np.float64)) for x in wanted if x.size] or [0])
                + 1e-30
            )
            found.append([_losses(x, y, is_share, spread) for x, y in zip(wanted, given)])
        if len({tuple(map(len, batches)) for batches in found}) > 1:
            found = [[x.mean(keepdims=True) for x in batches] for batches in found]
        return np.nan_to_num(np.sum([np.concatenate(batches) for batches in found], 0), nan=1e30)


def _losses(exact: np.ndarray, actual: np.ndarray, is_share: bool, spread: float) -> np.ndarray:
    if exact.shape != actual.shape or not exact.size:
        return np.array([float(exact.shape != actual.shape)])
    errors = np.atleast_1d(np.subtract(exact, actual, dtype=np.float64))
    errors = np.abs(errors).sum(-1, keepdims=True) if is_share else errors**2 / spread
    return errors.reshape(len(errors), -1).mean(1)
