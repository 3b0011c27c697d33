"""The helpers on plain GraphDefs, and the graph view's own bookkeeping."""

import hypothesis
import numpy as np
import tensorflow as tf
from hypothesis import strategies

import graph_transforms as gt
from graph_transforms import editing, rewriting
from tests.graph_transforms import support
from tests.graph_transforms.support import build, ours, run, v1


def nodes(**inputs):
    return v1.GraphDef(node=[{"name": k, "op": "Mine", "input": v} for k, v in inputs.items()])


@hypothesis.settings(derandomize=True, deadline=None, database=None, max_examples=60)
@hypothesis.given(
    strategies.lists(strategies.tuples(*[strategies.integers(0, 99)] * 3), max_size=30)
)
def test_edits_keep_use_lists_right(edits):
    graph = gt.Graph()
    root = graph.add("Placeholder", "x")
    for kind, i, j in edits:
        order = graph.sorted_nodes()
        early, late = (order[k] for k in sorted((i % len(order), j % len(order))))
        if kind % 5 < 2:
            graph.add("Add", "n", [early.output(), late.output()])
        elif kind % 5 == 2:
            late.add_control_inputs([early])
        elif kind % 5 == 3 and late is not root:
            editing.bypass(graph, late)
        else:
            graph.discard([late])
    rewriting.check_invariants(graph)

    def links(view):
        return {
            node.name: (
                sorted((use.node.name, use.slot) for use in node.output().uses),
                sorted(user.name for user in node.control_users),
            )
            for node in view
        }

    assert links(graph) == links(gt.Graph(graph.to_graph_def())) == links(graph.copy())


class GraphDefsTest(support.TransformTest):
    def test_names(self):
        self.assertEqual([gt.canonical_input(n) for n in ("a", "a:2", "^a")], ["a:0", "a:2", "^a"])
        self.assertEqual(gt.parse_shape("-1, 28,?"), (None, 28, None))
        consumers = gt.consumers_by_name(nodes(a=[], b=["a", "a:1"], c=["^a"]))
        self.assertEqual([node.name for node in consumers["a"]], ["b", "c"])

    def test_attributes_and_hash(self):
        first, second = (v1.NodeDef(name="n", op="Const", input=[text]) for text in ("a", "a:0"))
        for node in (first, second):
            gt.set_attr(node, "dtype", tf.int32)
        gt.set_attr(first, "value", np.int32([1, 2]))
        gt.copy_attr(first, "value", second)
        self.assertAllEqual(gt.get_attr(second, "value"), [1, 2])
        self.assertEqual(gt.hash_node(first), gt.hash_node(second))
        gt.set_attr(second, "value", np.int32([[1, 2]]))
        self.assertNotEqual(gt.hash_node(first), gt.hash_node(second))

    def test_rename_inputs(self):
        graph_def = nodes(p=["a", "a:1", "b:2", "^b"], q=["a"])
        result = gt.rename_inputs(graph_def, {"a": "b:1", "b:*": "c"}, skip=["q"])
        self.assertEqual([list(n.input) for n in result.node], [["c:1", "a:1", "c:2", "^c"], ["a"]])
        with self.assertRaisesRegex(gt.GraphError, "cycle"):
            gt.rename_inputs(graph_def, {"a": "b", "b": "a"})

    def test_invalid_graphs(self):
        filtered = gt.filter_nodes(nodes(a=[], b=["a:1"]), lambda node: node.name != "a")
        self.assertEqual(gt.find_invalid_inputs(filtered), [("b", "a:1")])
        for graph_def, message in ((filtered, "lacks"), (nodes(a=["b"], b=["a"]), "cycle")):
            with self.assertRaisesRegex(gt.GraphError, message):
                gt.validate(graph_def)

    def test_sorts_a_loop(self):
        graph_def = build(
            lambda x: tf.while_loop(lambda i: i < 9, lambda i: [i * 2], [x])[0],
            (),
            v1_control_flow=True,
        )
        graph_def.node.reverse()
        seen = set()
        for node in gt.sort_by_execution_order(graph_def).node:
            late = {gt.parse_input(text)[0] for text in node.input} - seen
            self.assertLen(late, int(node.op == "Merge"))
            seen.add(node.name)

    def test_types_come_from_op_definitions(self):
        raw = tf.raw_ops

        def function(x):
            parts = raw.Size(input=x), raw.Shape(input=x, out_type=tf.int64), tf.nn.top_k(x)
            return parts and tf.where(raw.IsNan(x=x))

        graph_def = build(function)
        del gt.nodes_by_name(graph_def)["IsNan"].attr["T"]
        result = ours(graph_def, "propagate_data_types")
        types = {node.op: gt.get_attr(node, "_output_types") for node in result.node}
        self.assertEqual(
            [types[op] for op in ("Size", "Shape", "IsNan", "Where", "TopKV2")],
            [[tf.int32], [tf.int64], [tf.bool], [tf.int64], [tf.float32, tf.int32]],
        )
        self.assertEqual(
            gt.node_types(gt.nodes_by_name(result)["IsNan"]), ([tf.float32], [tf.bool])
        )
        gt.set_attr(gt.nodes_by_name(graph_def)["y"], "T", tf.float32)
        with self.assertRaisesRegex(gt.GraphError, "needs float32, but Where:0 is int64"):
            ours(graph_def, "propagate_data_types")

    def test_colocation_follows_renames_and_removals(self):
        def function(x):
            hidden = tf.identity(x, name="hidden")
            with v1.colocate_with(hidden):
                return tf.exp(hidden)

        for recipe in ("obfuscate_names", "remove_nodes(op=Identity)"):
            self.assertEqual(run(ours(build(function, ()), recipe), {"x": 0})[0], 1)
