"""The variables that hold activation ranges, and their updates in a training graph."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from quantize.session.records import UNSEEN, Site, by_name, variables_of
from quantize.simulation import observing

STEP = "fake_quantization_step"
COUNTS = "fake_quantization_counts"
COLLECTION = "quant_vars"  # Scripts that were written for contrib summarize it.
FLAG = "is_trained"  # The op beside the variables of a range that a checkpoint may lack.


class Ranges:
    """In training, any run that needs a site's range also moves it."""

    def __init__(self, graph: tf.Graph, sites: Sequence[Site], is_training: bool) -> None:
        self._is_training = is_training
        self._variables = variables_of(graph)
        self._constant = functools.cache(self._new_constant)
        self._rates: dict[str, tf.Tensor] = {}
        self._is_trained: dict[str, tf.Tensor] = {}
        self.counts: str | None = None
        named = by_name(sites)
        for site in named.values():
            low = 0.0 if site.is_from_zero else -UNSEEN
            for name, value in zip(site.variables, (low, UNSEEN)):
                if name not in self._variables:
                    graph.add_to_collection(COLLECTION, self._variable(name, self._constant(value)))
            if site.is_optional and not is_training:
                self._is_trained[site.name] = self._has_moved(site)
        if is_training and named:
            # A site that warm-starts from a checkpoint has a past, while a new one has none.
            earlier = sum(name.startswith(COUNTS) for name in self._variables)
            self.counts = f"{COUNTS}_{earlier}" if earlier else COUNTS
            counts = self._variable(self.counts, tf.zeros([len(named)], tf.int64))
            counts = tf.compat.v1.assign_add(counts, np.ones(len(named), np.int64))
            self._rates = dict(zip(named, tf.unstack(observing.debiased_rate(counts))))

    def _new_constant(self, value: Any) -> tf.Tensor:
        return tf.constant(value, tf.int32 if isinstance(value, tuple) else tf.float32)

    def _variable(self, name: str, initial: tf.Tensor) -> Any:
        if name not in self._variables:
            # A name that ends in a slash is taken as it is, whatever scope is open.
            # A reference variable takes half the ops of a resource, and its update is a value.
            self._variables[name] = tf.compat.v1.Variable(
                initial, trainable=False, name=f"{name}/", use_resource=False
            )
        return self._variables[name]

    @functools.cached_property
    def step(self) -> tf.Tensor:
        """The number of runs so far, this one included."""
        return tf.compat.v1.assign_add(self._variable(STEP, tf.zeros([], tf.int64)), 1)

    def read(self, site: Site) -> tuple[tf.Tensor, tf.Tensor]:
        low, high = (self._variables[name].value() for name in site.variables)
        return low, high

    def _has_moved(self, site: Site) -> tf.Tensor:
        """Is `Site.is_trained` in the graph."""
        low, high = self.read(site)
        is_initial = tf.equal(high, UNSEEN) & (tf.equal(low, 0.0) | tf.equal(low, -UNSEEN))
        return tf.raw_ops.LogicalOr(x=~is_initial, y=site.is_saturated, name=f"{site.name}/{FLAG}/")

    def is_trained(self, site: Site) -> tf.Tensor | None:
        """Returns whether a site's range has seen data. None means that it must have."""
        return self._is_trained.get(site.name)

    def read_if_trained(self, site: Site) -> tuple[tf.Tensor, ...]:
        """Is `read`, but a range that has seen no data is empty, and so widens no other."""
        flag = self.is_trained(site)
        return tuple(observing.switched(flag, end, self._constant(0.0)) for end in self.read(site))

    def observe(self, site: Site, x: tf.Tensor, rank: int) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns a site's range, which in training first takes in `x`."""
        if not self._is_training:
            return self.read(site)
        axes, zero = self._constant(tuple(range(rank))), self._constant(0.0)
        high = observing.highest(x, axes)
        if site.is_from_zero:
            return zero, self._update(site, 1, high)
        low = tf.raw_ops.Minimum(x=observing.lowest(x, axes), y=zero)
        high = tf.raw_ops.Maximum(x=high, y=zero)
        if site.is_symmetric:
            low, high = observing.symmetric(low, high, site.bits)
        return self._update(site, 0, low), self._update(site, 1, high)

    def _update(self, site: Site, end: int, batch: tf.Tensor) -> tf.Tensor:
        variable = self._variables[site.variables[end]]
        change = observing.excess(variable.value(), batch, self._rates[site.name])
        # Towers update one variable at once.
        return tf.raw_ops.AssignSub(ref=variable.op.outputs[0], value=change, use_locking=True)
