"""A small text generator, spelled as keras_hub spells its own."""

import numpy as np
import tensorflow as tf
from keras import ops

from tests.oracles import normal

VOCABULARY, WIDTH, LAYERS, HEADS = 64, 32, 2, 2
SIGNATURES = ["prefill", "decode"]


class Decoder(tf.Module):
    """Positions come from a table, or with `rotary` from angles. The output layer is tied."""

    def __init__(self, length, rotary=False):
        self.length, self.rotary = length, rotary
        self.table = tf.Variable(normal(VOCABULARY, WIDTH))
        self.places = tf.Variable(normal(length, WIDTH, seed=1))
        self.kernels = [
            [tf.Variable(normal(WIDTH, WIDTH, seed=2 + 4 * i + j) / 6) for j in range(4)]
            for i in range(LAYERS)
        ]
        self.cache_shape = (1, LAYERS, 2, length, HEADS, WIDTH // HEADS)
        prompt, token = (tf.TensorSpec((1, size), tf.int32) for size in (length, 1))
        specs = [token, tf.TensorSpec(self.cache_shape), tf.TensorSpec((), tf.int32)]
        self.prefill = tf.function(self._prefill, input_signature=[prompt])
        self.decode = tf.function(self.call_with_cache, input_signature=specs)

    def _prefill(self, ids):
        return {"cache": self.call_with_cache(ids, tf.zeros(self.cache_shape), 0)["cache"]}

    def call_with_cache(self, ids, cache, index):
        caches = []

        def remember(layer, *entries):
            parts = (cache[:, layer, ...][:, i, ...] for i in range(2))
            both = [
                ops.slice_update(old, [0, index, 0, 0], new) for old, new in zip(parts, entries)
            ]
            caches.append(ops.stack(both, axis=1))
            return both

        return {"logits": self.logits(ids, index, remember), "cache": ops.stack(caches, axis=1)}

    def logits(self, ids, index=0, remember=lambda layer, *entries: entries):
        batch, count = ops.shape(ids)
        x = tf.gather(self.table, ids)
        x = x if self.rotary else x + ops.slice(self.places, (index, 0), (count, WIDTH))
        positions = ops.arange(count, dtype="float32") + ops.cast(index, "float32")
        for layer, (*inner, outer) in enumerate(self.kernels):
            q, k, v = (ops.reshape(x @ w, (batch, count, HEADS, WIDTH // HEADS)) for w in inner)
            k, v = remember(layer, self._turned(k, positions), v)
            is_seen = ops.expand_dims(positions, 1) >= ops.arange(ops.shape(k)[1], dtype="float32")
            scores = ops.einsum("bqhd,bkhd->bhqk", self._turned(q, positions), k) / 4
            shares = ops.softmax(ops.where(is_seen, scores, -1e9))
            mixed = ops.einsum("bhqk,bkhd->bqhd", shares, v)
            x = x + ops.reshape(mixed, (batch, count, WIDTH)) @ outer
        return ops.matmul(x, ops.transpose(self.table))

    def _turned(self, x, positions):
        if not self.rotary:
            return x
        angles = ops.einsum("i,j->ij", positions, np.geomspace(1, 0.01, 8, dtype=np.float32))
        angles = ops.concatenate([angles, angles], -1)[:, None]
        first, second = ops.split(x, 2, -1)
        return x * ops.cos(angles) + ops.concatenate([-second, first], -1) * ops.sin(angles)

    def samples(self, count=16, seed=0):
        rng = np.random.default_rng(seed)
        ids = rng.integers(VOCABULARY, size=(count, 1, self.length), dtype=np.int32)
        index = np.linspace(0, self.length - 1, count, dtype=np.int32)
        decode = {
            "ids": ids[np.arange(count), :, index][..., None],
            "cache": np.stack([self.prefill(row)["cache"] for row in ids]),
            "index": index,
        }
        return {"prefill": ids, "decode": decode}
