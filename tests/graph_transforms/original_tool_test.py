"""Each transform of the C++ Graph Transform Tool, against that tool."""

import os

import numpy as np
import tensorflow as tf
from absl.testing import parameterized

from graph_transforms import graph_defs
from tests.graph_transforms import support
from tests.graph_transforms.support import (
    batch_norm,
    build,
    conv,
    ops,
    original,
    ours,
    run,
    v1,
    weights,
)

raw = tf.raw_ops
X = weights(2, 6, 6, 3, seed=9)


def network(x):
    with tf.device("/cpu:0"):
        hidden = tf.nn.bias_add(conv(x, name="conv"), weights(4), name="bias")
    tf.exp(hidden, name="unused")
    return tf.nn.relu(tf.identity(tf.debugging.check_numerics(hidden, "")), name="y")


def waiting(x):
    with tf.control_dependencies([tf.exp(x)]):
        return tf.negative(x, name="y")


def mirror(x):
    return raw.MirrorPad(input=x, paddings=[[0, 0], [1, 2], [2, 1], [0, 0]], mode="SYMMETRIC")


def resize(x):
    return raw.ResizeBilinear(images=x, size=[9, 8], align_corners=True)


def tensor_array(x):
    handle, flow = raw.TensorArrayV3(size=1, dtype=tf.float32)
    flow = raw.TensorArrayWriteV3(handle=handle, index=0, value=x, flow_in=flow)
    return raw.TensorArrayReadV3(handle=handle, index=0, flow_in=flow, dtype=tf.float32)


def called(x):
    return tf.function(lambda a: a * 2 + 1, autograph=False)(x)


def concatenated_norm(x):
    return batch_norm(tf.concat([conv(x), conv(-x, weights(1, 1, 3, 2))], 3), "FusedBatchNorm")


def atrous(x):
    return tf.nn.atrous_conv2d(x, weights(3, 3, 3, 2), 2, "SAME", name="a")


class OriginalToolTest(support.TransformTest, parameterized.TestCase):
    @parameterized.parameters(
        ("add_default_attributes", network),
        ("backport_concatv2", lambda x: tf.concat([x, -x], 1)),
        ("fuse_pad_and_conv", lambda x: conv(mirror(x))),
        ("fuse_resize_and_conv", lambda x: conv(resize(x))),
        ("fuse_resize_pad_and_conv", lambda x: conv(mirror(resize(x)))),
        ("insert_logging", network),
        ('insert_logging(op=Conv2D, show_op=true, show_name=1, message="a b", first_n=2)', network),
        ("insert_logging(prefix=bi, prefix=conv, summarize=3)", network),
        ("obfuscate_names", network),
        ("quantize_weights(minimum_size=100)", conv),
        ("remove_attribute(attribute_name=T)", network),
        ("remove_attribute(attribute_name=T, op_name=Relu)", network),
        ("remove_control_dependencies", waiting),
        ("remove_device", network),
        ("remove_nodes(op=Identity, op=CheckNumerics)", network),
        ("remove_nodes(op=BiasAdd, max_inputs=2)", network),
        ("rename_attribute(old_attribute_name=T, new_attribute_name=U, op_name=Relu)", network),
        ("rename_node(old_node_name=conv, new_node_name=other)", network),
        ("rename_op(old_op_name=Relu, new_op_name=Unregistered)", network),
        ('set_device(device="/gpu:0")', network),
        ('set_device(device="/gpu:0", if_default=true)', network),
        ("sort_by_execution_order", network),
        ("strip_unused_nodes", network),
    )
    def test_same_graph(self, recipe, function):
        graph_def = build(function, (1, 6, 6, 3))
        if recipe == "add_default_attributes":
            graph_def = graph_defs.remove_attributes(graph_def, ["data_format", "dilations"])
        expected, actual = original(graph_def, recipe), ours(graph_def, recipe)
        if recipe.startswith("quantize_weights"):
            self.assertEqual(ops(actual)["Dequantize"], 1)
        self.assertSameGraph(expected, actual)

    @parameterized.parameters(
        ('strip_unused_nodes(type=float, shape="2,6,6,4")',),
        ('strip_unused_nodes(name=conv, type_for_name=float, shape_for_name="1,2,2,4")',),
    )
    def test_same_cut(self, recipe):
        graph_def = build(network)
        self.assertSameGraph(*(tool(graph_def, recipe, ["conv"]) for tool in (original, ours)))

    @parameterized.parameters(
        ("backport_tensor_array_v3", tensor_array),
        ("flatten_atrous_conv", atrous),
        ("fold_batch_norms", lambda x: conv(x) * weights(4)),
        ("fold_batch_norms", lambda x: tf.matmul(x[0, 0], weights(3, 5)) * weights(5)),
        ("fold_constants", lambda x: x + tf.exp(tf.constant(weights(3))) * 2),
        ("fold_constants", lambda x: tf.reshape(x, tf.reverse(raw.Shape(input=x), [0]))),
        ("fold_constants(exclude_op=Exp)", lambda x: x + tf.exp(tf.constant(weights(3)))),
        ("fold_constants(max_constant_size_in_bytes=8)", lambda x: x + tf.exp(weights(3))),
        ("fold_old_batch_norms", lambda x: batch_norm(conv(x), "FusedBatchNorm")),
        ("fold_old_batch_norms", concatenated_norm),
        ("inline_partitionedcall", called),
        ("merge_duplicate_nodes", lambda x: tf.exp(x + 1) * tf.exp(x + 1)),
    )
    def test_same_ops_and_values(self, recipe, function):
        graph_def = build(function)
        expected, actual = original(graph_def, recipe), ours(graph_def, recipe)
        plumbing = {"BiasAdd", "Const", "Identity", "NoOp"}
        tidy = [ours(graph, "strip_unused_nodes") for graph in (expected, actual)]
        self.assertEqual(*({k: n for k, n in ops(g).items() if k not in plumbing} for g in tidy))
        self.assertAllClose(run(graph_def, {"x": X}), run(actual, {"x": X}), atol=1e-4)

    def test_round_weights(self):
        graph_def, recipe = build(network), "round_weights(num_steps=8)"
        kernels = [
            graph_defs.get_attr(graph_defs.nodes_by_name(graph)["conv/filter"], "value")
            for graph in (graph_def, original(graph_def, recipe), ours(graph_def, recipe))
        ]
        below_top = kernels[0] < kernels[0].max()  # The original puts the top in a ninth bucket.
        self.assertAllClose(kernels[1][below_top], kernels[2][below_top])
        self.assertLen(np.unique(kernels[2]), 8)

    @parameterized.parameters(
        "quantize_nodes",
        "quantize_weights(minimum_size=4) quantize_nodes(fallback_min=-5, fallback_max=5)",
        "quantize_nodes(ignore_op=Relu)",
    )
    def test_quantize_nodes(self, recipe):
        graph_def = build(lambda x: tf.nn.relu(tf.nn.bias_add(conv(x), weights(4))))
        results = [tool(graph_def, f"{recipe} strip_unused_nodes") for tool in (original, ours)]
        self.assertEqual(*({k: n for k, n in ops(g).items() if "uantiz" in k} for g in results))
        self.assertAllClose(*(run(graph, {"x": X}) for graph in results))

    def test_quantize_nodes_with_byte_input(self):
        graph_def, recipe = build(conv), "quantize_nodes(input_min=-1, input_max=1)"
        x = np.uint8((X + 1) * 127).view(tf.quint8.as_numpy_dtype)
        self.assertAllClose(*(run(tool(graph_def, recipe), {"x": x}) for tool in (original, ours)))

    def test_freeze_requantization_ranges(self):
        graph_def = ours(build(lambda x: conv(x, name="c")), "quantize_nodes")
        log = os.path.join(self.get_temp_dir(), "ranges.log")
        with open(log, "w") as file:
            for i in range(30):
                print(
                    f"I0 x] ;c/eightbit/requant_range__print__;__requant_min_max:[-{i}.5][{i}]",
                    file=file,
                )
        recipe = f'freeze_requantization_ranges(min_max_log_file="{log}", max_percentile=20)'
        self.assertSameGraph(original(graph_def, recipe), ours(graph_def, recipe))

    def test_sparsify_gather(self):
        column = np.float32([[0], [2], [0], [-3]])
        graph_def = build(
            lambda x: tf.gather(tf.identity(tf.constant(column, name="w")), x), [3], tf.int64
        )
        results = [tool(graph_def, "sparsify_gather") for tool in (original, ours)]
        self.assertSameGraph(*results)
        self.assertAllEqual(
            run(results[1], {"x": [3, 0, 1]}, first="group_deps")[0], [[-3], [0], [2]]
        )

    def test_sparsify_gather_from_a_checkpoint(self):
        column = np.float32([[0], [2], [0], [-3]])
        with tf.Graph().as_default() as graph, v1.Session() as session:
            table = v1.Variable(column, name="w", use_resource=False)
            v1.Variable(1.0, name="other", use_resource=False)
            raw.Gather(
                params=table.value(), indices=v1.placeholder(tf.int32, [3], name="x"), name="y"
            )
            session.run(v1.global_variables_initializer())
            prefix = v1.train.Saver().save(session, os.path.join(self.get_temp_dir(), "model"))
        recipe = f'sparsify_gather(input_checkpoint="{prefix}", group_init_node=tables)'
        results = [tool(graph.as_graph_def(), recipe) for tool in (original, ours)]
        for result in results:
            nodes = graph_defs.nodes_by_name(result)
            self.assertNotIn("w", nodes)
            self.assertAllEqual(graph_defs.get_attr(nodes["w/values"], "value"), [2, -3])
        self.assertAllEqual(run(results[1], {"x": [3, 0, 1]}, first="tables")[0], [[-3], [0], [2]])
