"""Writes this folder's checkpoint and outputs. Run it with release 0.2's `quantize` on the path."""

import pathlib

import numpy as np
import tensorflow.compat.v1 as tf

from tests.quantize.contrib_fixtures import models
from tests.quantize.session_helpers import IMAGES, evaluated, trained

FOLDER = pathlib.Path(__file__).parent
DELAY, STEPS = 5, 20


def network(x, training):
    """Has every common kind of range: of layers, sums, gates, norms, functions and means."""
    x = models.conv(x, "stem", 4, activation=None, norm=lambda y: models.batch_norm(y, training))
    x = x * tf.nn.relu6(x + 3.0) * (1 / 6)
    with tf.variable_scope("unit"):
        y = tf.nn.relu(models.batch_norm(x, training))
        x = tf.nn.relu(x + models.conv(y, "conv", 4, activation=None))
    with tf.variable_scope("excite"):
        mean = tf.reduce_mean(x, [1, 2], keepdims=True)
        x *= models.conv(mean, "gate", 4, 1, tf.sigmoid)
    y = models.conv(x, "depthwise", None, activation=tf.nn.leaky_relu)
    x = tf.concat([x + models.conv(x, "branch", 4, 1), y], 3)
    x = tf.nn.avg_pool(x, 8, 1, "VALID")
    return models.dense(models.flatten(x), "logits", 4, None)


def main():
    script = trained(network, STEPS, quant_delay=DELAY)
    with script.graph.as_default():
        path = str(FOLDER / "model")
        tf.train.Saver().save(script.session, path, write_meta_graph=False, write_state=False)
    evaluation = evaluated(network, path)
    np.savez(
        FOLDER / "outputs.npz",
        eval_graph=evaluation(),
        exported=evaluation.export()(IMAGES)[0],
        losses=script.train(3),
    )


if __name__ == "__main__":
    main()
