"""The training examples run, and their files classify digits that they have not seen."""

import os
import pathlib
import runpy

import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from sklearn.datasets import load_digits

from tests.oracles import File

EXAMPLES = pathlib.Path(__file__).parents[3] / "examples"


class ExamplesTest(tf.test.TestCase, parameterized.TestCase):
    @parameterized.parameters("keras_finetuning", "custom_loop", "frozen_graph_distillation")
    def test_example(self, name):
        self.addCleanup(os.chdir, os.getcwd())
        os.chdir(self.get_temp_dir())
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        file = File(pathlib.Path("digits.tflite").read_bytes())
        x, y = load_digits(return_X_y=True)
        self.assertNotIn("FLOAT32", file.types)
        self.assertGreater(np.mean(file(x[1400:] / 16)[0].argmax(1) == y[1400:]), 0.88)
