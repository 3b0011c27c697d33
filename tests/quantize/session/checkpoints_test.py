"""Checkpoints that another graph wrote: a training graph, an earlier release, or contrib."""

import pathlib
import warnings
from unittest import mock

import numpy as np
import tensorflow.compat.v1 as tf
from absl.testing import parameterized

import quantize
from quantize.kernels import LOWERINGS
from quantize.kernels.builder import RECOGNISERS
from tests.oracles import sqnr
from tests.quantize.contrib_fixtures import models
from tests.quantize.session.release_0_2 import make as release
from tests.quantize.session_helpers import IMAGES, Script, evaluated, trained

CONTRIB = pathlib.Path(models.__file__).parent
RELEASED = str(release.FOLDER / "model")


def two_layers(x, training, between=lambda x: x):
    return models.conv(between(models.conv(x, "first", 4)), "second", 4)


class ReleaseTest(tf.test.TestCase):
    def test_checkpoint_gives_the_same_function_and_trains_on(self):
        expected = np.load(release.FOLDER / "outputs.npz")
        script = evaluated(release.network, RELEASED)
        file = script.export()
        # Another CPU may round a value the other way.
        self.assertAllClose(script(), expected["eval_graph"], atol=1.01 * file.output_steps[0])
        self.assertGreater(sqnr(expected["exported"], file(IMAGES)[0]), 50)
        training = trained(release.network, 0, quant_delay=release.DELAY).restore(RELEASED)
        self.assertEqual(set(training.variables), set(dict(tf.train.list_variables(RELEASED))))
        self.assertAllClose(training.train(3), expected["losses"], rtol=1e-3)

    def test_variables_do_not_depend_on_the_lowering_rules(self):
        usual = trained(release.network, 0)
        with mock.patch.dict(RECOGNISERS, clear=True), mock.patch.dict(LOWERINGS):
            del LOWERINGS["LeakyRelu"], LOWERINGS["Mean"]
            with self.assertWarnsRegex(UserWarning, "stay float"):
                other = trained(release.network, 1)
        self.assertEqual(list(usual.variables), list(other.variables))


class EvalGraphTest(tf.test.TestCase, parameterized.TestCase):
    @parameterized.product(form=["loop", "cond"], is_v1=[True, False])
    def test_first_layer_behind_control_flow_is_quantized(self, form, is_v1):
        def network(x, training):
            y = tf.nn.relu(tf.nn.conv2d(x, models.weights([3, 3, 3, 4]), 1, "SAME"))
            return models.conv(y, "second", 4)

        def served(x, training):
            if form == "cond":
                return network(tf.cond(tf.reduce_max(x) > 100, lambda: x / 255, lambda: x), False)
            return network(tf.map_fn(tf.identity, x, infer_shape=False), False)

        checkpoint = trained(network, 3).save()
        expected = evaluated(network, checkpoint)()
        if is_v1:
            tf.disable_control_flow_v2()
            self.addCleanup(tf.enable_control_flow_v2)
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            self.assertAllEqual(evaluated(served, checkpoint)(), expected)

    def test_cache_between_layers_is_not_clipped_to_an_untrained_range(self):
        def cached(x):
            cache = tf.get_variable("cache", (1, 1, 8, 4), trainable=False)
            return tf.concat([tf.tile(cache, [tf.shape(x)[0], 1, 1, 1]), x], 1)[:, 1:]

        def loud(x, training, between=lambda x: x):
            cached(tf.zeros((1, 8, 8, 4))) if training else None
            return two_layers(x * 20, training, between)

        checkpoint = trained(loud, 1, rate=0.0).save()
        expected = evaluated(loud, checkpoint)()
        with self.assertWarnsRegex(UserWarning, "no range for first/concatenation_quant"):
            script = evaluated(lambda x, t: loud(x, t, cached), checkpoint)
        self.assertGreater(sqnr(expected, script()), 45)
        self.assertGreater(sqnr(expected, script.export()(IMAGES)[0]), 40)

    def test_an_added_op_does_not_take_the_range_of_its_namesake(self):
        def network(x, training):
            keep = (lambda x: x) if training else (lambda x: tf.nn.relu(x * 0.125))
            return two_layers(x, training, lambda x: tf.nn.relu(tf.nn.relu(keep(x) * 64.0) * 2.0))

        training = trained(network, 1, rate=0.0)
        with self.assertWarnsRegex(UserWarning, "no range for"):
            script = evaluated(network, training.save())
        products = [name for name in script.ranges if "mul_quant" in name]
        self.assertEqual({script.value(f"{name}/max") for name in products}, {6.0})

    def test_a_missing_weight_is_still_an_error(self):
        with self.assertRaisesRegex(tf.errors.NotFoundError, "missing from the checkpoint"):
            evaluated(models.dense_net, RELEASED)

    def test_float_checkpoint_points_to_warm_start(self):
        checkpoint = Script(two_layers, True).start().save()
        with self.assertRaisesRegex(tf.errors.NotFoundError, "first/act_quant.*warm_start"):
            evaluated(two_layers, checkpoint)


class ContribTest(tf.test.TestCase):
    def test_saver_restores_an_eval_graph(self):
        with self.assertWarnsRegex(UserWarning, "stem/input_quant.*warm_start"):
            script = evaluated(models.mobilenet, str(CONTRIB / "mobilenet"))
        expected = np.load(CONTRIB / "mobilenet_logits.npy")
        self.assertGreater(sqnr(expected, script()), 24)
        self.assertGreater(sqnr(expected, script.export(data=IMAGES)(IMAGES)[0]), 24)

    def test_saver_restores_a_training_graph(self):
        script = trained(models.mobilenet, 0).restore(str(CONTRIB / "mobilenet"))
        before = script.value("logits/act_quant/max")
        script.train(1, IMAGES * 2)
        self.assertAllClose(script.value("logits/act_quant/max"), before, rtol=0.02)
        self.assertAllClose(script.value("stem/input_quant/max"), IMAGES.max() * 2)

    def test_ranges_are_in_quant_vars(self):
        script = Script(two_layers, True)
        quantize.create_training_graph(script.graph)
        names = {v.op.name.rpartition("/")[0] for v in script.graph.get_collection("quant_vars")}
        self.assertEqual(names, script.ranges)
