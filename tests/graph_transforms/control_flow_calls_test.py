"""Inlining, against TensorFlow running the original graph."""

from unittest import mock

import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from tensorflow.python.framework import function
from tensorflow.python.ops import control_flow_util

from graph_transforms.control_flow import calls, inline_calls
from graph_transforms.errors import GraphError
from graph_transforms.graph import Graph, GraphDef

tf1 = tf.compat.v1
X = np.array([1.0, -2.0, 3.0], np.float32)


def run(graph_def, outputs, feeds):
    with tf.Graph().as_default(), tf1.Session() as session:
        tf.import_graph_def(graph_def, name="")
        return session.run(outputs, feeds)


def control_flow_version(version):
    """Builds Switch and Enter nodes for version 1, and If and While for version 2."""
    return mock.patch.object(control_flow_util, "ENABLE_CONTROL_FLOW_V2", version == 2)


def call_chain(depth, width=1, last=None):
    """Returns a graph whose function i calls function i + 1, `width` times over."""
    graph_def = GraphDef()
    graph_def.node.add(name="x", op="Placeholder").attr["dtype"].type = 1
    graph_def.node.add(name="y", op="f0", input=["x"])
    for level in range(depth):
        proto = graph_def.library.function.add()
        proto.signature.name = f"f{level}"
        proto.signature.input_arg.add(name="x", type=1)
        proto.signature.output_arg.add(name="y", type=1)
        op = f"f{level + 1}" if level + 1 < depth else last or "Neg"
        source = "x"
        for index in range(width):
            node = proto.node_def.add(name=f"n{index}", op=op, input=[source])
            if op == "Neg":
                node.attr["T"].type = 1
            source = f"n{index}:y:0"
        proto.ret["y"] = source
    return graph_def


class InlineCallsTest(tf.test.TestCase, parameterized.TestCase):
    def check(self, build, feeds=None):
        with tf.Graph().as_default() as source:
            x = tf1.placeholder(tf.float32, [3], "x")
            outputs = [tensor.name for tensor in tf.nest.flatten(build(x))]
        graph = Graph(source.as_graph_def(), outputs)
        inline_calls(graph)
        self.assertEmpty([node for node in graph if "Call" in node.op])
        self.assertEqual([value.name for value in graph.outputs], outputs)
        feeds = {"x:0": X, **(feeds or {})}
        self.assertAllClose(
            run(graph.to_graph_def(), outputs, feeds), run(source.as_graph_def(), outputs, feeds)
        )
        return graph

    @parameterized.parameters(False, True)
    def test_nested_calls_with_several_outputs(self, jit_compile):
        @tf.function(jit_compile=jit_compile)
        def inner(x):
            values, indices = tf.math.top_k(x, 2, name="best")
            return tf.unstack(values)[1], indices

        outer = tf.function(lambda x: (*inner(x * 2), inner(-x)[0], x))
        graph = self.check(outer)
        self.assertIn("PartitionedCall/PartitionedCall/best", graph.nodes)
        self.assertEmpty(graph.library.function)

    def test_direct_call(self):
        square = function.Defun(tf.float32, func_name="square")(lambda x: x * x)
        graph = self.check(lambda x: square(square(x)) + 1)
        self.assertEmpty(graph.library.function)

    def test_side_effects_keep_their_order(self):
        def build(x):
            variable = tf.Variable(tf.zeros([3]))
            double = tf.function(lambda: variable.assign(variable * 2))

            @tf.function
            def add(x):
                variable.assign_add(x)
                return x

            @tf.function
            def steps(x):
                variable.assign(x)
                double()
                add(x)
                double()
                return variable.read_value()

            return steps(x)

        graph = self.check(build)
        graph.prune()
        self.assertAllClose(run(graph.to_graph_def(), graph.outputs[0].name, {"x:0": X}), 6 * X)

    @parameterized.parameters(False, True)
    def test_call_among_switches_and_frames(self, flag):
        shifted = tf.function(lambda x: (x + 1, x * 0.5))

        def build(x):
            chosen = tf.cond(tf1.placeholder(tf.bool, [], "p"), lambda: shifted(x)[1], lambda: x)
            return tf.while_loop(lambda x: x[0] < 5, lambda x: [shifted(x)[0]], [chosen])

        with control_flow_version(1):
            self.check(build, {"p:0": flag})

    def test_functions_of_a_loop_stay(self):
        step = tf.function(lambda x: x + 1)
        loop = tf.function(lambda x: tf.while_loop(lambda x: x[0] < 5, lambda x: [step(x)], [x]))
        self.assertLen(self.check(loop).library.function, 3)

    def test_deepest_nesting(self):
        graph = Graph(call_chain(calls.MAX_NESTING), ["y"])
        inline_calls(graph)
        self.assertAllEqual(run(graph.to_graph_def(), "y:0", {"x:0": X}), -X)

    @parameterized.parameters(
        ({"depth": 3, "last": "f1"}, "calls itself"),
        ({"depth": 2000}, "nested more than 100"),
        ({"depth": 60, "width": 2}, "more than 5,000,000 nodes"),
    )
    def test_refusals(self, shape, message):
        with self.assertRaisesRegex(GraphError, message):
            inline_calls(Graph(call_chain(**shape), ["y"]))

    def test_missing_function(self):
        graph_def = tf.function(lambda: tf.function(lambda: tf.ones([]))()).get_concrete_function()
        graph_def = graph_def.graph.as_graph_def()
        graph_def.ClearField("library")
        with self.assertRaisesRegex(GraphError, "library lacks"):
            inline_calls(Graph(graph_def))
