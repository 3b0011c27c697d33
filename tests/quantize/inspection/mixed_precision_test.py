import os
import pathlib

import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import quantize
from tests import oracles
from tests.quantize.inspection_helpers import (
    blobs,
    classifier,
    convert,
    converted,
    scratch,
)


def choose(model, **keywords):
    """Returns the file that the chosen rules give, once they have been through a recipe."""
    recipe = scratch("recipe.json")
    quantize.save_recipe(quantize.choose_widths(model, blobs(), effort="fast", **keywords), recipe)
    return convert(model, rules=recipe)[1]


def outputs(path, x):
    return oracles.File(pathlib.Path(path).read_bytes())(x)[0]


def widths(path):
    return [layer.width for layer in quantize.inspect(path).layers if layer.weight_bits]


class ChooseWidthsTest(tf.test.TestCase, parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.model, _, self.narrow = converted(4)
        self.least, self.most = (os.path.getsize(converted(bits)[2]) for bits in (4, 8))
        self.x, self.y = blobs()
        self.wanted = self.model(self.x).numpy()

    def test_size_budget(self):
        budget = (self.least + self.most) // 2
        path = choose(self.model, max_bytes=budget)
        self.assertBetween(os.path.getsize(path), self.least + 1, budget)
        before, after = (oracles.sqnr(self.wanted, outputs(p, self.x)) for p in (self.narrow, path))
        self.assertGreater(after, before + 3)

    def test_ends_of_the_budget(self):
        self.assertEqual(widths(choose(self.model, max_bytes=self.least)), ["W4A8"] * 4)
        self.assertEqual(widths(choose(self.model, max_bytes=self.most + 64)), ["W8A8"] * 4)

    def test_bytes_go_to_the_layer_that_needs_them(self):
        model = classifier()
        # Large weights from a unit that is always zero set every channel's scale.
        first, second = model.get_layer("first"), model.get_layer("second")
        first.bias.assign(np.r_[-100, first.bias[1:]])
        second.kernel.assign(np.r_[np.full((1, 64), 3), second.kernel[1:]])
        least = os.path.getsize(convert(model, weight_bits=4)[1])
        path = choose(model, max_bytes=least + 48 * 64 // 2 + 100)
        self.assertEqual(widths(path), ["W4A8", "W8A8", "W4A8", "W4A8"])

    def test_changed_share_on_other_samples(self):
        x = blobs(600, seed=2)[0]
        wanted = self.model(x).numpy().argmax(1)
        limit = np.mean(outputs(self.narrow, x).argmax(1) != wanted) * 0.6
        path = choose(self.model, max_changed=limit, validation_data=x)
        self.assertLessEqual(np.mean(outputs(path, x).argmax(1) != wanted), limit)
        self.assertLess(os.path.getsize(path), self.most)

    def test_widens_activations_where_weights_are_not_enough(self):
        floor = oracles.sqnr(self.wanted, outputs(converted(8)[2], self.x)) + 2
        path = choose(self.model, min_sqnr=floor, validation_data=self.x)
        self.assertGreater(oracles.sqnr(self.wanted, outputs(path, self.x)), floor - 0.5)
        self.assertIn("W8A16", widths(path))

    def test_keeps_the_users_rules(self):
        path = choose(self.model, max_bytes=self.most, rules={"first": {"weight_bits": 4}})
        self.assertEqual(widths(path), ["W4A8", "W8A8", "W8A8", "W8A8"])

    def test_impossible_size(self):
        with self.assertRaisesRegex(quantize.QuantizeError, f"1,000 bytes.* has {self.least:,}"):
            choose(self.model, max_bytes=1000)

    @parameterized.parameters(
        ({"min_accuracy": 1}, r"not even .* Top-1 is \d+\.\d+%"),
        ({"min_sqnr": 28, "max_bytes": 12_500}, r"both limits.* SQNR is \d+\.\d dB"),
        ({"min_accuracy": 90}, "a share from 0 to 1"),
        ({}, "Give a limit"),
    )
    def test_refusals(self, limits, message):
        with self.assertRaisesRegex(quantize.QuantizeError, message):
            choose(self.model, **limits)
