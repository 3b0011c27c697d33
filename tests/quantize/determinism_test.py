"""The same inputs give the same bytes: in any process, and whatever ran before."""

import hashlib
import os
import pathlib
import random
import subprocess
import sys

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import quantize
from tests import oracles

ROOT = pathlib.Path(__file__).resolve().parents[2]


def source():
    """Returns a model with named ends, branches, norms, attention and a recurrent cell."""
    image, words = keras.Input((4, 4, 2), name="image"), keras.Input((2, 4), name="words")
    x = layers.BatchNormalization(name="norm")(layers.Conv2D(4, 1, name="conv")(image))
    x = layers.ReLU(name="relu")(x)
    x = layers.Add(name="sum")([x, layers.DepthwiseConv2D(3, padding="same", name="depth")(x)])
    x = layers.Dropout(0.1, seed=1, name="drop")(layers.GlobalAveragePooling2D(name="pool")(x))
    y = layers.MultiHeadAttention(1, 4, name="attention")(words, words)
    y = layers.GRU(3, name="gru")(layers.LayerNormalization(name="layer_norm")(y))
    both = layers.Concatenate(name="both")([x, y])
    outputs = {"kind": layers.Dense(3, "softmax", name="kind")(both), "code": both}
    model = keras.Model({"image": image, "words": words}, outputs, name="model")
    model.set_weights(
        [np.abs(oracles.normal(*w.shape)) - 0.3 * (w.ndim > 1) for w in model.weights]
    )
    return model, {"image": oracles.normal(32, 4, 4, 2), "words": oracles.normal(32, 2, 4)}


def digest(model, data):
    qmodel = quantize.prepare(model, data, rules={"kind": {"weight_bits": 4}})
    return hashlib.sha256(oracles.File.export(qmodel).content).hexdigest()


def global_state():
    return (
        random.getstate(),
        repr(np.random.get_state()),
        np.geterr(),
        dict(os.environ),
        tf.executing_eagerly(),
        tf.config.functions_run_eagerly(),
        tf.config.optimizer.get_experimental_options(),
        len(tf.compat.v1.get_default_graph().get_operations()),
        keras.config.dtype_policy().name,
    )


class DeterminismTest(tf.test.TestCase):
    def test_any_process_and_any_history(self):
        script = "from tests.quantize.determinism_test import *; print(digest(*source()))"
        seed = "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"
        environment = {**os.environ, "PYTHONHASHSEED": seed}
        command = [sys.executable, "-c", script]
        fresh = subprocess.check_output(command, cwd=ROOT, env=environment, text=True).strip()

        model, data = source()
        weights = model.get_weights()
        other = {name: 9 * x for name, x in data.items()}
        oracles.File.export(quantize.prepare(model, other, weight_bits=3, effort="fast"))
        before = global_state()
        self.assertEqual(digest(model, data), fresh)
        self.assertEqual(global_state(), before)
        self.assertAllClose(model.get_weights(), weights, rtol=0, atol=0)
