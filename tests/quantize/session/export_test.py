"""From a session to a file, and to a frozen graph."""

import functools
import pathlib

import numpy as np
import tensorflow.compat.v1 as tf
from absl.testing import parameterized

import quantize
from tests.oracles import File, sqnr
from tests.quantize.contrib_fixtures import models
from tests.quantize.session_helpers import IMAGES, Script, evaluated, trained


def missed_by_contrib(x, training, pool=tf.nn.avg_pool):
    """Has a dilated, a transposed and a 1-D convolution, a bare one, a gate and a concat."""
    with tf.variable_scope("dilated"):
        x = tf.nn.atrous_conv2d(x, models.weights([3, 3, 3, 4]), 2, "SAME")
    x = pool(x * tf.sigmoid(models.conv(x, "gate", 4, 1, None)), 2, 2, "VALID")
    with tf.variable_scope("up"):
        shape = [tf.shape(x)[0], 8, 8, 2]
        x = tf.nn.relu(tf.nn.conv2d_transpose(x, models.weights([2, 2, 2, 4]), shape, 2, "SAME"))
    x = tf.concat([x, models.conv(x, "branch", 2, activation=None)], 3)
    with tf.variable_scope("line"):
        x = tf.nn.conv1d(tf.reshape(x, [-1, 64, 4]), models.weights([3, 4, 4]), 4, "SAME")
        x = tf.nn.leaky_relu(x + models.vector("biases", x, 0.1))
    return tf.matmul(models.flatten(x), models.weights([4, 64]), transpose_b=True)


def run_frozen(graph_def, x):
    with tf.Graph().as_default(), tf.Session() as session:
        tf.import_graph_def(graph_def, name="")
        return session.run("result:0", {"x:0": x})


class ExportTest(tf.test.TestCase, parameterized.TestCase):
    def assert_within_steps(self, file, expected, x=IMAGES):
        steps = np.abs(file(x)[0] - expected) / file.output_steps[0]
        # These kernels may be one step off, which the next layer spreads.
        self.assertLess(steps.mean(), 0.4 if {"MEAN", "LEAKY_RELU"} & set(file.ops) else 0.1)

    @parameterized.named_parameters(
        ("mobilenet", models.mobilenet, {}),
        ("residual", models.residual, {"symmetric": True}),
        ("dense_block", models.dense_block, {"weight_bits": 4}),
        ("last_sum", models.last_sum, {}),
        ("missed_by_contrib", missed_by_contrib, {}),
    )
    def test_file_computes_what_the_eval_graph_does(self, build, options):
        training = trained(build, **options)
        self.assertLess(training.losses[-1], training.losses[0])
        script = evaluated(build, training.save(), options=options)
        version = script.graph.version
        file = script.export()
        self.assertEqual(script.graph.version, version)
        self.assertNotIn("FLOAT32", file.types)
        self.assert_within_steps(file, script())
        signature = file.interpreter().get_signature_list()["serving_default"]
        self.assertEqual(signature, {"inputs": ["x"], "outputs": ["result"]})

    def test_sixteen_bit_activations(self):
        options = {"activation_bits": 16}
        script = evaluated(
            models.dense_net, trained(models.dense_net, **options).save(), options=options
        )
        file = script.export()
        self.assertIn("INT16", file.types)
        self.assertGreater(sqnr(script(), file(IMAGES)[0]), 65)

    def test_training_graph_with_dropout_from_a_meta_file(self):
        def network(x, training):
            keep = tf.placeholder_with_default(0.5, [])
            return models.head(tf.nn.dropout(models.conv(x, "conv", 4), keep_prob=keep))

        training = trained(network, quant_delay=5)
        checkpoint = training.save()
        expected = evaluated(lambda x, _: models.head(models.conv(x, "conv", 4)), checkpoint)()
        path = pathlib.Path(self.get_temp_dir(), "model.tflite")
        with tf.Graph().as_default(), tf.Session() as session:
            tf.train.import_meta_graph(f"{checkpoint}.meta").restore(session, checkpoint)
            quantize.export_session(session, ["x"], [training.y.name], path)
        self.assert_within_steps(File(path.read_bytes()), expected)

    def test_asks_for_data_only_where_a_range_is_lacking(self):
        def served(x, training):
            return tf.reduce_sum(models.dense_net(x, training), 1, keepdims=True)

        script = evaluated(served, trained(models.dense_net).save())
        with self.assertRaisesRegex(ValueError, "'Sum'.*`data`"):
            script.export()
        self.assertGreater(sqnr(script(), script.export(data=IMAGES)(IMAGES)[0]), 35)

    def test_refuses_a_session_that_was_not_restored_or_trained(self):
        script = Script(models.dense_net, False)
        quantize.create_eval_graph(script.graph)
        with self.assertRaisesRegex(ValueError, "Restore a checkpoint"):
            script.export()
        script.session.run([v.initializer for v in script.variables.values()])
        with self.assertRaisesRegex(ValueError, "`data`"):
            script.export()

    # FakeQuant cannot say which way LiteRT's average pool breaks a tie.
    @parameterized.parameters(
        models.mobilenet, functools.partial(missed_by_contrib, pool=tf.nn.max_pool)
    )
    def test_frozen_graph_has_standard_nodes(self, build):
        script = evaluated(build, trained(build).save())
        graph_def = quantize.freeze_session(script.session, [script.x], [script.y])
        ops = {node.op for node in graph_def.node}
        self.assertContainsSubset(["FakeQuantWithMinMaxVars"], ops)
        self.assertNoCommonElements(ops, ["Round", "VariableV2", "VarHandleOp", "FusedBatchNormV3"])
        self.assertGreater(sqnr(script(), run_frozen(graph_def, IMAGES)), 33)
        self.assertGreater(
            sqnr(script(), File.export(quantize.prepare(graph_def, None))(IMAGES)), 33
        )

    def test_tensorflows_converter_takes_the_frozen_graph(self):
        script = evaluated(models.mobilenet, trained(models.mobilenet).save(), batch=1)
        graph_def = quantize.freeze_session(script.session, [script.x], [script.y])
        path = tf.io.write_graph(graph_def, self.get_temp_dir(), "frozen.pb", as_text=False)
        converter = tf.lite.TFLiteConverter.from_frozen_graph(path, ["x"], ["result"])
        converter.inference_type = tf.int8
        converter.quantized_input_stats = {"x": (0.0, 32.0)}
        file = File(converter.convert())
        self.assertNotIn("FLOAT32", file.types)
        expected = np.concatenate([script(x[None]) for x in IMAGES])
        self.assertGreater(sqnr(expected, file(IMAGES)[0]), 25)
