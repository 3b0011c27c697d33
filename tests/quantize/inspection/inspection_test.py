import dataclasses
import functools
import json
import os
import pathlib
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from ai_edge_litert.interpreter import OpResolverType

import quantize
from quantize.inspection import paired_runs
from tests import oracles, zoo
from tests.quantize.inspection_helpers import (
    blobs,
    classifier,
    convert,
    converted,
    scratch,
)

L = keras.layers


def built(name, count=16):
    keras.backend.clear_session()
    keras.utils.set_random_seed(0)
    model, shapes, dtypes = zoo.ZOO[name](keras)
    return model, zoo.samples(shapes, dtypes, count, 0)


def run(path, *inputs):
    return oracles.File(pathlib.Path(path).read_bytes())(*inputs)


@functools.cache
def from_converter(name, is_quantized=True):
    model, x = built(name)
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    if is_quantized:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = lambda: ([a[i : i + 1] for a in x] for i in range(16))
    path = pathlib.Path(scratch("converted.tflite"))
    path.write_bytes(converter.convert())
    return model, x, path


class InspectTest(tf.test.TestCase, parameterized.TestCase):
    def test_model_simulation_and_file_agree(self):
        model, qmodel, path = converted()
        for source in (model, qmodel, path):
            found = quantize.inspect(source)
            self.assertEqual(
                [(layer.kernel, layer.width) for layer in found.layers],
                [("FULLY_CONNECTED+RELU", "W8A8")] * 3 + [("FULLY_CONNECTED", "W8A8")],
            )
            self.assertEqual([end.name for end in found.inputs], ["points"])
            self.assertEqual(found.outputs[0].shape[1:], (6,))
            self.assertIn("fully integer", str(found))
        self.assertEqual(found.bytes, os.path.getsize(path))
        self.assertEqual(found.inputs[0].dtype, "int8")
        self.assertEqual(json.loads(found.to_json())["bytes"], found.bytes)

    @parameterized.parameters(
        ("convnet_bn", {}),
        ("siamese", {"weight_bits": 4}),
        ("ds_cnn", {"activation_bits": 16}),
        ("text_cnn", {"per_channel": False}),
    )
    def test_estimates_the_size(self, name, options):
        model, x = built(name, 4)
        size = os.path.getsize(convert(model, x, **options)[1])
        self.assertNear(quantize.inspect(model, **options).bytes / size, 1, 0.15)

    def test_shows_rules_and_widths_stored_in_more_bits(self):
        rules = {"first": {"weight_bits": 3}, "second": {"weight_bits": 6}}
        model = classifier()
        for found in (
            quantize.inspect(model, rules=rules),
            quantize.inspect(convert(model, rules=rules)[1]),
        ):
            self.assertEqual([layer.weight_bits for layer in found.layers], [3, 6, 8, 8])

    def test_says_what_would_stay_float(self):
        @tf.function(input_signature=[tf.TensorSpec([None, 4, 4])])
        def model(x):
            return tf.linalg.inv(x)

        found = quantize.inspect(model)
        self.assertIn("MatrixInverse", [node.op for node in found.floats])
        self.assertRegex(str(found), "float: MatrixInverse .*no integer kernel")

    def test_float_file(self):
        found = quantize.inspect(from_converter("mlp", is_quantized=False)[2])
        self.assertEqual([layer.width for layer in found.layers], ["float"] * 3)
        self.assertLen(found.floats, 3)

    @parameterized.parameters(0, 6, 30, 2000, -40)
    def test_truncated_file(self, size):
        path = pathlib.Path(scratch("cut.tflite"))
        path.write_bytes(pathlib.Path(converted()[2]).read_bytes()[:size])
        with self.assertRaisesRegex(quantize.ModelError, "cut.tflite is not a .tflite file"):
            quantize.inspect(path)


class FiguresTest(tf.test.TestCase, parameterized.TestCase):
    @parameterized.parameters("numbers", "one_hot", "column")
    def test_match_the_interpreter_and_keras(self, form):
        model, _, path = converted(4)
        x, y = blobs(300, seed=1)
        labels = {"numbers": y, "one_hot": np.eye(6)[y], "column": y[:, None]}[form]
        wanted, (actual,) = model(x).numpy(), run(path, x)
        found = quantize.compare(model, path, (x, labels), layers=False)
        self.assertGreater(found.changed, 0)
        self.assertAllClose(
            [found.float_accuracy, found.accuracy, found.changed, found.sqnr],
            [
                np.mean(wanted.argmax(1) == y),
                np.mean(actual.argmax(1) == y),
                np.mean(wanted.argmax(1) != actual.argmax(1)),
                -10 * np.log10(np.mean((wanted - actual) ** 2 / wanted.var(0, ddof=1))),
            ],
            atol=1e-3,
        )
        self.assertEqual((found.samples, found.bytes), (300, os.path.getsize(path)))
        self.assertEqual(found.float_bytes, 4 * model.count_params())
        self.assertEqual(found.peak_bytes, 64 + 96)
        self.assertGreater(found.latency_ms, 0)

    def test_layer_sqnr_matches_the_interpreter(self):
        model, _, path = converted(4)
        x = blobs(40)[0]
        interpreter = oracles.File(pathlib.Path(path).read_bytes()).interpreter(
            experimental_preserve_all_tensors=True,
            experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
        )
        (source,) = interpreter.get_input_details()
        (inner,) = (d for d in interpreter.get_tensor_details() if d["name"] == "second/Relu")
        held = []
        for sample in x:
            interpreter.set_tensor(source["index"], oracles.encode(source, sample[None]))
            interpreter.invoke()
            held.append(oracles.decode(inner, interpreter.get_tensor(inner["index"])))
        wanted = keras.Model(model.input, model.get_layer("second").output)(x)
        found = quantize.compare(model, path, x)
        self.assertEqual(found.layers[2].name, "second/MatMul")
        self.assertNear(found.layers[2].sqnr, oracles.sqnr(wanted, np.concatenate(held)), 0.01)

    def test_regression(self):
        model, _, path = converted()
        x, targets = blobs(50)[0], oracles.normal(50, 6)
        found = quantize.compare(model, path, (x, targets), layers=False)
        error = np.sqrt(np.mean((run(path, x)[0] - targets) ** 2))
        self.assertNear(found.outputs[0].error, error, 1e-5)
        self.assertIsNone(found.changed)
        with self.assertRaisesRegex(quantize.DataError, "needs class labels"):
            found.misses(min_accuracy=0.5)

    @parameterized.parameters(
        {"batch_size": 7},
        {"input_type": "float32", "output_type": "float32"},
        {"input_type": "uint8", "output_type": "uint8"},
    )
    def test_the_interface_changes_nothing(self, **options):
        model, qmodel, path = converted(4)
        other = quantize.export(qmodel, scratch("other.tflite"), **options).path
        first, second = (quantize.compare(model, file, blobs(60)) for file in (path, other))
        self.assertAllClose([first.sqnr, first.accuracy], [second.sqnr, second.accuracy], atol=0.05)
        self.assertAllClose(*([x.share for x in c.layers] for c in (first, second)), atol=0.03)

    def test_batching_changes_nothing(self):
        model, _, path = converted(4)
        whole = quantize.compare(model, path, blobs(50), layers=False)
        with mock.patch.object(paired_runs, "BATCH_VALUES", 24 * 7):
            pieces = quantize.compare(model, path, blobs(50), layers=False)
        self.assertAllClose(*(dataclasses.astuple(c.outputs[0])[1:8] for c in (whole, pieces)))

    def test_class_numbers_as_output(self):
        inner = classifier()
        model = tf.function(lambda x: tf.argmax(inner(x), -1))
        x, y = blobs()
        path = convert(model, rules={"second": {"weight_bits": 2}})[1]
        found = quantize.compare(model, path, (x, y))
        self.assertNear(found.accuracy, np.mean(run(path, x)[0] == y), 1e-9)
        self.assertEndsWith(found.ranking[0].name, "second/MatMul")

    @parameterized.parameters(("sigmoid", 0.5), (None, 0))
    def test_a_single_score(self, activation, threshold):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((24,)), L.Dense(1, activation)])
        x, y = blobs()
        path = convert(model, weight_bits=3)[1]
        wanted, actual = (v[:, 0] > threshold for v in (model(x).numpy(), run(path, x)[0]))
        found = quantize.compare(model, path, (x, y % 2), layers=False)
        self.assertAllClose(
            [found.accuracy, found.changed], [np.mean(actual == y % 2), np.mean(actual != wanted)]
        )
        unlabelled = quantize.compare(model, path, x, layers=False)
        self.assertEqual(unlabelled.changed, found.changed if activation else None)

    def test_stateful_model(self):
        model = keras.Sequential([keras.Input(batch_shape=(1, 1, 3)), L.GRU(4, stateful=True)])
        x = oracles.normal(30, 1, 3)
        self.assertGreater(quantize.compare(model, convert(model, x)[1], x).sqnr, 25)

    def test_float_island(self):
        model = classifier()
        rules = {"second": "float", "third": {"weight_bits": 2}}
        found = quantize.compare(model, convert(model, rules=rules)[1], blobs())
        self.assertGreater(found.float_ops, 0)
        self.assertEqual(found.ranking[0].name, "third/MatMul")

    def test_file_of_another_model(self):
        model, x = built("mlp")
        with self.assertRaisesRegex(quantize.DataError, r"model.tflite has the shape \(1, 24\)"):
            quantize.compare(model, converted()[2], x)

    @parameterized.parameters(("siamese", 8), ("ssd_heads", 7))
    def test_the_converters_file(self, name, weighted):
        model, x, path = from_converter(name)
        found = quantize.compare(model, path, x)
        self.assertGreater(min(layer.sqnr for layer in found.layers), 25)
        self.assertGreater(found.sqnr, 25)
        names = [layer.name for layer in found.layers if layer.weight_bits]
        self.assertLen(set(names), weighted)
        self.assertTrue(all("conv" in name or "dense" in name for name in names), names)


class RankingTest(tf.test.TestCase, parameterized.TestCase):
    def check_mends(self, model, harmed, layer, cause, rules=(), **options):
        test = blobs(seed=1)
        found = quantize.compare(model, harmed, test)
        worst = found.ranking[0]
        self.assertEqual((worst.name, worst.cause), (f"{layer}/MatMul", cause))
        self.assertGreater(worst.share, 0.6)
        self.assertGreater(found.changed, 0.04)
        path = convert(model, rules=[found.rule, *rules], **options)[1]
        unharmed = converted()[0]
        plain = convert(unharmed, **options)[1]
        mended, usual = (
            oracles.sqnr(source(test[0]), run(file, test[0]))
            for source, file in ((model, path), (unharmed, plain))
        )
        self.assertGreater(mended, usual - 1)
        accuracy = np.mean(run(path, test[0])[0].argmax(1) == test[1])
        self.assertGreater(accuracy, found.float_accuracy - 0.015)

    @parameterized.parameters(
        ("first", "fast"), ("third", "fast"), ("logits", "fast"), ("second", "best")
    )
    def test_harmed_weights(self, layer, effort):
        model, rules = classifier(), [quantize.Rule(layer, weight_bits=2)]
        harmed = convert(model, rules=rules, effort=effort)[1]
        self.check_mends(model, harmed, layer, "weights", rules, effort=effort)

    @parameterized.parameters(
        ("first", 100, "rounding"), ("third", 100, "rounding"), ("second", 1 / 12, "clipping")
    )
    def test_wrong_range(self, layer, factor, cause):
        model = classifier()
        qmodel, _ = convert(model)
        bounds = qmodel.calibrated_bounds.numpy()
        bounds[qmodel.plan.range_numbers[f"{layer}/Relu:0"]] *= factor
        qmodel.calibrated_bounds.assign(bounds)
        harmed = quantize.export(qmodel, scratch("harmed.tflite"), allow_inaccurate=True).path
        self.check_mends(model, harmed, layer, cause)

    def test_ranks_by_cost_at_the_output_and_not_by_noise(self):
        x = points = keras.Input((24,))
        keras.utils.set_random_seed(0)
        faint = L.Dense(6, name="faint")(L.Dense(32, name="noisy")(x)) * 0.01
        model = keras.Model(points, L.Dense(6, name="loud")(x) + faint)
        rules = {"noisy": {"weight_bits": 2}, "loud": {"weight_bits": 4}}
        found = quantize.compare(model, convert(model, rules=rules)[1], blobs())
        layers = {layer.name: layer for layer in found.layers}
        self.assertLess(layers["noisy/MatMul"].sqnr, layers["loud/MatMul"].sqnr - 10)
        self.assertEqual(found.ranking[0].name, "loud/MatMul")
        self.assertLess(layers["noisy/MatMul"].share, 0.05)

    def test_shares_match_files_with_one_narrow_layer_each(self):
        model, _, path = converted(4)
        x, alone = blobs()[0], []
        for name in ("first", "second", "third", "logits"):
            (actual,) = run(convert(model, rules={name: {"weight_bits": 4}})[1], x)
            alone.append(np.ravel(actual - model(x)))
        costs = np.maximum(np.dot(alone, sum(alone)), 0)
        shares = [layer.share for layer in quantize.compare(model, path, x).layers[1:]]
        self.assertAllClose(shares, costs / costs.sum(), atol=0.05)

    def test_says_when_no_layer_stands_out(self):
        keras.utils.set_random_seed(0)
        layers = [L.Dense(24, kernel_initializer="orthogonal") for _ in range(16)]
        model = keras.Sequential([keras.Input((24,)), *layers])
        found = quantize.compare(model, convert(model, weight_bits=5)[1], blobs(100))
        self.assertRegex(found.advice, "No layer stands out, and .* from weights")

    def test_rescaled_channels_are_no_error(self):
        model, twin = classifier(), classifier()
        gains = np.exp(oracles.normal(48) / 2)
        first, second = twin.get_layer("first"), twin.get_layer("second")
        first.set_weights([w * gains for w in first.get_weights()])
        second.kernel.assign(second.kernel / gains[:, None])
        path = convert(twin, rules={"third": {"weight_bits": 4}})[1]
        found = quantize.compare(model, path, blobs())
        self.assertGreater(found.layers[1].sqnr, 25)
        self.assertEqual(found.ranking[0].name, "third/MatMul")

    def test_a_rescaled_channel_that_is_dead_takes_no_blame(self):
        model, twin = classifier(), classifier()
        gains = np.where(np.arange(48) < 2, 2e-3, np.exp(oracles.normal(48) / 2))
        first, second = twin.get_layer("first"), twin.get_layer("second")
        first.set_weights([w * gains for w in first.get_weights()])
        for each in (model, twin):
            each.get_layer("second").kernel.assign(second.kernel * (np.arange(48) >= 2)[:, None])
        second.kernel.assign(second.kernel / gains[:, None])
        found = quantize.compare(
            model, convert(twin, rules={"third": {"weight_bits": 4}})[1], blobs()
        )
        self.assertGreater(min(layer.sqnr for layer in found.layers), 10)
        self.assertEqual(found.ranking[0].name, "third/MatMul")
        self.assertRegex(str(found), r"from the rest: \d more")

    def test_after_fine_tuning(self):
        model = classifier()
        qmodel, _ = convert(model, rules={"second": {"weight_bits": 2}})
        quantize.distill(qmodel, blobs()[0], steps=60)
        path = quantize.export(qmodel, scratch("tuned.tflite")).path
        first, second = (quantize.compare(source, path, blobs()) for source in (model, qmodel))
        self.assertEqual(first.outputs, second.outputs)
        self.assertEqual(first.ranking[0].name, "second/MatMul")
