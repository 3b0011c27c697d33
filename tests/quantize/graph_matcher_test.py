"""contrib's matcher, as scripts call it."""

import tensorflow.compat.v1 as tf

from quantize import graph_matcher
from quantize.graph_matcher import GraphMatcher, OneofPattern, OpTypePattern


class GraphMatcherTest(tf.test.TestCase):
    def setUp(self):
        super().setUp()
        self.graph = self.enterContext(tf.Graph().as_default())
        self.x = tf.placeholder(tf.float32, [2, 2])

    def test_order_of_inputs(self):
        relu = tf.nn.relu(self.x)
        y = tf.concat([self.x, relu], 0)
        inner = OpTypePattern("Relu|Relu6", name="activation")
        inputs = ["Const", inner, "*"]
        self.assertIsNone(GraphMatcher(OpTypePattern("ConcatV2", inputs=inputs)).match_op(y.op))
        root = OpTypePattern("ConcatV2", inputs=inputs, ordered_inputs=False)
        (match,) = GraphMatcher(root).match_graph(self.graph)
        self.assertIs(match.get_op(root), y.op)
        self.assertIs(match.get_tensor(inner), relu)
        self.assertIs(match.get_op("activation"), relu.op)

    def test_choices_and_ports(self):
        second = tf.split(self.x, 2)[1]
        tanh, split = OpTypePattern("Tanh"), OpTypePattern("Split")
        matcher = GraphMatcher(OpTypePattern("Neg", inputs=[OneofPattern([tanh, split])]))
        (match,) = matcher.match_ops([(-second).op, (-self.x).op])
        self.assertIs(match.get_tensor(split), second)
        self.assertIsNone(match.get_op(tanh))

    def test_sees_the_callers_edits_between_matches(self):
        first = -self.x
        second = -first
        pattern = graph_matcher.OpTypePattern("Neg", inputs=["Placeholder|Neg"])
        found = []
        for match in GraphMatcher(pattern).match_graph(self.graph):
            found.append(match.get_op(pattern))
            second.op._update_input(0, tf.abs(self.x))
        self.assertEqual(found, [first.op])
