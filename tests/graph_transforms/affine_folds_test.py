"""Scales and shifts fold where that is exact, and nowhere else."""

import numpy as np
import tensorflow as tf
from absl.testing import parameterized

from tests.graph_transforms import support
from tests.graph_transforms.support import batch_norm, build, conv, ops, ours, run, weights

raw = tf.raw_ops
PRECEDING = "fuse_binary_into_preceding_affine"
FOLLOWING = "fuse_binary_into_following_affine"
ARITHMETIC = {"Mul", "Sub", "RealDiv", "Neg", "FusedBatchNormV3"}


def depthwise(x, padding="SAME"):
    return tf.nn.depthwise_conv2d(x, weights(3, 3, 3, 2), [1] * 4, padding)


def transposed(x):
    return tf.nn.conv2d_transpose(x, weights(3, 3, 5, 3), [2, 12, 12, 5], 2)


LINEAR = {
    "conv": conv,
    "valid_conv": lambda x: conv(x, padding="VALID"),
    "depthwise": depthwise,
    "valid_depthwise": lambda x: depthwise(x, "VALID"),
    "transposed": transposed,
    "batch_matmul": lambda x: raw.BatchMatMulV2(x=x, y=weights(5, 3), adj_y=True),
}


class AffineFoldsTest(support.TransformTest, parameterized.TestCase):
    @parameterized.parameters(*LINEAR)
    def test_whole_chain_folds_backward(self, name):
        def function(x):
            y = LINEAR[name](x)
            a, b, c = (weights(y.shape[-1], seed=i, positive=True) for i in range(3))
            return 2.0 - tf.constant(a) * (tf.identity(y + b) - a) / c

        self.assertNoCommonElements(ops(self.check(build(function), PRECEDING)), ARITHMETIC)

    @parameterized.product(flip_a=[False, True], flip_b=[False, True], left=[False, True])
    def test_matmul_in_every_arrangement(self, flip_a, flip_b, left):
        def function(x):
            flipped = flip_b if left else flip_a
            before = weights(*((3,) if left == flipped else (3, 1)), seed=1)
            after = weights(*((3, 1) if left else (3,)), seed=2)
            x = x * before + before
            pair = (weights(3, 3), x) if left else (x, weights(3, 3))
            return tf.matmul(*pair, transpose_a=flip_a, transpose_b=flip_b) * after - after

        graph_def = build(function, (3, 3))
        self.assertEqual(ops(self.check(graph_def, PRECEDING))["Mul"], 1)
        self.assertEqual(ops(self.check(graph_def, FOLLOWING))["Mul"], 1)

    def test_constant_minus_layer_negates_the_weights(self):
        graph_def = build(lambda x: 5.0 - (tf.matmul(x, [[2.0]]) + np.float32([1])), (1, 1))
        result = ours(graph_def, PRECEDING)
        self.assertNotIn("Sub", ops(result))
        self.assertAllEqual(run(result, {"x": [[3.0]]})[0], [[-2.0]])

    @parameterized.named_parameters(
        ("position_embedding", lambda x: conv(x) + weights(6, 6, 4)),
        ("mask_of_rows", lambda x: tf.matmul(x[0, 0, :4], weights(3, 4)) * weights(4, 1)),
        ("constant_over_layer", lambda x: weights(4) / conv(x)),
        ("division_by_zero", lambda x: conv(x) / np.float32([1, 0, 1, 1])),
        ("training_norm", lambda x: batch_norm(conv(x), is_training=True)),
        ("second_reader", lambda x: (y := conv(x)) + batch_norm(y)),
        (
            "trained_range",
            lambda x: conv(x, raw.FakeQuantWithMinMaxArgs(inputs=weights(1, 1, 3, 4))) * 2,
        ),
        ("higher_rank", lambda x: conv(x) * weights(1, 1, 1, 1, 4)),
    )
    def test_leaves_what_is_not_exact(self, function):
        graph_def = build(function)
        self.assertSameGraph(graph_def, ours(graph_def, PRECEDING))

    def test_shared_and_fetched_weights_keep_their_value(self):
        def function(x):
            kernel = tf.constant(weights(3, 3, 3, 4), name="w")
            return batch_norm(conv(x, kernel)) + conv(-x, kernel)

        result = self.check(build(function), "fold_old_batch_norms")
        self.assertNotIn("FusedBatchNormV3", ops(result))
        graph_def = build(lambda x: conv(x, tf.constant(weights(3, 3, 3, 4), name="w")) * 2)
        result = ours(graph_def, PRECEDING, outputs=["y", "w"])
        self.assertNotIn("Mul", ops(result))
        self.assertAllEqual(run(result, {}, ["w"])[0], weights(3, 3, 3, 4))

    def test_fed_weights_are_not_constants(self):
        graph_def = build(lambda x: conv(x, tf.constant(weights(3, 3, 3, 4), name="w") + 1) * 2)
        self.assertSameGraph(graph_def, ours(graph_def, f"fold_constants {PRECEDING}", ["x", "w"]))

    @parameterized.parameters("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
    def test_every_version_of_batch_norm(self, op):
        result = self.check(build(lambda x: batch_norm(depthwise(x), op)), "fold_old_batch_norms")
        self.assertNotIn(op, ops(result))

    @parameterized.parameters(True, False)
    def test_global_normalization(self, scales):
        graph_def = build(lambda x: batch_norm(conv(x), "FusedBatchNorm"))
        norm = next(node for node in graph_def.node if node.op == "FusedBatchNorm")
        x, gamma, beta, mean, variance = norm.input
        norm.op, norm.input[:] = (
            "BatchNormWithGlobalNormalization",
            [x, mean, variance, beta, gamma],
        )
        for key in ("epsilon", "is_training", "data_format"):
            del norm.attr[key]
        norm.attr["variance_epsilon"].f, norm.attr["scale_after_normalization"].b = 0.01, scales
        graph_def.versions.producer = 8
        self.assertNotIn(norm.op, ops(self.check(graph_def, "fold_old_batch_norms")))

    def test_channels_first(self):
        def function(x, layout):
            y = conv(x, weights(3, 3, 3, 4), data_format=layout)
            scale = weights(4, 1, 1) if layout == "NCHW" else weights(4, 1, 1).ravel()
            return batch_norm(y, data_format=layout) * scale

        first, last = (
            ours(build(lambda x, layout=layout: function(x, layout), shape), PRECEDING)
            for layout, shape in (("NCHW", (1, 3, 4, 4)), ("NHWC", (1, 4, 4, 3)))
        )
        self.assertNoCommonElements(ops(first), ARITHMETIC)
        self.assertEqual(*([n for n in g.node if n.op == "Const"] for g in (first, last)))
        wrong_axis = build(
            lambda x: conv(x, weights(1, 1, 3, 4), data_format="NCHW") * weights(4), (1, 3, 4, 4)
        )
        self.assertIn("Mul", ops(ours(wrong_axis, PRECEDING)))

    @parameterized.named_parameters(
        ("dilated", lambda x: tf.nn.atrous_conv2d(x, weights(3, 3, 3, 4), 2, "SAME")),
        ("conv1d", lambda x: tf.nn.conv1d(x[0], weights(3, 3, 4), 1, "SAME")),
        ("concat", lambda x: tf.concat([conv(x, weights(1, 1, 3, n)) for n in (1, 2, 1)], -1)),
    )
    def test_folds_through_ops_that_move_data(self, layer):
        graph_def = build(lambda x: layer(x) * weights(4) - weights(4, seed=1))
        self.assertNoCommonElements(
            ops(self.check(graph_def, f"fold_constants {PRECEDING}")), ARITHMETIC
        )

    @parameterized.parameters(*LINEAR)
    def test_shift_folds_forward_only_without_padding(self, name):
        graph_def = build(lambda x: LINEAR[name]((x - weights(3)) * weights(3, seed=1)))
        result = ops(self.check(graph_def, FOLLOWING))
        self.assertNotIn("Mul", result)
        self.assertEqual("Sub" in result, name in ("conv", "depthwise", "transposed"))

    def test_broadcast_into_channels_does_not_fold_forward(self):
        graph_def = build(lambda x: conv(x * weights(3)), (1, 4, 4, 1))
        self.assertIn("Mul", ops(self.check(graph_def, FOLLOWING)))

    def test_folds_inside_a_loop(self):
        def function(x):
            def body(i, y):
                return i + 1, tf.matmul(y, weights(3, 3)) * weights(3) + tf.exp(weights(3))

            return tf.while_loop(lambda i, y: i < 3, body, [0, x])[1]

        graph_def = build(function, (2, 3), v1_control_flow=True)
        recipe = f"remove_control_dependencies fold_constants {PRECEDING}"
        self.assertNoCommonElements(ops(self.check(graph_def, recipe)), {"Mul", "Exp"})
