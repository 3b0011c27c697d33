"""Rules set a layer's widths or keep it float, from Python and from a recipe."""

import json
import pathlib

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import quantize
from tests.oracles import File, normal, sqnr

X = normal(16, 8)
RULES = [{"pattern": "stem", "weight_bits": 4}, {"pattern": "head", "activation_bits": 16}]


def network():
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(8, "relu", name=name) for name in ("stem", "body", "head")]
    return keras.Sequential([keras.Input((8,), name="x"), *layers], name="net")


def exported(rules, **options):
    return File.export(quantize.prepare(network(), X, rules=rules, effort="fast", **options))


def layers(file):
    return [op for op, code in zip(file.graph.operators, file.ops) if code == "FULLY_CONNECTED"]


def widths(file):
    """Returns each dense layer's types of weights and of results."""
    return [(file.types[op.inputs[1]], file.types[op.outputs[0]]) for op in layers(file)]


class RulesTest(tf.test.TestCase, parameterized.TestCase):
    def recipe(self, content):
        path = pathlib.Path(self.get_temp_dir(), "my récipe.json")
        path.write_bytes(content)
        return path

    def test_set_the_widths_of_their_layers_alone(self):
        file = exported(RULES)
        self.assertEqual(widths(file), [("INT4", "INT8"), ("INT8", "INT8"), ("INT8", "INT16")])
        self.assertGreater(sqnr(network()(X), file(X)), 15)

    def test_the_first_match_wins(self):
        file = exported(
            [("body", {"weight_bits": 8}), ("stem", "float"), (".", {"weight_bits": 4})]
        )
        self.assertEqual([weights for weights, _ in widths(file)], ["FLOAT32", "INT8", "INT4"])

    def test_what_a_rule_leaves_out_stays_as_for_the_model(self):
        file = exported([quantize.Rule("body", per_channel=False)], weight_bits=4)
        self.assertEqual({weights for weights, _ in widths(file)}, {"INT4"})
        scales = [file.graph.tensors[op.inputs[1]].quantization.scale for op in layers(file)]
        self.assertEqual(list(map(np.size, scales)), [8, 1, 8])

    @parameterized.parameters(
        ([{"pattern": "haed"}], "'haed' matches no layer.*'head'"),
        ([{"pattern": "("}], "not a regular expression"),
        ([{"pattern": "head", "weight_bits": 9}], "weight_bits is 9"),
        ([{"pattern": "head", "activation_bits": 4}], "activation_bits is 4"),
        ([{"pattern": "head", "weigth_bits": 4}], "weigth_bits.*weight_bits"),
        (["head"], "not a rule"),
    )
    def test_mistakes_are_named(self, rules, message):
        with self.assertRaisesRegex(quantize.QuantizeError, message):
            exported(rules)

    @parameterized.parameters(
        ("\r\n", "utf-8"), ("\r", "utf-8"), ("\n", "utf-8-sig"), ("\r\n", "utf-16")
    )
    def test_a_recipe_as_editors_save_it(self, line_end, encoding):
        text = json.dumps({"rules": RULES}, indent=2).replace("\n", line_end)
        rules = quantize.load_recipe(self.recipe(text.encode(encoding)))
        self.assertEqual(rules, tuple(quantize.Rule(**rule) for rule in RULES))

    def test_a_saved_recipe_gives_the_same_file(self):
        path = self.recipe(b"")
        quantize.save_recipe(RULES, path)
        self.assertEqual(exported(str(path)).content, exported(RULES).content)

    @parameterized.parameters(b"", b'{"rules": [', b'{"version": 2, "rules": []}', b"7", b"\xff")
    def test_a_bad_recipe_is_named(self, content):
        with self.assertRaisesRegex(quantize.QuantizeError, "my récipe.json"):
            exported(self.recipe(content))

    def test_a_missing_recipe(self):
        with self.assertRaises(FileNotFoundError):
            exported(pathlib.Path(self.get_temp_dir(), "none.json"))
