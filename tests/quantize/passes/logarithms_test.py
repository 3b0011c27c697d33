"""Spectra that span more than a 16-bit square does, and sounds louder than the samples."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

import quantize
from tests.devices import run_on_micro
from tests.oracles import File, normal, sqnr

FILTERS = tf.signal.linear_to_mel_weight_matrix(8, 33, 8000, 80.0, 3800.0).numpy()
SOUNDS = normal(32, 256) * np.logspace(-3, 0, 32, dtype="float32")[:, None]  # 60 dB apart.


def magnitudes(x):
    return tf.abs(tf.signal.stft(x, 64, 32))


def power_bands(x):
    return tf.math.log(tf.tensordot(magnitudes(x) ** 2, FILTERS, 1) + 1e-9)


def magnitude_bands(x):
    return 2 * tf.math.log(tf.maximum(magnitudes(x) @ FILTERS, 1e-9))


def guarded_bins(x):
    return tf.math.log(magnitudes(x) + 1e-5)


def keras_bands(x):
    layer = keras.layers.MelSpectrogram(64, 32, num_mel_bins=8, top_db=200.0)
    return layer(x) * (np.log(10) / 10)


def power_bins(x):
    z = tf.signal.stft(x, 64, 32)
    return tf.math.log(tf.square(tf.math.real(z)) + tf.square(tf.math.imag(z)) + 1e-9)


class LogarithmsTest(tf.test.TestCase, parameterized.TestCase):
    def check_quiet_sounds(self, function, target):
        file = File.export(quantize.prepare(function, SOUNDS, target=target, activation_bits=16))
        (actual,) = run_on_micro(file, SOUNDS) if target == "tflite-micro" else file(SOUNDS)
        errors = np.abs(actual - function(SOUNDS))
        self.assertLess(max(np.median(errors), np.median(errors[:4])), 0.15)

    def test_quiet_sounds_keep_their_bands(self):
        self.check_quiet_sounds(power_bands, "tflite-micro")

    @parameterized.parameters(
        (power_bands, "litert"),
        (magnitude_bands, "tflite-micro"),
        (power_bins, "litert"),
        (guarded_bins, "ethos-u"),
        (keras_bands, "litert"),
    )
    @pytest.mark.slow
    def test_other_spellings(self, function, target):
        self.check_quiet_sounds(function, target)

    def test_sounds_may_be_twice_as_loud(self):
        sounds = normal(32, 256)
        file = File.export(quantize.prepare(magnitudes, sounds, effort="fast"))
        self.assertGreater(sqnr(magnitudes(2 * sounds), file(2 * sounds)), 25)
