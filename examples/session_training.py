"""Quantization-aware training on Fashion-MNIST with `tf.Session`, from scratch to a `.tflite` file.

    python examples/session_training.py --output=fashion.tflite

It is the script that one wrote for `tf.contrib.quantize`, but for the import and the last step.
"""

import argparse
import gzip
import os
import tempfile

import numpy as np
import tensorflow.compat.v1 as tf

BATCH = 64


def read_split(folder, prefix):
    def read(name, header_bytes):
        with gzip.open(os.path.join(folder, f"{prefix}-{name}-ubyte.gz")) as file:
            return np.frombuffer(file.read(), np.uint8, offset=header_bytes)

    images = read("images-idx3", 16).reshape(-1, 28, 28, 1)
    return images.astype(np.float32) / 255, read("labels-idx1", 8).astype(np.int32)


def batch_norm(x, training):
    def vector(name, value, trainable):
        initializer = tf.constant_initializer(value)
        return tf.get_variable(name, [x.shape[-1]], initializer=initializer, trainable=trainable)

    gamma, beta = vector("gamma", 1, True), vector("beta", 0, True)
    moving = vector("moving_mean", 0, False), vector("moving_variance", 1, False)
    if not training:
        return tf.nn.fused_batch_norm(x, gamma, beta, *moving, is_training=False)[0]
    y, *batch = tf.nn.fused_batch_norm(x, gamma, beta)
    for variable, value in zip(moving, batch):
        update = tf.assign_sub(variable, (variable - value) * 0.02)
        tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, update)
    return y


def network(x, training):
    for i, (channels, stride) in enumerate([(16, 2), (32, 2), (32, 1)]):
        with tf.variable_scope(f"conv{i}"):
            weights = tf.get_variable("weights", [3, 3, x.shape[-1], channels])
            x = tf.nn.conv2d(x, weights, [1, stride, stride, 1], "SAME")
            x = tf.nn.relu(batch_norm(x, training))
    x = tf.reshape(x, [-1, 7 * 7 * 32])
    if training:
        x = tf.nn.dropout(x, rate=0.2)
    with tf.variable_scope("logits"):
        x = tf.matmul(x, tf.get_variable("weights", [7 * 7 * 32, 10]))
        return tf.nn.bias_add(x, tf.get_variable("biases", [10]))


def train(quantize, images, labels, steps, checkpoint, seed=0):
    with tf.Graph().as_default(), tf.Session() as session:
        tf.set_random_seed(seed)
        x = tf.placeholder(tf.float32, [BATCH, 28, 28, 1])
        y = tf.placeholder(tf.int32, [BATCH])
        loss = tf.losses.sparse_softmax_cross_entropy(y, network(x, training=True))

        quantize.create_training_graph(quant_delay=steps // 2)

        step = tf.train.get_or_create_global_step()
        optimizer = tf.train.AdamOptimizer(tf.train.cosine_decay(3e-3, step, steps))
        with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)):
            train_op = optimizer.minimize(loss, step)
        session.run(tf.global_variables_initializer())
        for rows in np.random.RandomState(seed).randint(len(images), size=(steps, BATCH)):
            session.run(train_op, {x: images[rows], y: labels[rows]})
        tf.train.Saver().save(session, checkpoint)


def evaluate(quantize, images, labels, checkpoint, export):
    """Returns the eval graph's accuracy, and calls `export(session, inputs, outputs)`."""
    with tf.Graph().as_default(), tf.Session() as session:
        x = tf.placeholder(tf.float32, [None, 28, 28, 1], name="image")
        scores = tf.nn.softmax(network(x, training=False), name="scores")

        quantize.create_eval_graph()

        tf.train.Saver().restore(session, checkpoint)
        parts = [session.run(scores, {x: part}) for part in np.array_split(images, 20)]
        export(session, [x], [scores])
        return np.mean(np.concatenate(parts).argmax(1) == labels)


def file_accuracy(interpreter, images, labels):
    interpreter.allocate_tensors()
    (source,), (result,) = interpreter.get_input_details(), interpreter.get_output_details()
    (scale, zero_point), limits = source["quantization"], np.iinfo(source["dtype"])
    codes = np.clip(np.round(images / scale) + zero_point, limits.min, limits.max)
    correct = 0
    for image, label in zip(codes.astype(source["dtype"]), labels):
        interpreter.set_tensor(source["index"], image[None])
        interpreter.invoke()
        correct += interpreter.get_tensor(result["index"]).argmax() == label
    return correct / len(labels)


def main():
    from ai_edge_litert.interpreter import Interpreter

    import quantize  # Was: from tensorflow.contrib import quantize

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--output", default="fashion.tflite")
    parser.add_argument("--steps", type=int, default=2000)
    args = parser.parse_args()
    test = read_split(args.data, "t10k")

    def export(session, inputs, outputs):
        print(quantize.export_session(session, inputs, outputs, args.output))

    with tempfile.TemporaryDirectory() as folder:
        checkpoint = os.path.join(folder, "model")
        train(quantize, *read_split(args.data, "train"), args.steps, checkpoint)
        print(f"eval graph: {evaluate(quantize, *test, checkpoint, export):.2%}")
    print(f"file:       {file_accuracy(Interpreter(args.output), *test):.2%}")


if __name__ == "__main__":
    main()
