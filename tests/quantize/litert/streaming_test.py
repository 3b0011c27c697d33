"""A stream, driven as a user would drive it, against the file of the whole sequence."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized
from ai_edge_litert.interpreter import OpResolverType
from keras import layers as L

import quantize
from tests import runtimes
from tests.oracles import MODELS, File, decode, encode, normal, sqnr

STEPS = 12
REFERENCE = {"experimental_op_resolver_type": OpResolverType.BUILTIN_REF}


def tcn(x):
    x = L.Conv1D(4, 1)(x)
    for rate in (1, 2, 4):
        x = L.ReLU()(x + L.Conv1D(4, 3, padding="causal", dilation_rate=rate)(x))
    return L.Dense(3, "softmax")(x)


def branches(x):
    late, early = L.Conv1D(4, 3, activation="gelu")(x), L.Cropping1D((2, 0))(L.Dense(4)(x))
    return L.LayerNormalization()(L.Concatenate()([late + early, late]))


def strided(x):
    x = L.Conv1D(4, 2, padding="causal", bias_initializer="ones")(L.Conv1D(4, 3, 2)(x))
    return L.MaxPooling1D(2)(x)


def image(x):
    x = L.ZeroPadding2D(((2, 0), (1, 1)))(L.Reshape((STEPS, 3, 1))(x))
    return L.Conv2D(2, (1, 3), padding="same")(L.Conv2D(4, 3, (1, 2))(x))


def started(x):
    state = L.Lambda(lambda x: keras.ops.ones_like(x[:, 0]) / 2)(x)
    return L.GRU(3, return_sequences=True)(x, initial_state=state)


FRAMEWISE = {
    "tcn": tcn,
    "branches": branches,
    "strided": strided,
    "image": image,
    "upsampled": lambda x: L.UpSampling1D(2)(L.Conv1D(4, 3, 2, "causal")(x)),
    "recurrent": lambda x: L.GRU(4, return_sequences=True)(L.Conv1D(4, 3)(x)),
    "started": started,
}
HEADS = {
    "flattened": lambda x: L.Dense(3)(L.Flatten()(L.Conv1D(4, 3, 2)(x))),
    "averaged": lambda x: L.Dense(3)(L.GlobalAveragePooling1D()(L.Conv1D(4, 3)(x))),
    "pooled": lambda x: L.MaxPooling1D(STEPS - 2)(L.Conv1D(4, 3)(x)),
    "picked": lambda x: L.Conv1D(4, 3)(x)[:, -2],
}


def prepared(network, **options):
    keras.utils.set_random_seed(0)
    inputs, x = keras.Input((STEPS, 3)), normal(8, STEPS, 3)
    return x, quantize.prepare(keras.Model(inputs, network(inputs)), x, effort="fast", **options)


def feed(file, signal):
    """Returns the first output of each call, and the inputs of the last."""
    runner = file.interpreter(**REFERENCE).get_signature_runner()
    ports, (first, *names) = runner.get_input_details(), (p.name for p in file.report.inputs)
    output, size = file.report.outputs[0].name, ports[first]["shape"][1]
    states = {name: encode(ports[name], np.zeros(ports[name]["shape"])) for name in names}
    calls = []
    for start in range(0, len(signal), size):
        inputs = {first: encode(ports[first], signal[None, start : start + size]), **states}
        results = runner(**inputs)
        states = {name: results[f"{name}_next"] for name in names}
        calls.append(decode(runner.get_output_details()[output], results[output]))
    return calls, [decode(ports[name], codes) for name, codes in inputs.items()]


class StreamingTest(tf.test.TestCase, parameterized.TestCase):
    @parameterized.parameters(
        ("tcn", 1, 0),
        ("branches", 1, 2),
        ("strided", 4, 1),
        ("image", 3, 0),
        ("upsampled", 2, 0),
        ("recurrent", 1, 2),
        ("recurrent", 6, 2),
        ("started", 2, 0),
    )
    def test_gives_the_whole_sequence(self, name, frames, delay):
        x, qmodel = prepared(FRAMEWISE[name], target="tflite-micro")
        file, (whole,) = (
            File.export(qmodel, stream_frames=frames),
            File.export(qmodel)(x, **REFERENCE),
        )
        stated = re.search(r"delay of (\d+)", str(file.report))
        self.assertEqual(int(stated[1]) if stated else 0, delay)
        calls, last = feed(file, np.concatenate([x[3], x[4]]))
        self.assertAllEqual(np.concatenate(calls, 1)[0, delay:][: whole.shape[1]], whole[3])
        for build in filter(runtimes.is_available, runtimes.BUILDS):
            self.assertGreater(sqnr(calls[-1], runtimes.run_on(build, file, *last)[0]), 30, build)

    @parameterized.parameters(*HEADS)
    def test_a_head_follows_the_latest_window(self, name):
        x, qmodel = prepared(HEADS[name])
        signal = np.concatenate(x[:2])
        windows = np.stack([signal[i : i + STEPS] for i in range(0, STEPS + 1, 2)])
        calls, _ = feed(File.export(qmodel, stream_frames=2), signal)
        (whole,) = File.export(qmodel)(windows, **REFERENCE)
        self.assertAllEqual(np.concatenate(calls[STEPS // 2 - 1 :]), whole)

    def test_a_last_state_follows_all_frames(self):
        x, qmodel = prepared(lambda x: L.Dense(3)(L.LSTM(4)(L.Masking()(x))))
        x[1, 4:7] = 0
        calls, _ = feed(File.export(qmodel, stream_frames=3), x[1])
        self.assertAllEqual(calls[-1], File.export(qmodel)(x[1:2], **REFERENCE)[0])

    def test_no_frame_is_computed_twice(self):
        _, qmodel = prepared(tcn)
        whole, streamed = (File.export(qmodel, stream_frames=n).report for n in (None, 1))
        self.assertEqual(streamed.macs * STEPS, whole.macs)

    @parameterized.parameters(
        (lambda x: L.Conv1D(4, 3, padding="same", name="culprit")(x), "pads the end"),
        (lambda x: L.SimpleRNN(4, go_backwards=True, name="culprit")(x), "backwards"),
        (lambda x: x * L.GlobalAveragePooling1D(keepdims=True, name="culprit")(x), "future"),
        (lambda x: L.Attention(name="culprit")([x, x]), "future"),
    )
    def test_refuses_the_future(self, network, reason):
        with self.assertRaisesRegex(quantize.ExportError, f"'culprit/.*{reason}"):
            File.export(prepared(network)[1], stream_frames=1)

    def test_refuses_bad_arguments(self):
        _, qmodel = prepared(strided)
        for options, message in (
            ({"stream_frames": 6}, "multiple of 4"),
            ({"stream_frames": 0}, "positive integer"),
            ({"stream_frames": 4, "batch_size": None}, "fixed sizes"),
        ):
            with self.assertRaisesRegex(quantize.ExportError, message):
                File.export(qmodel, **options)

    @pytest.mark.slow
    def test_wake_word(self):
        if not MODELS.exists():
            self.skipTest("There are no shared models.")
        x = np.load(MODELS / "mlperf_tiny/str_ww_calibration_samples.npz")["specs"][:32]
        qmodel = quantize.prepare(MODELS / "mlperf_tiny/str_ww_ref_model.h5", x, effort="fast")
        whole, streamed = (File.export(qmodel, stream_frames=n) for n in (None, 1))
        self.assertLess(streamed.report.macs, whole.report.macs / 10)
        calls, _ = feed(streamed, np.concatenate(x))
        self.assertAllEqual(np.concatenate(calls[29::30]), whole(x, **REFERENCE)[0])
