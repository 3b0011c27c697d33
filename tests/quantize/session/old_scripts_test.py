"""What TF1 code leaves behind: v1 branches, loops, unbatched inputs and v1 shapes."""

import pathlib

import numpy as np
import tensorflow.compat.v1 as tf
from absl.testing import parameterized

import quantize
from tests.oracles import normal, sqnr
from tests.quantize.contrib_fixtures import models
from tests.quantize.session_helpers import IMAGES, evaluated, trained

KERNEL = normal(3, 3, 3, 4)


def frozen(shape, function):
    with tf.Graph().as_default() as graph:
        x = function(tf.placeholder(tf.float32, shape, "x"))
        tf.nn.conv2d(x, KERNEL, 1, "SAME", name="y")
    return graph.as_graph_def()


def resized(x):
    return tf.map_fn(lambda image: tf.image.resize_images(image, (6, 6)), x)


class OldScriptsTest(tf.test.TestCase, parameterized.TestCase):
    def setUp(self):
        super().setUp()
        tf.disable_control_flow_v2()
        self.addCleanup(tf.enable_control_flow_v2)

    def test_streaming_cache_whose_size_a_branch_chooses(self):
        def network(x, training):
            cache = tf.Variable(tf.zeros([1, 8, 8, 4]), trainable=False, name="cache")
            if training:
                return models.conv(models.conv(x, "first", 4, 1), "second", 4)
            rows = tf.cond(tf.equal(tf.count_nonzero(cache), 0), lambda: 8, lambda: 2)
            fresh = models.conv(x[:, -rows:], "first", 4, 1)
            return models.conv(tf.concat([cache[:, rows:], fresh], 1), "second", 4)

        with self.assertWarnsRegex(UserWarning, "no range for"):
            script = evaluated(network, trained(network, 3).save(), batch=1)
        expected = np.concatenate([script(x[None]) for x in IMAGES])
        self.assertGreater(sqnr(expected, script.export()(IMAGES)[0]), 40)

    def test_graph_mode_with_v1_shapes(self):
        tf.disable_v2_tensorshape()
        self.addCleanup(tf.enable_v2_tensorshape)
        self.assertIn("[1, 8, 8, 3]", str(trained(models.last_sum, 1).export().report))
        with tf.Graph().as_default():
            qmodel = quantize.prepare(frozen((1, 8, 8, 3), tf.identity), IMAGES, effort="fast")
            report = quantize.export(qmodel, pathlib.Path(self.get_temp_dir(), "model.tflite"))
        self.assertIn("[1, 8, 8, 3]", str(report))
        self.assertNotIsInstance(tf.TensorShape([1])[0], int)

    @parameterized.named_parameters(
        ("loop", (None, None, None, 3), resized, (1, 8, 8, 3), False),
        ("float_loop", (None, None, None, 3), resized, (1, 8, 8, 3), True),
        ("unknown_rank", None, lambda x: tf.expand_dims(x, 0), (8, 8, 3), False),
        ("no_batch", (None, 8, 3), lambda x: tf.reshape(x, (1, 8, 8, 3)), (8, 8, 3), False),
    )
    def test_error_names_input_shapes_where_that_helps(self, shape, function, cure, allow_float):
        graph_def = frozen(shape, function)
        with self.assertRaisesRegex(quantize.QuantizeError, "`input_shapes`"):
            quantize.prepare(graph_def, IMAGES, allow_float=allow_float)
        qmodel = quantize.prepare(graph_def, IMAGES, input_shapes=[cure], effort="fast")
        self.assertEmpty(qmodel.plan.floats)
