"""Measures the `tf.Session` functions, or contrib's when TensorFlow 1.15 runs this file.

    python benchmarks/contrib.py rewrite     # CPU time and added ops, on ResNet-50 and ResNet-152
    python benchmarks/contrib.py accuracy    # examples/session_training.py, from start to file

For contrib, use Python 3.7 with `tensorflow==1.15.5 "protobuf<3.21" "numpy<1.19"`.
"""

import argparse
import pathlib
import runpy
import tempfile
import time

import tensorflow
import tensorflow.compat.v1 as tf

IS_CONTRIB = tensorflow.__version__.startswith("1.")
if IS_CONTRIB:
    from tensorflow.contrib import quantize
else:
    from ai_edge_litert.interpreter import Interpreter

    import quantize

EXAMPLE = runpy.run_path(str(pathlib.Path(__file__).parents[1] / "examples/session_training.py"))
UNITS = {"ResNet-50": (3, 4, 6, 3), "ResNet-152": (3, 8, 36, 3)}


def conv(x, name, channels, size, stride=1):
    with tf.variable_scope(name):
        weights = tf.get_variable("weights", [size, size, x.shape[-1], channels])
        x = tf.nn.conv2d(x, weights, [1, stride, stride, 1], "SAME")
        with tf.variable_scope("BatchNorm"):
            return EXAMPLE["batch_norm"](x, True)


def resnet(x, units):
    x = tf.nn.max_pool(tf.nn.relu(conv(x, "stem", 64, 7, 2)), 3, 2, "SAME")
    for block, count in enumerate(units):
        width = 64 << block
        for unit in range(count):
            with tf.variable_scope(f"block{block}/unit{unit}"):
                stride = 2 if block and not unit else 1
                y = tf.nn.relu(conv(x, "conv1", width, 1))
                y = tf.nn.relu(conv(y, "conv2", width, 3, stride))
                y = conv(y, "conv3", 4 * width, 1)
                x = tf.nn.relu(y + (x if unit else conv(x, "shortcut", 4 * width, 1, stride)))
    x = tf.matmul(tf.reduce_mean(x, [1, 2]), tf.get_variable("weights", [2048, 1000]))
    return tf.nn.bias_add(x, tf.get_variable("biases", [1000]))


def rewrite(repeats):
    create = quantize.create_training_graph  # Keeps the import out of the timing.
    for name, units in UNITS.items():
        seconds = []
        for _ in range(repeats):
            with tf.Graph().as_default() as graph:
                logits = resnet(tf.placeholder(tf.float32, [32, 224, 224, 3]), units)
                tf.losses.sparse_softmax_cross_entropy(tf.placeholder(tf.int32, [32]), logits)
                before, start = len(graph.get_operations()), time.process_time()
                create()
                seconds.append(time.process_time() - start)
        added = len(graph.get_operations()) - before
        print(f"{name}: {min(seconds):.2f} s of CPU, {added:,} ops added to {before:,}")


def export_with_toco(session, inputs, outputs, path):
    converter = tf.lite.TFLiteConverter.from_session(session, inputs, outputs)
    converter.inference_type = tf.uint8
    converter.quantized_input_stats = {inputs[0].op.name: (0.0, 255.0)}
    path.write_bytes(converter.convert())


def accuracy(data, steps, seed):
    export = export_with_toco if IS_CONTRIB else quantize.export_session
    training, test = (EXAMPLE["read_split"](data, prefix) for prefix in ("train", "t10k"))
    with tempfile.TemporaryDirectory() as folder:
        checkpoint, path = f"{folder}/model", pathlib.Path(folder, "model.tflite")
        start = time.process_time()
        EXAMPLE["train"](quantize, *training, steps, checkpoint, seed)
        seconds = time.process_time() - start
        graph = EXAMPLE["evaluate"](quantize, *test, checkpoint, lambda *ends: export(*ends, path))
        interpreter = (tf.lite.Interpreter if IS_CONTRIB else Interpreter)(str(path))
        file = EXAMPLE["file_accuracy"](interpreter, *test)
    print(f"seed {seed}: eval graph {graph:.2%}, file {file:.2%}, training {seconds:.0f} s of CPU")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["rewrite", "accuracy"])
    parser.add_argument("--repeats", type=int, default=3, help="timings, or seeds")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--data", default="/usr/share/datasets/fashion-mnist")
    args = parser.parse_args()
    if args.what == "rewrite":
        rewrite(args.repeats)
    for seed in range(args.repeats if args.what == "accuracy" else 0):
        accuracy(args.data, args.steps, seed)


if __name__ == "__main__":
    main()
