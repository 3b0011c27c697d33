"""The functions that edit a script's graph."""

import functools
import json
import pathlib
import warnings

import numpy as np
import tensorflow.compat.v1 as tf
from absl.testing import parameterized

import quantize
from quantize.session.records import read_records
from tests.oracles import sqnr
from tests.quantize.contrib_fixtures import models
from tests.quantize.session_helpers import IMAGES, Script, evaluated, trained

FIXTURES = pathlib.Path(models.__file__).parent


def one_norm(x, training, fused=True):
    norm = functools.partial(models.batch_norm, training=training, fused=fused)
    return models.head(models.conv(x, "conv", 4, norm=norm))


def upstream_ops(tensor):
    found, stack = set(), [tensor.op]
    while stack:
        if (op := stack.pop()) not in found:
            found.add(op)
            stack += [x.op for x in op.inputs]
    return found


class NamesTest(tf.test.TestCase, parameterized.TestCase):
    @parameterized.parameters(*models.MODELS)
    def test_ranges_have_contribs_names(self, name):
        contrib = json.loads((FIXTURES / "names.json").read_text())[name]
        training, evaluation = Script(models.MODELS[name], True), Script(models.MODELS[name], False)
        quantize.create_training_graph(training.graph)
        quantize.create_eval_graph(evaluation.graph)
        self.assertEqual(training.ranges, evaluation.ranges)
        self.assertContainsSubset(contrib, training.ranges)
        sites = {site.name: site.tensor for site in read_records(evaluation.graph)[0].sites}
        for site, op in contrib.items():
            # contrib followed ops of its own where it folded, and an Identity where there was one.
            if not op.endswith(("add_fold", "Identity")):
                self.assertEqual(sites[site], f"{op}:0")

    def test_towers_share_ranges_under_the_names_of_one(self):
        def towers(x, training):
            results = []
            for i, part in enumerate(tf.split(x, 2)):
                with (
                    tf.name_scope(f"gpu{i}"),
                    tf.variable_scope(tf.get_variable_scope(), reuse=i > 0),
                ):
                    results.append(models.residual(part, training))
            return tf.concat(results, 0)

        script = trained(towers, steps=3)
        self.assertEqual(script.ranges, evaluated(models.residual, script.save()).ranges)

    def test_a_layer_that_is_applied_twice_has_a_range_for_each_use(self):
        def twice(x, training):
            with tf.variable_scope("net", reuse=tf.AUTO_REUSE):
                return models.conv(models.conv(x, "conv", 3), "conv", 3)

        script = Script(twice, False)
        quantize.create_eval_graph(script.graph)
        self.assertLen(script.ranges, 3)

    def test_eval_graph_may_differ_at_both_ends(self):
        def network(x, training):
            x = models.last_sum(x, training)
            x = tf.nn.dropout(x, rate=0.2) if training else x
            return models.head(x)

        def served(x, training):
            return tf.nn.softmax(network(tf.cast(x, tf.float32) * (1 / 32) + -4.0, False) * 0.5)

        script = evaluated(served, trained(network).save(), batch=1, dtype=tf.uint8)
        pixels = np.clip(IMAGES * 32 + 128, 0, 255).astype(np.uint8)
        file = script.export()
        self.assertNotIn("FLOAT32", file.types)
        expected = np.concatenate([script(x[None]) for x in pixels])
        self.assertAllClose(file(pixels)[0], expected, atol=0.015)


class TrainingTest(tf.test.TestCase, parameterized.TestCase):
    @parameterized.parameters("minimize", "adadelta", "gradients")
    def test_refuses_a_graph_with_gradients(self, kind):
        with tf.Graph().as_default() as graph:
            w = models.weights([2, 2])
            y = tf.matmul(tf.ones([2, 2]), w)
            optimizer = tf.train.AdadeltaOptimizer if kind == "adadelta" else tf.train.AdamOptimizer
            tf.gradients(y, w) if kind == "gradients" else optimizer().minimize(y)
            version = graph.version
            for create in (quantize.create_training_graph, quantize.create_eval_graph):
                with self.assertRaisesRegex(ValueError, "^Training op found in graph"):
                    create()
        self.assertEqual(graph.version, version)

    @parameterized.parameters(
        ({"weight_bits": 9}, "weight_bits"),
        ({"activation_bits": 1}, "activation_bits"),
        ({"quant_delay": -1}, "quant_delay"),
    )
    def test_refuses_bad_arguments(self, options, message):
        with self.assertRaisesRegex(ValueError, message):
            quantize.experimental_create_training_graph(tf.Graph(), **options)

    def test_needs_a_graph(self):
        with self.assertRaisesRegex(ValueError, "eagerly"):
            quantize.create_training_graph()

    @parameterized.parameters(True, False)
    def test_calling_twice_changes_nothing(self, training):
        script = Script(models.mobilenet, training)
        create = quantize.create_training_graph if training else quantize.create_eval_graph
        create(script.graph)
        before = script.graph.as_graph_def()
        create(script.graph)
        self.assertEqual(before, script.graph.as_graph_def())

    def test_delay_trains_in_float_and_tracks_ranges(self):
        plain = Script(models.dense_net, True).start().train(4)
        script = trained(models.dense_net, steps=4, quant_delay=4)
        self.assertAllEqual(script.losses[:3], plain[:3])
        self.assertNotEqual(script.losses[3], plain[3])
        self.assertAllClose(script.value("fc1/input_quant/max"), IMAGES.max())

    def test_ranges_are_debiased_moving_averages(self):
        script = trained(models.dense_net, steps=1)
        script.train(1, IMAGES * 3)
        expected = IMAGES.min() * (0.999 + 3) / 1.999
        self.assertAllClose(script.value("fc1/input_quant/min"), expected, rtol=1e-5)

    def test_last_range_moves_when_the_loss_is_built_afterwards(self):
        script = Script(models.dense_net, False)
        quantize.create_training_graph(script.graph)
        with script.graph.as_default():
            script.loss = tf.nn.l2_loss(script.y)
        script.start(rate=0.0).train(1)
        self.assertAllClose(script.value("logits/act_quant/max"), script().max())

    def test_symmetric_and_narrow_widths(self):
        options = {"symmetric": True, "weight_bits": 3, "activation_bits": 4}
        script = trained(models.dense_net, steps=2, **options)
        low, high = (script.value(f"fc1/act_quant/{end}") for end in ("min", "max"))
        self.assertAllClose(high / low, -14 / 16)
        product = script.graph.get_operation_by_name("fc2/MatMul")
        x, weights = script.session.run(list(product.inputs), {script.x: IMAGES})
        self.assertBetween(len(np.unique(x)), 2, 8)
        self.assertBetween(max(len(np.unique(column)) for column in weights.T), 2, 7)

    def test_loss_regularizer_summary_and_pipeline_stay_float(self):
        with tf.Graph().as_default() as graph:
            images = tf.data.make_one_shot_iterator(
                tf.data.Dataset.from_tensors(IMAGES).repeat()
            ).get_next()
            x = models.flatten(images * 0.5 + 1.0)
            y = models.dense(models.dense(x, "encode", 4), "decode", x.shape[-1], None)
            difference = y - x
            penalty = tf.nn.l2_loss(tf.trainable_variables()[0])
            loss = tf.reduce_mean(tf.square(difference)) + penalty
            tf.summary.scalar("loss", loss)
            quantize.create_training_graph()
        self.assertIs(difference.op.inputs[1], x)
        self.assertEqual(penalty.op.inputs[0].op.type, "ReadVariableOp")
        rounded = [op for op in graph.get_operations() if op.type.startswith("FakeQuant")]
        self.assertSameElements(
            [op.inputs[0].op.name for op in rounded], [x.op.name, "encode/Relu", "decode/BiasAdd"]
        )
        self.assertContainsSubset(rounded, upstream_ops(loss))

    def test_scopes_are_quantized_one_by_one(self):
        script = Script(models.dense_net, True)
        quantize.experimental_create_training_graph(script.graph, scope="fc2")
        self.assertEqual(script.ranges, {"fc2/input_quant", "fc2/act_quant"})
        untouched = script.graph.get_operation_by_name("fc1/MatMul")
        self.assertEqual([x.op.type for x in untouched.inputs], ["Reshape", "ReadVariableOp"])
        quantize.experimental_create_training_graph(script.graph, scope="logits/")
        self.assertIn("logits/act_quant", script.ranges)
        losses = script.start().train(5)
        self.assertLess(losses[-1], losses[0])
        with self.assertWarnsRegex(UserWarning, "Nothing was quantized"):
            quantize.experimental_create_eval_graph(Script(one_norm, False).graph, scope="absent")

    @parameterized.product(fused=[True, False], form=["plain", "if", "switch"])
    def test_batch_norm_is_live_then_frozen(self, fused, form):
        if form == "switch":
            tf.disable_control_flow_v2()
            self.addCleanup(tf.enable_control_flow_v2)
        build = functools.partial(one_norm, fused=fused)
        training = form == "plain" or "flag"
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "These ops stay float")
            script = trained(build, 2, training, freeze_bn_delay=13)
        self.assertContainsSubset(["conv/act_quant", "logits/act_quant"], script.ranges)
        early = script.value("conv/BatchNorm/moving_variance")
        script.train(10)
        last = script.value("conv/BatchNorm/moving_variance")
        self.assertNotAllClose(early, last)
        script.train(3)
        self.assertAllClose(script.value("conv/BatchNorm/moving_variance"), last)

        # Frozen, it computes what both kinds of eval graph do, and what the file does.
        checkpoint = script.save()
        expected = evaluated(build, checkpoint)()
        if form != "plain":
            self.assertGreater(sqnr(expected, evaluated(build, checkpoint, "flag")()), 45)
        self.assertGreater(sqnr(expected, script.export()(IMAGES)[0]), 38)
        live = script.session.run(script.y, {script.x: IMAGES, script.flag: True})
        self.assertGreater(sqnr(expected, live), 35)

    def test_an_op_with_no_kernel_is_reported(self):
        def odd(x, training):
            x = models.conv(x, "first", 2, activation=tf.sigmoid)
            x = tf.math.igamma(x, x[:, ::-1])
            return models.conv(x, "second", 2)

        with self.assertWarnsRegex(UserWarning, "Igamma"):
            script = trained(odd, steps=2)
        with self.assertRaisesRegex(ValueError, "Igamma"):
            script.export()

    @parameterized.parameters(tf.nn.silu, lambda x: tf.cumsum(x, 3))
    def test_ops_that_lowering_rewrites_are_quantized(self, function):
        def network(x, training):
            return models.head(function(models.conv(x, "first", 4, activation=None)))

        with warnings.catch_warnings():
            warnings.filterwarnings("error", "These ops stay float")
            script = evaluated(network, trained(network, 2).save())
        self.assertGreater(sqnr(script(), script.export()(IMAGES)[0]), 30)

    def test_a_layer_in_a_loop_is_reported(self):
        def looped(x, training):
            x, w = models.dense(models.flatten(x), "first", 4), models.weights([4, 4])
            x = tf.while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, tf.matmul(x, w)), (0, x))[1]
            return models.dense(x, "last", 4)

        for toggle in (tf.disable_control_flow_v2, tf.enable_control_flow_v2):
            toggle()
            with self.assertWarnsRegex(UserWarning, "loop"):
                script = trained(looped, steps=3)
            self.assertLess(script.losses[-1], script.losses[0])

    def test_input_of_unknown_rank(self):
        with tf.Graph().as_default(), tf.Session() as session:
            x = tf.placeholder(tf.float32)
            y = tf.nn.relu(tf.nn.conv2d(x, models.weights([3, 3, 3, 2]), [1] * 4, "SAME"))
            quantize.create_training_graph()
            session.run(tf.global_variables_initializer())
            session.run(y, {x: IMAGES})
            self.assertAllClose(session.run("input_quant/max:0"), IMAGES.max())


class WarmStartTest(tf.test.TestCase):
    def test_from_contrib(self):
        saved = tf.train.load_checkpoint(str(FIXTURES / "mobilenet"))
        script = Script(models.mobilenet, True)
        quantize.create_training_graph(script.graph)
        missing = quantize.warm_start(script.start(rate=0.0).session, FIXTURES / "mobilenet")
        self.assertContainsSubset(["stem/input_quant/max"], missing)
        self.assertAllEqual(script.value("stem/weights"), saved.get_tensor("stem/weights"))
        script.train(1, IMAGES * 2)
        # A trained range moves a little, and a new one takes the batch's.
        name = "logits/act_quant/max"
        self.assertAllClose(script.value(name), saved.get_tensor(name), rtol=0.02)
        self.assertAllClose(script.value("stem/input_quant/max"), IMAGES.max() * 2)

    def test_eval_graph_from_contrib_agrees_with_contrib(self):
        script = Script(models.mobilenet, False)
        quantize.create_eval_graph(script.graph)
        with self.assertRaisesRegex(ValueError, "feed_dict"):
            quantize.warm_start(script.session, FIXTURES / "mobilenet")
        quantize.warm_start(script.session, FIXTURES / "mobilenet", {script.x: IMAGES})
        expected = np.load(FIXTURES / "mobilenet_logits.npy")
        self.assertGreater(sqnr(expected, script.export()(IMAGES)[0]), 24)

    def test_from_float(self):
        plain = Script(one_norm, True).start()
        plain.train(5)
        checkpoint = plain.save()
        script = trained(one_norm, steps=0)
        quantize.warm_start(script.session, checkpoint)
        self.assertAllClose(script.train(1), plain.train(1), rtol=0.01)
        with self.assertRaisesRegex(ValueError, "lacks .* weights"):
            quantize.warm_start(trained(models.dense_net, steps=0).session, checkpoint)
        with self.assertRaises(FileNotFoundError):
            quantize.warm_start(script.session, checkpoint + "-absent")
