"""What release 0.2 stored opens whole, or says how to upgrade it."""

import os
import pathlib
import re
import shutil
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

import quantize
from tests.oracles import File, steps_apart
from tests.quantize.storage.released.make import CASES, FOLDER, X, fit, source

ROOT = pathlib.Path(__file__).parents[3]
RELEASE = "22593fa"
RESULTS = np.load(FOLDER / "results.npz")


class ReleasedTest(tf.test.TestCase, parameterized.TestCase):
    @parameterized.parameters(*CASES)
    def test_saved_model_exports_the_same_function_and_trains_on(self, name):
        qmodel = keras.models.load_model(FOLDER / f"{name}.keras")
        self.assertAllClose(qmodel(X), RESULTS[name], atol=1e-4)
        file = File.export(qmodel)
        self.assertLess(steps_apart(file, file(X), RESULTS[name]), 1.5)
        qmodel.save(path := os.path.join(self.get_temp_dir(), "again.keras"))
        fit(qmodel := keras.models.load_model(path), name)
        self.assertEqual(qmodel.optimizer.iterations.numpy(), 2)
        self.assertAllClose(qmodel(X), RESULTS[f"{name}_trained_on"], atol=1e-3)

    def test_recipe(self):
        rules = quantize.Rule("kept", keep_float=True), quantize.Rule("", weight_bits=4)
        self.assertEqual(quantize.load_recipe(FOLDER / "recipe.json"), rules)

    def test_variables_without_a_plan_name_the_upgrade(self):
        qmodel = quantize.prepare(source("norm"), X)
        before = qmodel.get_weights()
        for load in (
            lambda: qmodel.load_weights(FOLDER / "norm.weights.h5"),
            lambda: tf.train.Checkpoint(model=qmodel).read(FOLDER / "norm"),
            lambda: quantize.prepare(source("norm"), resume=FOLDER / "norm.weights.h5"),
            lambda: quantize.prepare(source("norm"), resume=FOLDER / "norm"),
        ):
            with self.assertRaisesRegex(ValueError, "release 0.2 and call `save`"):
                load()
        self.assertAllClose(qmodel.get_weights(), before, atol=0)

    @pytest.mark.slow
    def test_the_changelogs_upgrade_commands(self):
        folder = pathlib.Path(self.get_temp_dir())
        archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True)
        if archive.returncode:
            self.skipTest("The release's commit is not here.")
        subprocess.run(["tar", "x"], input=archive.stdout, cwd=folder, check=True)
        shutil.copy(FOLDER / "norm.weights.h5", folder / "old.weights.h5")
        script = re.search(r"```python\n(.*?)```", (ROOT / "CHANGELOG.md").read_text(), re.S)[1]
        start = "import sys; sys.path.append(sys.argv[1]); from make import *\n"
        start += "model, data, optimizer = source('norm'), X, keras.optimizers.Adam()\n"
        subprocess.run([sys.executable, "-c", start + script, FOLDER], cwd=folder, check=True)
        upgraded = keras.models.load_model(folder / "upgraded.keras")
        self.assertAllClose(upgraded(X), RESULTS["norm"], atol=1e-4)
