"""Writes the files in this folder. Run it here, with TensorFlow 1.15 on Python 3.7."""

import json
import pathlib

import models
import numpy as np
import tensorflow as tf


def range_tensors(build):
    """Returns the op that each of contrib's activation ranges follows, by the range's name."""
    with tf.Graph().as_default() as graph:
        build(tf.placeholder(tf.float32, (None, *models.SHAPE)), False)
        tf.contrib.quantize.create_eval_graph()
    found = {}
    for op in graph.get_operations():
        if op.type == "FakeQuantWithMinMaxVars" and "weights_quant" not in op.name:
            found[op.inputs[1].op.inputs[0].op.name[: -len("/min")]] = op.inputs[0].op.name
    return found


def write_checkpoint():
    x = np.random.RandomState(0).normal(size=(32, *models.SHAPE)).astype(np.float32)
    with tf.Graph().as_default():
        tf.set_random_seed(0)
        logits = models.mobilenet(tf.constant(x), True)
        loss = tf.losses.sparse_softmax_cross_entropy(np.arange(32) % 4, logits)
        tf.contrib.quantize.create_training_graph()
        with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)):
            step = tf.train.GradientDescentOptimizer(0.1).minimize(loss)
        with tf.Session() as session:
            session.run(tf.global_variables_initializer())
            for _ in range(100):
                session.run(step)
            tf.train.Saver().save(session, "./mobilenet", write_meta_graph=False, write_state=False)
    with tf.Graph().as_default(), tf.Session() as session:
        logits = models.mobilenet(tf.constant(x), False)
        tf.contrib.quantize.create_eval_graph()
        tf.train.Saver().restore(session, "./mobilenet")
        quantized = session.graph.get_tensor_by_name("logits/act_quant/FakeQuantWithMinMaxVars:0")
        np.save("mobilenet_logits.npy", session.run(quantized))
        assert quantized.shape == logits.shape


if __name__ == "__main__":
    names = {name: range_tensors(build) for name, build in models.MODELS.items()}
    pathlib.Path("names.json").write_text(json.dumps(names, indent=1, sort_keys=True) + "\n")
    write_checkpoint()
