"""Makes Keras's `fit` and `evaluate` work under every synchronous distribution strategy."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from quantize import tf_internals


def mean_of_replicas(values: list[tf.Tensor]) -> list[tf.Tensor]:
    context = tf.distribute.get_replica_context()
    if not values or context is None or context.num_replicas_in_sync == 1:
        return values
    return context.all_reduce(tf.distribute.ReduceOp.MEAN, values)


class DistributableModel(keras.Model):
    """Mends two reductions at which Keras fails with several workers, even for a float model."""

    def _maybe_symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
        # Keras averages the replicas' batches to learn their shapes. One replica's shows them too.
        if iterator is not None and self._distribute_strategy is not None:
            for *_, batches in iterator:
                data_batch = self.distribute_strategy.experimental_local_results(next(batches))[0]
                break
        super()._maybe_symbolic_build(data_batch=data_batch)

    def _make_function(self, step_function: Callable[[Any], Any]) -> Any:
        if not tf_internals.is_multi_worker(self.distribute_strategy):
            return super()._make_function(step_function)

        # Keras averages the workers' logs along a first axis, which scalars lack.
        def step(data: Any) -> Any:
            logs = step_function(data)
            return tf.nest.map_structure(lambda x: tf.cast(x, tf.float32)[tf.newaxis], logs)

        return super()._make_function(step)
