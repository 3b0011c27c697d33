"""The rewrite driver, and transforms that users write with it."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

import graph_transforms as gt
from graph_transforms import registry
from tests.graph_transforms import support
from tests.graph_transforms.support import build, ops, ours, run


@gt.rule(gt.Pattern("Neg", gt.Pattern("Neg", "x")))
def double_negation(graph, match):
    return match["x"]


def retype(old, new):
    def action(graph, match):
        return graph.add(new, "new", [match["x"]], T=tf.float32).output()

    return gt.Rule(f"{old}_to_{new}", gt.Pattern(old, "x"), action)


def chain(op, length):
    graph = gt.Graph()
    value = graph.add("Placeholder", "x", dtype=tf.float32).output()
    for _ in range(length):
        value = graph.add(op, "n", [value], T=tf.float32).output()
    graph.set_outputs([value])
    return graph


class RewritingTest(support.TransformTest):
    def test_reaches_a_fixed_point_on_a_deep_graph(self):
        graph = chain("Neg", 5001)
        name = graph.outputs[0].name
        report = gt.rewrite(graph, [double_negation])
        self.assertEqual([node.op for node in graph], ["Placeholder", "Neg"])
        self.assertEqual(graph.outputs[0].name, name)
        self.assertLen(report.applied, 2500)

    def test_output_that_becomes_the_input_keeps_both_names(self):
        graph = gt.Graph(build(lambda x: tf.negative(-x, name="y")), ["y"])
        gt.rewrite(graph, [double_negation])
        self.assertEqual({n.name: n.op for n in graph}, {"x": "Placeholder", "y": "Identity"})

    def test_protects_inner_values_and_says_why(self):
        graph = gt.Graph(
            build(lambda x: tf.negative(tf.negative(x, name="a"), name="y")), ["y", "a"]
        )
        report = gt.rewrite(graph, [double_negation])
        self.assertEqual(report.lines(), ["double_negation left y: a:0 is also read elsewhere"])

    def test_control_edges_survive(self):
        def function(x):
            with tf.control_dependencies(
                [tf.raw_ops.Assert(condition=x > 0, data=[x], name="check")]
            ):
                inner = -x
            return tf.exp(-inner, name="y")

        graph = gt.Graph(build(function, ()), ["y"])
        gt.rewrite(graph, [double_negation])
        self.assertEqual(gt.nodes_by_name(graph.to_graph_def())["y"].input, ["x", "^check"])

    def test_names_rules_that_undo_each_other(self):
        with self.assertRaisesRegex(gt.GraphError, "Cos_to_Sin, Sin_to_Cos never settle"):
            gt.rewrite(chain("Sin", 3), [retype("Sin", "Cos"), retype("Cos", "Sin")])

    def test_names_a_rule_that_makes_a_cycle(self):
        @gt.rule(gt.Pattern("Sin"))
        def knot(graph, match):
            match.root.node.become("Cos", graph.outputs, T=tf.float32)
            return match.root

        with self.assertRaisesRegex(gt.GraphError, "knot broke the graph.*cycle"):
            gt.rewrite(chain("Sin", 2), [knot])

    def test_state_edges_live_only_with_their_state(self):
        def function(x):
            used, unused = (support.v1.placeholder(tf.float32, name=n) for n in ("used", "unused"))
            tf.sin(used, name="next_used")
            tf.cos(unused, name="next_unused")
            return tf.add(x, used, name="y")

        graph = gt.Graph(build(function), ["y"])
        states = {graph.node(n): graph.value(f"next_{n}") for n in ("used", "unused")}
        gt.rewrite(graph, [retype("Sin", "Tan")], states=states)
        self.assertCountEqual(graph.nodes, ["x", "used", "next_used", "y"])
        self.assertEqual({k.name: v.node.op for k, v in states.items()}, {"used": "Tan"})
        recipe = "remove_unused_nodes(state=used, state_source=next_used)"
        self.assertCountEqual(gt.nodes_by_name(ours(build(function), recipe)), graph.nodes)

    def test_own_transform_gets_typed_parameters(self):
        @gt.register
        def scale_outputs(graph, context, factor: float, skip: Sequence[str] = ()):
            self.assertEqual(context.parameters, {"factor": 2.5, "skip": ["a", "b"]})
            for value in graph.outputs:
                factor_value = graph.add_constant("factor", np.float32(factor))
                value.node.become("Mul", [value.node.inputs[0], factor_value], T=tf.float32)

        self.addCleanup(registry.TRANSFORMS.pop, "scale_outputs")
        result = ours(build(tf.exp, ()), "scale_outputs(factor=2.5, skip=a, skip=b)")
        self.assertEqual(run(result, {"x": 0})[0], 2.5)

    def test_matches_on_a_graph_def(self):
        graph_def = build(lambda x: tf.exp(tf.negative(tf.negative(-x))))
        pattern = gt.Pattern("Neg|Abs", gt.Pattern("Neg", gt.Pattern("*", name="x")))
        self.assertLen(gt.find_matches(graph_def, pattern), 1)
        self.assertEqual(ops(gt.replace_matches(graph_def, pattern, lambda _, m: m["x"]))["Neg"], 1)
