"""The recipe grammar, and what TransformGraph checks and promises."""

import string

import hypothesis
import tensorflow as tf
from absl.testing import parameterized
from hypothesis import strategies

import graph_transforms as gt
from graph_transforms import recipes, registry
from tests.graph_transforms import support
from tests.graph_transforms.support import build, ops, ours

SETTINGS = hypothesis.settings(derandomize=True, deadline=None, database=None, max_examples=100)
WORDS = strategies.text(string.ascii_letters + "_", min_size=1, max_size=5)
VALUES = strategies.lists(
    strategies.text(strategies.characters(exclude_characters='"'), max_size=5),
    min_size=1,
    max_size=2,
)
STEPS = strategies.lists(
    strategies.tuples(WORDS, strategies.dictionaries(WORDS, VALUES, max_size=2)), max_size=3
)


@SETTINGS
@hypothesis.given(STEPS, strategies.sampled_from([" ", "\r\n", "\t", " \\\n"]))
def test_written_recipes_read_back(steps, space):
    def arguments(parameters):
        return f",{space}".join(f'{k}="{v}"' for k, values in parameters.items() for v in values)

    assert recipes.parse_recipe(space.join(f"{n}({arguments(p)})" for n, p in steps)) == steps


@SETTINGS
@hypothesis.given(strategies.text('ab=(),"\\ \n-é', max_size=20))
def test_any_text_parses_or_is_explained(text):
    try:
        assert all(step.name in text for step in recipes.parse_recipe(text))
    except gt.GraphError as error:
        assert "expected" in str(error)


class RecipesTest(support.TransformTest, parameterized.TestCase):
    @parameterized.parameters(
        ("fold_constant", "Did you mean 'fold_constants'"),
        ("quantize_weights(minimum_sise=1)", "Did you mean 'minimum_size'"),
        ("quantize_weights(minimum_size=big)", "must be an integer"),
        ("remove_device(ignore_errors=maybe)", "true or false"),
        ("remove_nodes", "needs the parameter op"),
        ("round_weights(num_steps=1, num_steps=2)", "once"),
        ('strip_unused_nodes(shape="1,x")', "a shape"),
        ("strip_unused_nodes(type=decimal)", "a type"),
        ("remove_nodes(op=Identity", "found the end"),
        ("fuse_remote_graph", "TensorFlow 2 removed"),
        ("place_remote_graph_arguments", "TensorFlow 2 removed"),
        ("rewrite_quantized_stripped_model_for_hexagon(input_shape0=1)", "Hexagon"),
    )
    def test_mistakes_are_found_before_any_work(self, recipe, message):
        with self.assertRaisesRegex(gt.GraphError, message):
            ours(build(tf.exp), f"rename_node(old_node_name=missing, new_node_name=z) {recipe}")

    def test_wrong_ends(self):
        graph_def = build(lambda x: tf.exp(x, name="softmax"))
        with self.assertRaisesRegex(gt.GraphError, "Did you mean 'softmax'"):
            ours(graph_def, "remove_device", outputs=["sofmax"])
        with self.assertRaisesRegex(gt.GraphError, "no tensor 'y:1'"):
            ours(graph_def, "remove_device", outputs=["y:1"])
        with self.assertRaisesRegex(gt.GraphError, "strip_unused_nodes: No outputs"):
            ours(graph_def, "strip_unused_nodes", outputs=[])

    def test_output_may_be_named_by_the_recipe(self):
        recipe = "fold_constants rename_node(old_node_name=y, new_node_name=z) strip_unused_nodes"
        self.assertIn("z", gt.nodes_by_name(ours(build(tf.exp), recipe, outputs=["z"])))

    def test_ignore_errors_undoes_a_partial_edit(self):
        @gt.register
        def fail_late(graph, context):
            graph.node("y").set_attr("T", tf.int32)
            graph.node("y").set_inputs([graph.value("x")])
            raise gt.GraphError("late")

        self.addCleanup(registry.TRANSFORMS.pop, "fail_late")
        graph_def = build(tf.exp)
        with self.assertLogs("graph_transforms", "WARNING"):
            self.assertSameGraph(graph_def, ours(graph_def, "fail_late(ignore_errors=true)"))

    def test_input_is_unchanged_and_versions_stay(self):
        graph_def = build(lambda x: support.batch_norm(support.conv(x)))
        before = graph_def.SerializeToString(deterministic=True)
        result = ours(graph_def, "optimize_for_inference quantize_weights(minimum_size=1)")
        self.assertEqual(graph_def.SerializeToString(deterministic=True), before)
        self.assertEqual(result.versions, graph_def.versions)

    def test_unregistered_ops_pass_through(self):
        graph_def = build(lambda x: tf.raw_ops.Shape(input=tf.sin(tf.identity(x) + tf.exp(1.0))))
        graph_def = ours(graph_def, "rename_op(old_op_name=Sin, new_op_name=Mine)")
        recipe = (
            "add_default_attributes propagate_data_types optimize_for_inference obfuscate_names"
        )
        result = ops(ours(graph_def, recipe))
        self.assertEqual((result["Mine"], result["Exp"]), (1, 0))
