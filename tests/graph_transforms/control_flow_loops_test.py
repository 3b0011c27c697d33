"""Unrolling, against TensorFlow running the original graph."""

import collections
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized
from tensorflow.python.framework import convert_to_constants

from graph_transforms import cutting
from graph_transforms.control_flow import inline_calls, unroll_loops, unrolling
from graph_transforms.errors import GraphError
from graph_transforms.graph import Graph, GraphDef
from tests.graph_transforms.control_flow_branches_test import MODELS
from tests.graph_transforms.control_flow_calls_test import control_flow_version, run

tf1 = tf.compat.v1
STEPS = 5
SEQUENCES = np.random.default_rng(0).normal(size=(2, STEPS, 3)).astype(np.float32)
SEQUENCES[0, 3:] = 0


def op_counts(graph):
    return collections.Counter(node.op for node in graph)


def leftovers(graph):
    marks = ("While", "Enter", "Switch", "Merge", "TensorList", "TensorArray", "Call")
    return [node for node in graph if any(mark in node.op for mark in marks)]


def repeat(count, step, value):
    return tf.while_loop(lambda i, x: i < count, lambda i, x: (i + 1, step(i, x)), (0, value))[1]


def time_major(x):
    return tf.transpose(x, [1, 0, 2])


def mapped(x):
    return tf.map_fn(tf.tanh, time_major(x))


def scanned(x):
    return tf.scan(lambda total, row: total * 0.5 + row, time_major(x), reverse=True)


def nested(x):
    return repeat(3, lambda i, x: repeat(i + 1, lambda j, x: x * 0.5 + tf.cast(j, "float32"), x), x)


def nested_maps(x):
    return tf.map_fn(lambda rows: tf.map_fn(tf.sin, tf.transpose(rows)), time_major(x))


def one_after_another(x):
    return tf.map_fn(tf.cos, mapped(x) + 1)


def length_behind_a_reshape(x):
    target = tf.gather(tf.shape(x), [0, 1, 2])
    return mapped(tf.raw_ops.Reshape(tensor=x, shape=target))


def never_runs(x):
    return repeat(0, lambda i, x: x + 1, x)


def counted_by_shape(x):
    def step(i, total):
        return i + 1, total + x[:, i]

    return tf.while_loop(lambda i, _: i < tf.shape(x)[1], step, (0, x[:, 0]))[1]


def float_counter(x):
    return tf.while_loop(lambda t, x: t < 1.0, lambda t, x: (t + 0.25, x * t + 1), (0.0, x))[1]


def branch_on_counter(x):
    return repeat(4, lambda i, x: tf.cond(tf.equal(i % 2, 0), lambda: x + 1, lambda: x * 2), x)


def growing_array(x):
    array = tf.TensorArray(tf.float32, 0, dynamic_size=True)
    array = repeat(3, lambda i, array: array.write(i, x[:, i]), array)
    return array.concat(), array.size()


def partly_written(x):
    array = tf.TensorArray(tf.float32, 4, element_shape=[3])
    return repeat(2, lambda i, array: array.write(2 * i, x[0, i]), array).stack()


def with_effects(x):
    variable = tf1.Variable(x[0, 0], use_resource=True)

    def step(i, total):
        with tf.control_dependencies([total]):
            update = variable.assign_add(variable.read_value() + 1, read_value=False)
        with tf.control_dependencies([update]):
            return total + variable.read_value()

    with tf.control_dependencies([variable.initializer]):
        total = repeat(3, step, x * 1)
    with tf.control_dependencies([total]):
        return total, variable.read_value()


def branch_on_data(x):
    return repeat(3, lambda i, x: tf.cond(x[0, 0, 0] > 0, lambda: x - 1, lambda: x * -2), x)


def inside_branch(x):
    return tf.cond(x[0, 0, 0] > 0, lambda: repeat(2, lambda i, y: y + 1, 0), lambda: 7)


def map_inside_branch(x):
    return tf.cond(x[0, 0, 0] > 0, lambda: mapped(x)[-1], lambda: x[:, 0])


def open_loop(x):
    return tf.while_loop(lambda x: tf.reduce_max(x) < 9, lambda x: [x + 1], [x])[0]


def over_open_batch(x):
    return tf.map_fn(tf.tanh, x)


def open_inside_fixed(x):
    return repeat(2, lambda i, x: open_loop(x) - 3, x)


class Cell:
    state_size = output_size = 4

    def zero_state(self, batch_size, dtype):
        return tf.zeros([batch_size, 4], dtype)

    def __call__(self, x, state):
        state = tf.tanh(tf.concat([x, state], 1) @ tf1.get_variable("kernel", [7, 4]))
        return state, state


class LoopsTest(tf.test.TestCase, parameterized.TestCase):
    def build(self, function, version):
        with control_flow_version(version), tf.Graph().as_default() as source:
            results = function(tf1.placeholder(tf.float32, [None, STEPS, 3], "x"))
            outputs = [tf.identity(tensor).name for tensor in tf.nest.flatten(results)]
        graph = Graph(source.as_graph_def(), outputs)
        graph.prune(keep=[graph.node("x")])
        return graph

    def check(self, graph):
        outputs, original = [value.name for value in graph.outputs], graph.to_graph_def()
        unroll_loops(graph)
        for x in (SEQUENCES, -SEQUENCES[:1]):
            expected = run(original, outputs, {"x:0": x})
            for got, wanted in zip(run(graph.to_graph_def(), outputs, {"x:0": x}), expected):
                self.assertAllClose(got, wanted, atol=1e-5)
        return graph

    @parameterized.product(
        function=[
            *(mapped, scanned, nested, nested_maps, one_after_another, never_runs),
            *(counted_by_shape, float_counter, branch_on_counter, growing_array, partly_written),
            *(with_effects, length_behind_a_reshape),
        ],
        version=[1, 2],
    )
    def test_fixed_loops_go(self, function, version):
        graph = self.check(self.build(function, version))
        self.assertEmpty(leftovers(graph))
        self.assertEmpty(graph.library.function)

    @parameterized.product(
        function=[branch_on_data, inside_branch, map_inside_branch], version=[1, 2]
    )
    def test_among_open_branches(self, function, version):
        self.assertNotIn("Enter", op_counts(self.check(self.build(function, version))))

    @parameterized.product(function=[open_loop, over_open_batch], version=[1, 2])
    def test_open_loops_stay(self, function, version):
        graph = self.build(function, version)
        before = graph.to_graph_def()
        unroll_loops(graph)
        self.assertEqual(graph.to_graph_def(), before)

    @parameterized.parameters((1, "LoopCond"), (2, "StatelessWhile"))
    def test_open_loop_inside_a_fixed_one(self, version, op):
        self.assertEqual(op_counts(self.check(self.build(open_inside_fixed, version)))[op], 2)

    @parameterized.parameters(1, 2)
    def test_each_step_draws_its_own_random_numbers(self, version):
        def noisy(x):
            return repeat(3, lambda i, x: x + tf.random.uniform([]), x)

        graph = self.build(noisy, version)
        unroll_loops(graph)
        self.assertEqual(op_counts(graph)["RandomUniform"], 3)

    @parameterized.parameters(1, 2)
    def test_limits(self, version):
        def flat(count):
            return self.build(lambda x: repeat(count, lambda i, x: x + 1, x), version)

        unroll_loops(flat(20), limit=20)
        with self.assertRaisesRegex(GraphError, "more than 20 times"):
            unroll_loops(flat(21), limit=20)
        with self.assertRaisesRegex(GraphError, "more than 4,096 times"):
            unroll_loops(flat(10**9))

    def test_nested_loops_share_one_limit(self):
        def model(x):
            return repeat(30, lambda i, x: repeat(30, lambda j, x: x + 1, x), x)

        graph = self.build(model, 2)
        limit = mock.patch.object(unrolling, "MAX_UNROLLED_NODES", 1000)
        with limit, self.assertRaisesRegex(GraphError, "1,000 nodes"):
            unroll_loops(graph)

    @parameterized.parameters(False, True)
    def test_dynamic_rnn(self, has_lengths):
        def model(x):
            lengths = tf.cast(tf.math.count_nonzero(x[..., 0], 1), tf.int32)
            return tf1.nn.dynamic_rnn(Cell(), x, lengths if has_lengths else None, dtype=tf.float32)

        with control_flow_version(1), tf.Graph().as_default() as source, tf1.Session() as session:
            results = model(tf1.placeholder(tf.float32, [None, STEPS, 3], "x"))
            names = [tf.identity(tensor).op.name for tensor in results]
            session.run(tf1.global_variables_initializer())
            frozen = convert_to_constants.convert_variables_to_constants_from_session_graph(
                session, source.as_graph_def(), names
            )
        graph = self.check(Graph(frozen, names))
        if not has_lengths:  # With lengths, the longest one decides when the loop ends.
            self.assertEmpty(leftovers(graph))

    @parameterized.parameters(("Basic_LSTM_S", 49), ("GRU_S", 25))
    def test_keyword_models(self, name, steps):
        path = MODELS / "arm_kws" / f"{name}.pb"
        if not path.exists():
            self.skipTest("The shared models are absent.")
        original = GraphDef.FromString(path.read_bytes())
        graph = Graph(original, ["labels_softmax"])
        cutting.cut(graph, {"Mfcc": (tf.float32, (1, steps, 10))})
        unroll_loops(graph)
        self.assertEmpty(leftovers(graph))
        feeds = {"Mfcc:0": np.random.default_rng(0).normal(size=(1, steps, 10))}
        self.assertAllClose(
            run(graph.to_graph_def(), "labels_softmax:0", feeds),
            run(original, "labels_softmax:0", feeds),
        )


RECURRENT = {
    "lstm": lambda layers: [layers.LSTM(4)],
    "backward_gru": lambda layers: [layers.GRU(4, go_backwards=True, return_sequences=True)],
    "stacked": lambda layers: [layers.SimpleRNN(4, return_sequences=True), layers.GRU(2)],
    "bidirectional": lambda layers: [layers.Bidirectional(layers.LSTM(2, return_sequences=True))],
    "masked": lambda layers: [layers.Masking(), layers.LSTM(2, return_sequences=True)],
}


class KerasTest(tf.test.TestCase, parameterized.TestCase):
    def unrolled(self, function):
        """Returns the unrolled graph of a function that reads its weights through handles."""
        concrete = tf.function(function, autograph=False).get_concrete_function(
            tf.TensorSpec([None, STEPS, 3], name="x")
        )
        graph = Graph(concrete.graph.as_graph_def(), [concrete.outputs[0].name])
        inline_calls(graph)
        graph.prune()
        unroll_loops(graph)
        self.assertEmpty(leftovers(graph))
        wrapped = tf1.wrap_function(lambda: tf.import_graph_def(graph.to_graph_def(), name=""), [])
        handles = {inner.name: outer for outer, inner in concrete.graph.captures}
        feeds = {"x:0": tf.constant(SEQUENCES), **handles}
        call = wrapped.prune(list(feeds), graph.outputs[0].name)
        self.assertAllClose(call(*feeds.values()), concrete(SEQUENCES), atol=1e-5)
        return graph

    @parameterized.product(kind=list(RECURRENT), package=["keras", "tf_keras"])
    def test_layers(self, kind, package):
        library = pytest.importorskip(package)
        model = library.Sequential([library.Input((STEPS, 3)), *RECURRENT[kind](library.layers)])
        counts = op_counts(self.unrolled(model))
        self.assertGreater(counts["Unpack"], 0)
        self.assertEqual(counts["Less"], 0)

    def test_only_the_arithmetic_repeats(self):
        layer = keras.layers.LSTM(4, return_sequences=True)
        layer.build((None, STEPS, 3))
        graph = self.unrolled(lambda x: layer(x)[:, -1])
        counts = op_counts(graph)
        self.assertEqual(counts["Unpack"], 1)
        self.assertEmpty(
            [node for node in graph if node.op == "Pack" and node.attr("T").is_floating]
        )
        self.assertEqual(counts["Identity"], 1)
        steps = [node for node in graph if "/step_" in node.name]
        self.assertLen([node for node in steps if node.op == "ReadVariableOp"], 3)
        self.assertEmpty([node for node in steps if node.attr("T", None) == tf.int32])
