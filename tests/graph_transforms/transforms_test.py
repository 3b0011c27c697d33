"""Transforms on the cases that the original tools get wrong or lack."""

import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import graph_transforms as gt
from graph_transforms import evaluation, shapes
from tests.graph_transforms import support
from tests.graph_transforms.support import batch_norm, build, conv, ops, ours, run, v1, weights

raw = tf.raw_ops


def constant_of(graph_def, name):
    return gt.get_attr(gt.nodes_by_name(graph_def)[name], "value")


def explicitly_padded(x):
    batched = tf.space_to_batch(x, [2, 2], [[3, 1], [0, 2]])
    return tf.batch_to_space(conv(batched, padding="VALID"), [2, 2], [[1, 0], [0, 0]])


class StructureTest(support.TransformTest):
    def test_remove_nodes_keeps_control_inputs(self):
        def function(x):
            with tf.control_dependencies([raw.Assert(condition=x > 0, data=[x])]):
                checked = tf.identity(x)
            return tf.exp(checked)

        result = ours(build(function, ()), "remove_nodes(op=Identity)")
        self.assertEqual(ops(result)["Identity"], 1)
        with self.assertRaises(tf.errors.InvalidArgumentError):
            run(result, {"x": -1})

    def test_branches_keep_their_marks(self):
        graph_def = build(
            lambda x: tf.cond(x > 0, lambda: 1.0, lambda: 2.0), (), v1_control_flow=True
        )
        recipe = "remove_control_dependencies remove_nodes(op=Identity) fold_constants"
        result = ours(graph_def, recipe)
        self.assertEqual([run(result, {"x": x})[0] for x in (1, -1)], [1, 2])

    def test_placeholders_and_random_ops_never_merge(self):
        def function(x):
            a, b = (v1.placeholder(tf.float32, ()) for _ in range(2))
            return a + b + tf.random.uniform(()) + tf.random.uniform(())

        result = ops(ours(build(function), "merge_duplicate_nodes"))
        self.assertEqual(
            (result["Placeholder"], result["RandomUniform"], result["Const"]), (3, 2, 1)
        )

    def test_cut_at_a_port_keeps_its_type_and_any_shape(self):
        graph_def = build(lambda x: tf.nn.top_k(x, name="top").indices + 1)
        result = ours(graph_def, "strip_unused_nodes", ["top:1"])
        self.assertAllEqual(run(result, {"top_1": [[1, 2]]})[0], [[2, 3]])
        self.assertNotIn("TopKV2", ops(result))

    def test_binding_drops_the_dead_branch_and_lets_batch_norm_fold(self):
        for old_style in (True, False):

            def function(x):
                y = conv(x)
                training = v1.placeholder(tf.bool, (), name="training")
                return tf.cond(
                    training, lambda: batch_norm(y, is_training=True), lambda: batch_norm(y)
                )

            graph_def = build(function, v1_control_flow=old_style)
            result = ours(
                graph_def, "bind_placeholder(name=training, value=false) optimize_for_inference"
            )
            self.assertSameElements(
                ops(result), ["Placeholder", "Const", "Conv2D", "BiasAdd", "Identity"]
            )
            x = weights(2, 6, 6, 3)
            self.assertAllClose(
                run(graph_def, {"x": x, "training": False}), run(result, {"x": x}), atol=1e-5
            )

    def test_trivial_ops(self):
        def function(x):
            x = raw.Reshape(
                tensor=tf.identity_n([-x, tf.stop_gradient(x)])[1] * 1 - 0, shape=[2, 6, 6, 3]
            )
            x = raw.Cast(x=tf.pad(tf.tile(x, [1] * 4), [[0, 0]] * 4), DstT=tf.float32)
            x = raw.Concat(concat_dim=0, values=[tf.split(x, 1)[0], x])
            return 0 - (tf.slice(x, [0] * 4, [-1, 6, 6, 3]) + np.zeros((2, 1, 1, 1, 1), np.float32))

        result = ops(self.check(build(function), "remove_trivial_ops"))
        self.assertSameElements(
            result, ["Placeholder", "Const", "Concat", "AddV2", "Sub", "Identity"]
        )

    def test_tensor_arrays_in_a_loop_still_run_when_backported(self):
        graph_def = build(lambda x: tf.map_fn(tf.exp, x), (3,), v1_control_flow=True)
        self.assertIn("TensorArrayV2", ops(self.check(graph_def, "backport_tensor_array_v3")))


class ConstantsTest(support.TransformTest):
    def test_known_part_of_a_shape_folds(self):
        def function(x):
            shape = tf.shape(x)
            flat = tf.reshape(x, [shape[0], shape[1] * shape[2]])
            return tf.reshape(flat, [-1, tf.shape(flat)[1] // 2]) * tf.cast(shape[2], tf.float32)

        result = self.check(build(function, (None, 2, 3)), "fold_constants")
        self.assertNoCommonElements(ops(result), ["Shape", "StridedSlice", "Pack", "Cast"])

    def test_shape_that_changes_in_a_loop_does_not_fold(self):
        def function(x):
            def body(y):
                return [tf.concat([y, y], 0)]

            return tf.while_loop(
                lambda y: tf.size(y) < 9, body, [x], [tf.TensorShape([None])], maximum_iterations=9
            )[0]

        for old_style in (True, False):
            self.check(build(function, (2,), v1_control_flow=old_style), "fold_constants")

    def test_stale_recorded_shapes_are_ignored(self):
        graph_def = build(lambda x: tf.shape(tf.exp(x, name="e")), (None,))
        gt.set_attr(gt.nodes_by_name(graph_def)["e"], "_output_shapes", [tf.TensorShape([5])])
        self.assertIn("Shape", ops(ours(graph_def, "fold_constants(clear_output_shapes=false)")))

    def test_huge_and_failing_constants_stay_unfolded(self):
        def function(x):
            column = tf.constant(np.ones((100_000, 1), np.float32))
            huge = raw.Fill(dims=[10**6, 10**6], value=1.0), column * tf.transpose(column)
            stated = tf.exp(tf.constant(1.0, shape=[10**5, 10**5]))
            failing = tf.cast(tf.constant(1) // 0, tf.float32)
            return tf.add_n([tf.reduce_sum(part) for part in (*huge, stated, failing)])

        result = ops(ours(build(function), "fold_constants merge_duplicate_nodes"))
        self.assertContainsSubset(["Fill", "Mul", "Exp", "FloorDiv"], result)

    def test_python_code_never_runs(self):
        calls = []
        graph_def = build(lambda x: v1.py_func(calls.append, [1.0], tf.float32, stateful=False))
        self.assertIn("PyFuncStateless", ops(ours(graph_def, "fold_constants")))
        graph = gt.Graph(graph_def, ["y"])
        with self.assertRaisesRegex(gt.GraphError, "Python code"):
            evaluation.evaluate(graph, graph.outputs)
        self.assertEmpty(calls)

    def test_folded_values_are_tensorflows(self):
        a, n = weights(2, 3, 4), np.int32([-7, 7])
        cases = [
            lambda: tf.constant(a)[..., None, 1:, -1],
            lambda: tf.slice(a, [1, 0, 1], [1, -1, 2]),
            lambda: tf.gather(a, [[2, 0]], axis=1),
            lambda: tf.unstack(a, axis=-1)[2],
            lambda: tf.split(a, 2, -1)[1],
            lambda: tf.math.rsqrt(a),
            lambda: tf.cast(tf.constant(a) * 9, tf.int32),
            lambda: tf.stack([tf.constant(n) // 2, tf.constant(n) % -2], 1),
            lambda: tf.reduce_prod(n),
            lambda: tf.strings.join(["a", "b"]),
            lambda: tf.cast(a, tf.bfloat16),
            lambda: tf.quantization.quantize(a, -1, 1, tf.quint8)[0],
        ]
        names = [f"out{i}" for i in range(len(cases))]
        graph_def = build(
            lambda x: [tf.identity(case(), name=n) for n, case in zip(names, cases)].pop()
        )
        result = ours(graph_def, "fold_constants", outputs=names)
        self.assertSameElements(ops(result), ["Placeholder", "Const"])
        for expected, actual in zip(run(graph_def, {}, names), run(result, {}, names)):
            self.assertEqual(np.asarray(expected).dtype, np.asarray(actual).dtype)
            (
                self.assertAllClose
                if np.asarray(actual).dtype == np.float32
                else self.assertAllEqual
            )(expected, actual)

    def test_shape_errors_name_the_cause(self):
        graph = gt.Graph(build(lambda x: tf.matmul(x, weights(3, 2), name="product"), (2, 3)))
        graph.node("x").set_attr("shape", tf.TensorShape([2, 4]))
        with self.assertRaisesRegex(gt.GraphError, "4 and 3.*product"):
            shapes.infer(graph)
        graph.node("product").op = "Mine"
        with self.assertRaisesRegex(gt.GraphError, "'Mine', which this TensorFlow does not know"):
            shapes.infer(graph)


class ConvolutionsTest(support.TransformTest, parameterized.TestCase):
    @parameterized.product(
        recipe=["flatten_atrous_conv", "recover_dilated_conv"],
        case=[
            (lambda x: tf.nn.atrous_conv2d(x, weights(3, 2, 3, 2), 2, "VALID"), (2, 7, 7, 3)),
            (
                lambda x: tf.nn.atrous_conv2d(x, weights(2, 3, 3, 2), 3, "SAME"),
                (None, None, None, 3),
            ),
            (
                lambda x: tf.nn.convolution(x, weights(2, 3, 2), dilations=3, padding="SAME"),
                (None, 8, 3),
            ),
            (explicitly_padded, (1, 6, 6, 3)),
        ],
    )
    def test_dilation_keeps_its_padding(self, recipe, case):
        graph_def = build(*case)
        if len(case[1]) == 3:  # Its filter is behind an ExpandDims.
            recipe = f"fold_constants {recipe}"
        self.assertIn("SpaceToBatchND", ops(graph_def))
        self.assertNotIn("SpaceToBatchND", ops(self.check(graph_def, recipe)))

    def test_depthwise_dilation_is_recovered_on_request(self):
        graph_def = build(
            lambda x: tf.nn.depthwise_conv2d(
                x, weights(3, 3, 3, 1), [1] * 4, "SAME", dilations=[2, 3]
            )
        )
        self.assertSameGraph(graph_def, ours(graph_def, "recover_dilated_conv"))
        result = ours(graph_def, "recover_dilated_conv(depthwise=true)")
        (node,) = (node for node in result.node if node.op == "DepthwiseConv2dNative")
        self.assertEqual((node.input[0], gt.get_attr(node, "dilations")), ("x", [1, 2, 3, 1]))

    @parameterized.parameters(
        (1, {}, "", True),
        (2, {}, "assume_batch_of_one=true", False),
        (None, {}, "", False),
        (1, {"dilations": [1, 2, 2, 1]}, "", False),
    )
    def test_fuses_only_what_the_kernel_gets_right(self, batch, attrs, option, fuses):
        paddings = [[0, 0], [1, 1], [1, 1], [0, 0]]
        graph_def = build(lambda x: conv(tf.pad(x, paddings, "REFLECT"), **attrs), (batch, 6, 6, 3))
        result = self.check(graph_def, f"fuse_pad_and_conv({option})")
        self.assertEqual("FusedPadConv2D" in ops(result), fuses)


class EightBitTest(support.TransformTest, parameterized.TestCase):
    @parameterized.parameters(
        ("QuantizedAdd", lambda x: x + weights(3)),
        ("QuantizedAvgPool", lambda x: tf.nn.avg_pool2d(x, 2, 2, "SAME")),
        ("QuantizedConcat", lambda x: tf.concat([x, tf.exp(x)], -1)),
        ("QuantizedMatMul", lambda x: tf.matmul(x[0, 0], weights(4, 3), transpose_b=True)),
        ("QuantizedMaxPool", lambda x: tf.nn.max_pool2d(x, 2, 2, "SAME")),
        ("QuantizedMul", lambda x: x * x),
        ("QuantizedRelu6", lambda x: tf.nn.relu6(tf.exp(x))),
        ("QuantizedReshape", lambda x: tf.reshape(x, [-1, 3])),
        ("QuantizedResizeBilinear", lambda x: tf.image.resize(x, [9, 9])),
        ("Mul", lambda x: x * weights(6, 1)),
        ("Conv2D", lambda x: conv(x, dilations=[1, 2, 2, 1])),
    )
    def test_each_op_stays_close(self, op, function):
        self.assertIn(op, ops(self.check(build(function), "quantize_nodes", tolerance=0.04)))

    def test_trained_range_replaces_the_measured_one(self):
        def function(x):
            return raw.FakeQuantWithMinMaxVars(inputs=tf.nn.relu(conv(x)), min=0.0, max=1.5)

        result = self.check(build(function), "quantize_nodes", tolerance=0.05)
        self.assertNoCommonElements(ops(result), ["RequantizationRange", "FakeQuantWithMinMaxVars"])

    def test_works_inside_a_loop(self):
        def function(x):
            return tf.while_loop(
                lambda y: tf.reduce_max(y) < 4, lambda y: [tf.nn.relu(y) * 3], [x]
            )[0]

        graph_def = build(function, (9,), v1_control_flow=True)
        self.assertIn("QuantizedMul", ops(self.check(graph_def, "quantize_nodes", tolerance=0.2)))

    def test_weights_that_are_negative_zero_or_infinite(self):
        negative = -weights(64, positive=True) - 10
        sparse, mask = weights(64) * (weights(64, seed=1) > 0), np.float32([-np.inf, 0] * 32)
        arrays = {"negative": negative, "sparse": sparse, "mask": mask, "zeros": sparse * 0}
        graph_def = build(lambda x: tf.stack([tf.constant(a, name=n) for n, a in arrays.items()]))
        rounded = self.check(graph_def, "round_weights(num_steps=16)", tolerance=0.07)
        self.assertAllClose(constant_of(rounded, "negative"), negative, rtol=0, atol=1 / 32)
        self.assertAllEqual(constant_of(rounded, "sparse") == 0, sparse == 0)
        quantized = self.check(graph_def, "quantize_weights(minimum_size=1)", tolerance=0.01)
        self.assertEqual(ops(quantized)["Dequantize"], 3)
