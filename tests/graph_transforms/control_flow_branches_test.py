"""Binding and dead branches, against TensorFlow running the original graph."""

import pathlib

import numpy as np
import tensorflow as tf
from absl.testing import parameterized

from graph_transforms.control_flow import bind, drop_dead_branches
from graph_transforms.errors import GraphError
from graph_transforms.graph import Graph
from tests.graph_transforms.control_flow_calls_test import X, control_flow_version, run

tf1 = tf.compat.v1
MODELS = pathlib.Path(__file__).parents[3] / "shared" / "models"
BRANCH_OPS = {"Switch", "RefSwitch", "Merge", "If", "StatelessIf", "Case", "StatelessCase"}


def simple(x, p):
    return tf.cond(p, lambda: x * 2, lambda: tf.ones([3]))


def nested(x, p):
    def inner():
        return tf.cond(tf.logical_not(p), lambda: x + 1, lambda: simple(x, p))

    return tf.cond(p, inner, lambda: inner() * 3)


def chained(x, p):
    limit = tf.cond(p, lambda: 1, lambda: 5)
    return simple(x, tf.reduce_sum(tf.range(limit)) > 2)


def by_shape(x, p):
    batch = tf1.placeholder_with_default(x[None], [None, 3])
    return simple(x, tf.logical_or(p, tf.shape(batch)[1] > 3))


def by_case(x, p):
    branches = [lambda: x + 1, lambda: x * 2, lambda: -x]
    return tf.switch_case(tf.cast(p, tf.int32) * 7, branches)


def short_circuit(x, p):
    return simple(x, tf.logical_and(x[0] > 0, tf.logical_and(p, tf.logical_not(p))))


def with_effect(x, p):
    variable = tf1.Variable(x, use_resource=True)
    with tf.control_dependencies([variable.initializer]):
        update = tf.cond(p, lambda: variable.assign_add(x), lambda: x)
    with tf.control_dependencies([update]):
        return variable.read_value()


def inside_open_branch(x, p):
    return tf.cond(x[0] > 0, lambda: simple(x, p), lambda: simple(-x, tf.logical_not(p)))


def inside_loop(x, p):
    return tf.while_loop(
        lambda i, x: i < x[0] * 0 + 2, lambda i, x: (i + 1, simple(x, p)), (0.0, x)
    )


def around_loop(x, p):
    return tf.cond(p, lambda: inside_loop(x, p)[1], lambda: x)


class BranchesTest(tf.test.TestCase, parameterized.TestCase):
    def check(self, build, version, flag):
        with control_flow_version(version), tf.Graph().as_default() as source:
            results = build(tf1.placeholder(tf.float32, [3], "x"), tf1.placeholder(bool, [], "p"))
        outputs = [tensor.name for tensor in tf.nest.flatten(results)]
        graph = Graph(source.as_graph_def(), outputs)
        bind(graph, {"p": flag})
        drop_dead_branches(graph)
        for x in (X, -X):
            expected = run(source.as_graph_def(), outputs, {"x:0": x, "p:0": flag})
            self.assertAllClose(run(graph.to_graph_def(), outputs, {"x:0": x}), expected)
        return graph

    @parameterized.product(
        build=[simple, nested, chained, by_shape, by_case, short_circuit, with_effect],
        version=[1, 2],
        flag=[False, True],
    )
    def test_no_branch_remains(self, build, version, flag):
        graph = self.check(build, version, flag)
        self.assertEmpty({node.op for node in graph} & BRANCH_OPS)
        self.assertEmpty(graph.library.function)
        if build is not with_effect:
            self.assertEmpty([node for node in graph if node.control_inputs])

    @parameterized.product(
        build=[inside_open_branch, inside_loop, around_loop], version=[1, 2], flag=[False, True]
    )
    def test_among_open_control_flow(self, build, version, flag):
        graph = self.check(build, version, flag)
        if version == 1:
            merges = {inside_open_branch: 1, inside_loop: 2, around_loop: 2 * flag}[build]
            self.assertLen([node for node in graph if node.op == "Merge"], merges)

    @parameterized.parameters(False, True)
    def test_merge_index(self, flag):
        def build(x, p):
            known = tf.raw_ops.Switch(data=x, pred=p)
            open_ = tf.raw_ops.Switch(data=known[1] * 2, pred=x[0] > 0)
            merged, index = tf.raw_ops.Merge(inputs=[known[0], open_[0], open_[1] + 1])
            return merged, tf.identity(index)

        self.check(build, 1, flag)

    @parameterized.parameters(False, True)
    def test_reference_variable(self, flag):
        def build(x, p):
            variable = tf.raw_ops.VariableV2(shape=[3], dtype=tf.float32)
            ready = tf.raw_ops.Assign(ref=variable, value=x)
            sides = tf.raw_ops.RefSwitch(data=ready, pred=p)
            added = tf.raw_ops.AssignAdd(ref=sides[1], value=x)
            return tf.identity(tf.raw_ops.RefMerge(inputs=[sides[0], added])[0])

        self.assertEmpty({node.op for node in self.check(build, 1, flag)} & BRANCH_OPS)

    def test_dead_output(self):
        with self.assertRaisesRegex(GraphError, "never taken"):
            self.check(lambda x, p: tf.raw_ops.Switch(data=x, pred=p)[0] + 1, 1, True)

    def test_checkpoint_with_batch_norm_switches(self):
        paths = sorted((MODELS / "unmicst").rglob("*.meta"))
        if not paths:
            self.skipTest("The shared models are absent.")
        graph_def = tf1.MetaGraphDef.FromString(paths[0].read_bytes()).graph_def
        graph = Graph(graph_def, ["Softmax"])
        graph.prune()
        bind(graph, {"placeholders/training": False})
        drop_dead_branches(graph)
        self.assertEmpty({node.op for node in graph} & BRANCH_OPS)
        norms = [node for node in graph if node.op.startswith("FusedBatchNorm")]
        self.assertEqual({node.attr("is_training") for node in norms}, {False})


class BindTest(tf.test.TestCase, parameterized.TestCase):
    def setUp(self):
        super().setUp()
        with tf.Graph().as_default() as source:
            scale = tf1.placeholder_with_default(tf.ones([2]), [2], "scale")
            count = tf1.placeholder(tf.int32, [None], "count")
            halves = tf.split(scale, 2, name="split")
            tf.add(halves[0] * tf.cast(count, tf.float32), halves[1], "y")
        self.graph = Graph(source.as_graph_def(), ["y"])

    def test_placeholders(self):
        bind(self.graph, {"scale": 3, "count:0": [2.0]})
        self.assertAllEqual(run(self.graph.to_graph_def(), "y:0", {}), [9])
        self.assertEqual(self.graph.value("scale").constant.dtype, np.float32)
        self.assertNotIn("ones", self.graph.nodes)

    def test_inner_tensor(self):
        bind(self.graph, {"split:1": [10]})
        self.assertAllEqual(run(self.graph.to_graph_def(), "y:0", {"count:0": [2]}), [12])

    @parameterized.parameters(
        ("cuont", [1], "Did you mean 'count'"),
        ("count", [0.5], "type int32"),
        ("count", "one", "type int32"),
        ("count", [[1]], r"\(None,\).*\(1, 1\)"),
        ("split:2", [1], "has 2 outputs"),
    )
    def test_mistakes_change_nothing(self, name, value, message):
        before = self.graph.to_graph_def()
        with self.assertRaisesRegex(GraphError, message):
            bind(self.graph, {"scale": 1, name: value})
        self.assertEqual(self.graph.to_graph_def(), before)
