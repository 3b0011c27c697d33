"""The first few random graphs. `python -m tests.quantize.targets.fuzzing 2000` runs them all."""

import pytest
import tensorflow as tf
from absl.testing import parameterized

from tests.quantize.targets import fuzzing


class FuzzingTest(tf.test.TestCase, parameterized.TestCase):
    @parameterized.parameters(range(45))
    def test_seed(self, seed):
        fuzzing.convert(seed, on_wheels=False)

    @pytest.mark.slow
    def test_most_graphs_are_written(self):
        outcomes = list(map(fuzzing.convert, range(45, 145)))
        self.assertGreater(outcomes.count("written"), 70)

    @parameterized.named_parameters(("overwritten_alias", 1422), ("five_axes", 1902))
    @pytest.mark.slow
    def test_defect_of_built_in_kernels(self, seed):
        self.assertEqual(fuzzing.convert(seed), "written")
