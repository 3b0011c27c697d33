"""The consumer map, against what TensorFlow itself says each op reads."""

import tensorflow as tf
from absl.testing import parameterized

from quantize import InputToOps


def in_graph(check):
    with tf.Graph().as_default() as graph:
        check(graph)


def in_function(check):
    def traced():
        check(tf.compat.v1.get_default_graph())

    tf.function(traced, autograph=False).get_concrete_function()


@parameterized.named_parameters(("graph", in_graph), ("function", in_function))
class InputToOpsTest(tf.test.TestCase, parameterized.TestCase):
    def test_keeps_ports_apart(self, run):
        def check(graph):
            first, second = tf.split(tf.ones([4]), 2)
            square, negative = first * first, -second
            with tf.control_dependencies([first.op]):
                tf.constant(1)
            consumers = InputToOps(graph)
            self.assertEqual(consumers.consumers(first), [square.op])
            self.assertEqual(consumers.uses(first), [(square.op, 0), (square.op, 1)])
            self.assertEqual(consumers.consumers(second), [negative.op])
            self.assertEqual(consumers.ConsumerOperations(first.op), {square.op, negative.op})
            self.assertEqual(consumers.ConsumerOperations(square.op), set())

        run(check)

    def test_hides_no_op_for_its_name(self, run):
        def check(graph):
            x = tf.constant(1.0)
            names = ["Const_net/a", "gradients/b", "tower_0/gradients/c"]
            readers = {tf.negative(x, name=name).op for name in names}
            self.assertEqual(InputToOps(graph).ConsumerOperations(x.op), readers)

        run(check)

    def test_follows_new_ops_and_edits(self, run):
        def check(graph):
            x = tf.constant(1.0)
            reader = tf.negative(x)
            consumers = InputToOps(graph)
            uses = consumers.uses(x)
            doubled = x + x
            self.assertEqual(consumers.consumers(x), [reader.op, doubled.op])
            consumers.reroute(uses, doubled)
            self.assertIs(reader.op.inputs[0], doubled)
            self.assertEqual(consumers.consumers(x), [doubled.op])
            self.assertEqual(consumers.consumers(doubled), [reader.op])

        run(check)

    def test_refuses_an_op_of_another_graph(self, run):
        with tf.Graph().as_default():
            stranger = tf.constant(1.0)

        def check(graph):
            tf.constant(1.0)
            with self.assertRaisesRegex(ValueError, "another graph"):
                InputToOps(graph).ConsumerOperations(stranger.op)

        run(check)


class LoopTest(tf.test.TestCase):
    def test_sees_a_back_edge_that_is_added_later(self):
        tf.compat.v1.disable_control_flow_v2()
        self.addCleanup(tf.compat.v1.enable_control_flow_v2)
        with tf.Graph().as_default() as graph:
            consumers = InputToOps(graph)

            def body(i):
                consumers.consumers(i)
                return (i + 1,)

            tf.while_loop(lambda i: i < 3, body, (0,))
        for op in graph.get_operations():
            expected = {reader for y in op.outputs for reader in y.consumers()}
            self.assertEqual(consumers.ConsumerOperations(op), expected)
