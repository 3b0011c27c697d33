"""Rewritten graphs on TensorFlow's plain CPU kernels, against the originals under XLA."""

import numpy as np
import tensorflow as tf
from absl.testing import parameterized

from graph_transforms import Graph
from graph_transforms.cpu_kernels import use_portable_kernels
from graph_transforms.evaluation import evaluate

RNG = np.random.default_rng(0)
X, WEIGHTS = (np.float32(RNG.normal(size=shape)) for shape in ((2, 4, 6, 4), (3, 2, 4, 4)))
FIRST = {"data_format": "NCHW"}
FUNCTIONS = {
    "conv": lambda x: tf.nn.conv2d(x, WEIGHTS, [1, 2], [[0, 0], [0, 0], [1, 2], [0, 1]], **FIRST),
    "grouped": lambda x: tf.nn.conv2d(x, WEIGHTS[:, :, :2], 1, "SAME", **FIRST),
    "pool": lambda x: tf.nn.max_pool2d(x, [3, 2], [2, 1], "SAME", **FIRST),
    "blocks": lambda x: tf.nn.depth_to_space(x, 2, **FIRST),
    "transposed": lambda x: tf.nn.conv2d_transpose(x, WEIGHTS, [2, 4, 12, 8], 2, **FIRST),
    "dilated": lambda x: tf.nn.conv2d_transpose(x, WEIGHTS, [2, 4, 6, 4], 1, dilations=2),
}


class PortableKernelsTest(tf.test.TestCase, parameterized.TestCase):
    @parameterized.named_parameters(FUNCTIONS.items())
    def test_results_stay(self, function):
        traced = tf.function(function).get_concrete_function(tf.TensorSpec(X.shape))
        graph = Graph(traced.graph.as_graph_def())
        use_portable_kernels(graph)

        for node in graph:
            self.assertNotEqual(node.attr("data_format", None), "NCHW")
        x, y = (graph.value(ends[0].name) for ends in (traced.inputs, traced.outputs))
        wanted = tf.function(function, jit_compile=True)(X)
        self.assertAllClose(evaluate(graph, [y], {x: X})[0], wanted, atol=1e-5)
