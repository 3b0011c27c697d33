"""The arena, its budget and the firmware glue, as `export`, `inspect` and `compare` give them."""

import functools
import importlib.util
import json
import pathlib
import re
import tarfile
import unittest
from unittest import mock

import keras
import pytest
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

import quantize
from quantize.litert.firmware import resolver_method
from quantize.memory import windows
from quantize.targets import TARGETS
from tests import firmware
from tests.oracles import File, encode, normal
from tests.quantize.memory.support import needs_builds, on_builds

IMAGES = normal(4, 48, 48, 1)
# A convolution, a depthwise one, one of 1x1, and a dense layer.
MACS = 48 * 48 * 16 * 9 + 48 * 48 * 16 * 9 + 24 * 24 * 8 * 16 + 8 * 5


@functools.cache
def network():
    keras.utils.set_random_seed(0)
    inputs = keras.Input(IMAGES.shape[1:])
    x = layers.Conv2D(16, 3, padding="same", activation="relu", name="wide")(inputs)
    x = layers.MaxPooling2D()(x + layers.DepthwiseConv2D(3, padding="same", name="spatial")(x))
    x = layers.GlobalAveragePooling2D()(layers.Conv2D(8, 1)(x))
    return keras.Model(inputs, layers.Dense(5, activation="softmax")(x))


@functools.cache
def prepared(target="tflite-micro"):
    return quantize.prepare(network(), IMAGES, target=target, effort="fast")


@functools.cache
def exported(target="tflite-micro", max_arena=None):
    return File.export(prepared(target), max_arena=max_arena)


def run(file, *inputs):
    return on_builds(
        file.content, list(map(encode, file.interpreter().get_input_details(), inputs))
    )


class ReportTest(tf.test.TestCase, parameterized.TestCase):
    def test_gives_the_work_and_the_ops_at_the_peak(self):
        report = exported().report
        self.assertEqual(report.macs, MACS)
        self.assertIn(f"arena: {report.arena_bytes:,} bytes", str(report))
        self.assertRegex(str(report), r"peak: 73,\d+ bytes of tensors, at .*spatial")

    def test_inspect_agrees_on_the_model_the_simulation_and_the_file(self):
        for found in (
            quantize.inspect(network(), target="tflite-micro"),
            quantize.inspect(prepared()),
            quantize.inspect(exported().content),
        ):
            self.assertEqual(found.macs, MACS)
            self.assertAllClose(found.arena_bytes, exported().report.arena_bytes, rtol=0.002)
            self.assertEqual(json.loads(found.to_json())["arena_bytes"], found.arena_bytes)
        tiled = exported(max_arena="least")
        self.assertEqual(quantize.inspect(tiled.content).arena_bytes, tiled.report.arena_bytes)

    def test_the_page_plots_a_tiled_file(self):
        tiled, path = exported(max_arena="least"), pathlib.Path(self.get_temp_dir(), "page.html")
        quantize.compare(prepared(), tiled.content, IMAGES).save_html(path)
        self.assertIn("The RAM in use during each op", path.read_text())
        self.assertIn(f"arena: {tiled.report.arena_bytes:,} bytes", path.read_text())

    @parameterized.parameters(("ethos-u", "u55"), ("ethos-u85", "u85"))
    def test_vela_gives_the_figures_for_its_targets(self, target, accelerator):
        report = exported(target).report
        self.assertIsNone(report.arena_bytes)
        self.assertBetween(report.footprint.vela.sram_bytes, 48 * 48, 4 * 48 * 48 * 16)
        self.assertRegex(str(report), rf"Vela, for ethos-{accelerator}-\d+: [1-9][\d,]+ cycles")

    def test_vela_is_optional(self):
        with mock.patch.object(importlib.util, "find_spec", return_value=None):
            self.assertIsNone(quantize.inspect(prepared("ethos-u")).footprint.vela)


class BudgetTest(tf.test.TestCase, parameterized.TestCase):
    @needs_builds
    @parameterized.parameters("tflite-micro", "litert")
    def test_least_keeps_the_outputs_in_half_the_arena(self, target):
        whole, tiled = exported(target), exported(target, "least")
        (expected, before), (outputs, after) = run(whole, IMAGES[0]), run(tiled, IMAGES[0])
        self.assertEqual(outputs, expected)
        self.assertAllEqual(tiled(IMAGES), whole(IMAGES))
        self.assertLess(max(after), 0.5 * min(before))
        self.assertLessEqual(tiled.report.macs, 1.25 * MACS)
        for file, used in ((whole, before), (tiled, after)):
            self.assertBetween(file.report.arena_bytes, max(used), 1.1 * min(used))

    @needs_builds
    @parameterized.parameters(layers.LSTM, layers.GRU)
    def test_the_arena_covers_recurrent_layers(self, layer):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((24, 160)), layer(8, return_sequences=True)])
        x = normal(2, 24, 160) / 8
        file = File.export(quantize.prepare(model, x, target="tflite-micro", effort="fast"))
        self.assertIn("WHILE", file.ops)
        outputs, used = run(file, x[0])
        self.assertGreaterEqual(file.report.arena_bytes, max(used))
        self.assertEqual(file.report.macs, 24 * (160 + 8) * 8 * (4 if layer is layers.LSTM else 3))
        unplanned = File(file.content.replace(b"OfflineMemoryAllocation", b"_" * 23))
        self.assertEqual(outputs, run(unplanned, x[0])[0])

    def test_refusals_write_nothing(self):
        path = pathlib.Path(self.get_temp_dir(), "model.tflite")
        for target, options, message in (
            ("tflite-micro", {"max_arena": 2000}, r"The least found is [\d,]+ bytes"),
            ("ethos-u", {"max_arena": "least"}, "Vela tiles the file"),
            ("litert", {"max_arena": "least", "batch_size": None}, "needs fixed sizes"),
        ):
            with self.assertRaisesRegex(quantize.ExportError, message):
                quantize.export(prepared(target), path, **options)
        self.assertFalse(path.exists())

    def test_a_dynamic_range_file_has_no_arena(self):
        model = keras.Sequential([keras.Input((32,)), layers.Dense(64)])
        qmodel = quantize.prepare(model, normal(4, 32), activation_bits="dynamic", effort="fast")
        report = File.export(qmodel).report
        self.assertEqual((report.arena_bytes, report.macs), (None, 32 * 64))
        with self.assertRaisesRegex(quantize.ExportError, "cannot run float activations"):
            File.export(qmodel, max_arena="least")

    def test_a_wrong_tiling_is_caught(self):
        def without_overlap(window, rows):
            return rows

        spoiled = mock.patch.object(windows._SlidingSame, "read", without_overlap)
        model = keras.Sequential(
            [
                keras.Input(IMAGES.shape[1:]),
                layers.Conv2D(32, 1),
                layers.AveragePooling2D(3, 1, "same"),
                layers.Conv2D(1, 1),
            ]
        )
        qmodel = quantize.prepare(model, IMAGES, target="tflite-micro", effort="fast")
        with spoiled, self.assertRaisesRegex(quantize.ExportError, "Tiling changed"):
            File.export(qmodel, max_arena=60_000)


class Accumulator(tf.Module):
    def __init__(self):
        self.total = tf.Variable(tf.zeros([1, 6]), trainable=False, name="total")

    @tf.function(input_signature=[tf.TensorSpec([1, 6], name="x")])
    def __call__(self, x):
        return tf.matmul(self.total.assign(self.total + x), normal(6, 3))


class FirmwareTest(tf.test.TestCase, parameterized.TestCase):
    @unittest.skipUnless(firmware.ARCHIVE.exists(), "needs the sources of tflite-micro")
    def test_the_resolver_has_a_method_for_every_op(self):
        with tarfile.open(firmware.ARCHIVE) as archive:
            header = next(m for m in archive if m.name.endswith("/micro_mutable_op_resolver.h"))
            text = archive.extractfile(header).read().decode()
        pattern = r"TfLiteStatus (Add\w+)\([^{]*\{\s*return AddBuiltin\(\s*BuiltinOperator_(\w+)"
        methods = {code: method for method, code in re.findall(pattern, text)}
        used = map(resolver_method, TARGETS["tflite-micro"].float_operators)
        self.assertContainsSubset(used, re.findall(r"TfLiteStatus (Add\w+)", text))
        self.assertEqual({code: resolver_method(code) for code in methods}, methods)


@pytest.mark.slow
class SelfTestTest(tf.test.TestCase, parameterized.TestCase):
    @parameterized.parameters("host", "cortex-m4")
    def test_the_self_test_passes_in_the_reported_arena(self, board):
        if not firmware.can_build(board):
            self.skipTest("needs the sources of tflite-micro, and a compiler for the board")
        stateful = quantize.prepare(Accumulator(), normal(8, 6), target="tflite-micro")
        for qmodel, options in (
            (stateful, {"input_type": "float32", "output_type": "float32"}),
            (prepared(), {"max_arena": "least"}),
        ):
            header = pathlib.Path(self.get_temp_dir(), "model.h")
            report = quantize.export(qmodel, header, **options)
            self.assertIn(f"state_count = {int(qmodel is stateful)}", header.read_text())
            done = firmware.run(header.parent, board)
            self.assertIn(f"passed in {report.arena_bytes} bytes", done.stdout, done.stderr)
        first = re.compile(r"(?<=_test_output_0\[\] = \{\n  )0x..")
        header.write_text(first.sub(lambda byte: hex(int(byte[0], 16) ^ 0x40), header.read_text()))
        self.assertIn("FAILED", firmware.run(header.parent, board).stdout)
