"""Weights files and checkpoints carry their plan, and a failed save loses nothing."""

import dataclasses
import pathlib
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import quantize
from quantize.ir.schema import RECORDS
from tests.oracles import normal

L = keras.layers
X = normal(64, 3, 8)
# Rows this uneven give the norm other ops.
UNEVEN = X * np.geomspace(0.1, 1, 64, dtype="f")[:, None, None]


def source():
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input((3, 8)), L.LayerNormalization(), L.Dense(4)])


def moved(qmodel):
    for variable in qmodel.trainable_variables:
        variable.assign_add(0.1 * normal(*variable.shape))
    return qmodel


class ResumingTest(tf.test.TestCase, parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.get_temp_dir())

    def saved(self, qmodel, name):
        if name == "checkpoints":
            root = tf.train.Checkpoint(run=tf.train.Checkpoint(net=qmodel))
            tf.train.CheckpointManager(root, self.folder / name, 1).save()
        elif name.endswith("json"):
            qmodel.save_weights(self.folder / name, max_shard_size=1)
        else:
            (qmodel.save if name == "q.keras" else qmodel.save_weights)(self.folder / name)
        return self.folder / name

    @parameterized.parameters("q.weights.h5", "q.weights.json", "q.keras", "checkpoints")
    def test_resume_needs_no_data(self, name):
        qmodel = moved(quantize.prepare(source(), UNEVEN, weight_bits=4))
        resumed = quantize.prepare(model := source(), resume=self.saved(qmodel, name))
        self.assertAllClose(resumed(X), qmodel(X), rtol=0, atol=0)
        self.assertAllEqual(resumed.program.variables[-1].value, model.get_weights()[-1])

    def test_the_same_plan_loads_under_other_layer_names(self):
        qmodel, other = moved(quantize.prepare(source(), X)), quantize.prepare(source(), X)
        other.load_weights(self.saved(qmodel, "q.weights.h5"))
        self.assertAllClose(other(X), qmodel(X), rtol=0, atol=0)

    def test_another_plan_refuses_and_names_resume(self):
        qmodel, other = (quantize.prepare(source(), x) for x in (UNEVEN, X))
        before, prefix = other.get_weights(), tf.train.Checkpoint(m=qmodel).write(self.folder / "c")
        with self.assertRaisesRegex(ValueError, "resume=path"):
            other.load_weights(self.saved(qmodel, "q.weights.h5"))
        with self.assertRaisesRegex(ValueError, "resume=path"):
            tf.train.Checkpoint(m=other).read(prefix)
        self.assertAllClose(other.get_weights(), before, atol=0)

    def test_mistakes(self):
        path = self.saved(quantize.prepare(source(), X), "q.weights.h5")
        with self.assertRaisesRegex(quantize.ModelError, "weight_bits=8.*Leave"):
            quantize.prepare(source(), resume=path, weight_bits=4)
        with self.assertRaisesRegex(quantize.ModelError, "other weights"):
            quantize.prepare(keras.Sequential([keras.Input((3, 8)), L.Dense(4)]), resume=path)
        with self.assertRaisesRegex(quantize.ModelError, "neither"):
            quantize.prepare(source(), resume=__file__)
        with self.assertRaises(FileNotFoundError):
            quantize.prepare(source(), resume=self.folder / "missing")

    @parameterized.parameters("q.weights.h5", "q.keras")
    def test_a_failed_save_leaves_the_earlier_file(self, name):
        qmodel = quantize.prepare(source(), X, effort="fast")
        before = self.saved(qmodel, name).read_bytes()
        failing = mock.patch.object(type(qmodel), "save_own_variables", side_effect=OSError)
        with failing, self.assertRaises(OSError):
            self.saved(qmodel, name)
        self.assertEqual([file.read_bytes() for file in self.folder.iterdir()], [before])

    @parameterized.parameters(*RECORDS)
    def test_the_schema_has_every_field(self, name):
        fields = [field.name for field in dataclasses.fields(RECORDS[name].python_class)]
        self.assertCountEqual(RECORDS[name].attributes.values(), fields)
