"""TF1 files that other people trained, and graphs with FakeQuant nodes, against TensorFlow."""

import unittest

import numpy as np
import tensorflow.compat.v1 as tf

import quantize
from tests.oracles import MODELS, File, normal, sqnr


def run_graph(graph_def, output, feeds):
    with tf.Graph().as_default(), tf.Session() as session:
        tf.import_graph_def(graph_def, name="")
        return session.run(output, feeds)


def run_checkpoint(prefix, output, feeds):
    meta = tf.MetaGraphDef.FromString(prefix.with_name(f"{prefix.name}.meta").read_bytes())
    for node in meta.graph_def.node:
        node.attr.pop("_output_shapes", None)
    with tf.Graph().as_default(), tf.Session() as session:
        tf.train.import_meta_graph(meta, clear_devices=True).restore(session, str(prefix))
        return session.run(output, feeds)


def prefix_in(folder):
    (index,) = folder.glob("*.index")
    return index.with_suffix("")


def smooth_images(count, size, channels):
    coarse = np.random.default_rng(0).random((count, 6, 6, channels), np.float32)
    return np.clip(tf.image.resize(coarse, (size, size), "bicubic").numpy(), 0, 1)


def contrib_style(first=lambda x: x, last=tf.identity, dtype=tf.float32):
    """Returns a frozen dense layer with FakeQuant nodes on its weights and its result."""
    weights = normal(16, 8) * np.geomspace(1, 0.05, 8, dtype=np.float32)
    with tf.Graph().as_default() as graph:
        x = first(tf.placeholder(dtype, [None, 16], name="x"))
        rounded = tf.fake_quant_with_min_max_vars(weights, -3.0, 3.5, narrow_range=True)
        y = tf.fake_quant_with_min_max_vars(tf.matmul(x, rounded), -4.0, 5.0)
        tf.identity(last(y), name="y")
    return graph.as_graph_def()


class FakeQuantTest(tf.test.TestCase):
    def assert_exact(self, graph_def, x, data=None, steps=0.05):
        file = File.export(quantize.prepare(graph_def, data))
        gaps = np.abs(file(x)[0] - run_graph(graph_def, "y:0", {"x:0": x})) / file.output_steps[0]
        self.assertLess(gaps.mean(), steps)
        return file

    def test_ranges_and_weights_keep_their_grids(self):
        graph_def = contrib_style(lambda x: tf.fake_quant_with_min_max_args(x, -2.0, 2.0))
        for data in (None, normal(64, 16) * 0.1):
            file = self.assert_exact(graph_def, normal(64, 16), data, steps=0.002)
            self.assertAllClose(file.output_steps, [9 / 255])

    def test_pixels_give_the_input_range(self):
        graph_def = contrib_style(lambda x: tf.cast(x, tf.float32) / 255, dtype=tf.uint8)
        self.assert_exact(graph_def, np.random.default_rng(0).integers(0, 256, (64, 16), np.uint8))

    def test_ranges_follow_through_a_scale_and_shift(self):
        def first(x):
            return tf.fake_quant_with_min_max_args((x - 100.0) / 50.0, -2.0, 2.0)

        graph_def = contrib_style(first, lambda y: tf.reduce_mean(y * -3.0, 1))
        self.assert_exact(graph_def, normal(64, 16) * 40 + 100, steps=0.6)

    def test_names_the_tensors_that_need_data(self):
        with self.assertRaisesRegex(quantize.DataError, "range for 'x',"):
            quantize.prepare(contrib_style(), None)

    def test_a_float_model_needs_data(self):
        with tf.Graph().as_default() as graph:
            tf.nn.relu(tf.placeholder(tf.float32, [None, 2]))
        with self.assertRaisesRegex(quantize.DataError, "no trained ranges"):
            quantize.prepare(graph.as_graph_def(), None)


@unittest.skipUnless(MODELS.is_dir(), "needs the shared models")
class SharedModelsTest(tf.test.TestCase):
    def test_deeplab_that_contrib_trained(self):
        path = MODELS / "portrait_seg" / "frozen_quant_inference_graph.pb"
        start, end = "MobilenetV2/MobilenetV2/input", "ResizeBilinear_2"
        x = smooth_images(1, 513, 3) * 2 - 1
        file = File.export(quantize.prepare(path, x, inputs=[start], outputs=[end]))
        graph_def = tf.GraphDef.FromString(path.read_bytes())
        expected = run_graph(graph_def, f"{end}:0", {f"{start}:0": x})
        self.assertNotIn("FLOAT32", file.types)
        self.assertGreater(sqnr(expected, file(x)[0]), 25)

    def test_unet_checkpoint(self):
        folder = MODELS / "unmicst" / "nucleiDAPI"
        (tiles,) = np.load(MODELS / "unmicst" / "tiles_128.npz").values()
        x = ((tiles[:16] / 65535 - 0.198) / 0.162).astype(np.float32).reshape(16, 128, 128, 1)
        feeds = {"placeholders/training:0": False}
        qmodel = quantize.prepare(folder, x[:4], outputs=["Softmax"], feeds=feeds, effort="fast")
        file = File.export(qmodel)
        expected = run_checkpoint(
            prefix_in(folder), "Softmax:0", {**feeds, "placeholders/data:0": x}
        )
        self.assertNotIn("FLOAT32", file.types)
        agreement = np.mean(file(x[4:8])[0].argmax(-1) == expected[4:8].argmax(-1))
        self.assertGreater(agreement, 0.97)

    def test_training_checkpoint_with_an_iterator(self):
        folder, x = MODELS / "fsrcnn" / "ckpt_x2_small", smooth_images(8, 24, 1)
        ends = {"inputs": ["IteratorGetNext"], "outputs": ["NHWC_output"]}
        file = File.export(quantize.prepare(folder, x, effort="fast", **ends))
        expected = run_checkpoint(prefix_in(folder), "NHWC_output:0", {"IteratorGetNext:0": x})
        self.assertNotIn("FLOAT32", file.types)
        self.assertGreater(sqnr(expected, file(x)[0]), 28)

    def test_refuses_the_old_eight_bit_ops(self):
        with self.assertRaisesRegex(quantize.ModelError, "old eight-bit ops"):
            quantize.prepare(MODELS / "utensor" / "quant_mnist.pb", normal(4, 784))
