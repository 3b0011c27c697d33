"""Recipes that run twice, and the eight-bit recipe on what real graphs hold."""

import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

from graph_transforms import read_graph
from tests.graph_transforms import support
from tests.graph_transforms.equivalence_test import FROZEN, PRESERVING
from tests.graph_transforms.support import MODELS, build, ops, ours, run, v1, weights

EIGHT_BIT = """
    add_default_attributes strip_unused_nodes remove_nodes(op=Identity, op=CheckNumerics)
    fold_constants fold_batch_norms fold_old_batch_norms quantize_weights quantize_nodes
    strip_unused_nodes sort_by_execution_order
"""


class RepeatedRunsTest(support.TransformTest, parameterized.TestCase):
    @parameterized.parameters(["split:0", "split:1"], ["split:1"], ["split:0"])
    def test_inputs_on_any_port(self, *inputs):
        graph_def = build(lambda x: tf.subtract(*tf.split(x, 2, name="split"), name="y"), (2, 3))
        for cut in ("strip_unused_nodes", "optimize_for_inference"):
            once = ours(graph_def, cut, inputs)
            self.assertSameGraph(once, ours(graph_def, f"{cut} {cut}", inputs))
            self.assertSameGraph(once, ours(once, cut, inputs))
            for recipe in (*PRESERVING, "quantize_nodes"):
                result = ours(graph_def, f"{cut} {recipe} {recipe}", inputs)
                self.assertEqual(ops(result)["Placeholder"], ops(once)["Placeholder"], recipe)

    @parameterized.parameters(0, 1, 3)
    def test_eight_bits_of_empty_tensors(self, size):
        def padded(x):
            return tf.concat([tf.nn.relu(x * 2.0 + 1.0), tf.zeros([3 - tf.size(x)])], 0)

        self.check(build(padded, (None,)), "quantize_nodes", weights(size), tolerance=0.05)

    def test_eight_bits_beside_a_loop_run_nothing_before_the_input(self):
        def network(x):
            fed = tf.abs(x, name="fed")
            return v1.while_loop(lambda y: y[0] < 4, lambda y: y * 2.0, [tf.nn.relu(fed)])

        result = ours(build(network, (2,), v1_control_flow=True), "quantize_nodes", ["fed"])
        self.assertAllClose(run(result, {"fed": [1.5, 1.0]})[0], [6, 4], atol=0.1)

    def test_select_on_a_constant_flag_folds(self):
        graph_def = build(lambda x: tf.raw_ops.Select(condition=False, x=tf.exp(x), y=-x))
        self.assertNoCommonElements(ops(self.check(graph_def, "fold_constants")), ["Select", "Exp"])


@pytest.mark.slow
class PublishedGraphsTest(tf.test.TestCase, parameterized.TestCase):
    @parameterized.parameters(*FROZEN)
    def test_eight_bit_recipe_on_a_published_graph(self, name):
        if not (MODELS / name).exists():
            self.skipTest("needs ../shared/models")
        graph_def, (feeds, output) = read_graph(MODELS / name), FROZEN[name]
        (expected,) = run(graph_def, feeds, [output])
        (actual,) = run(ours(graph_def, EIGHT_BIT, feeds, [output]), feeds, [output])
        self.assertLess(np.linalg.norm(actual - expected), np.linalg.norm(expected) / 2)
