"""Quantizes models that take raw audio, and runs their files on speech from espeak-ng.

python -m benchmarks.audio [--models=power,magnitude,dtln] [--dtln=model.h5] [--clips=500]

"power" and "magnitude" are keyword models that compute MFCCs from that kind of spectrum. They are
trained here, and run in tflite-micro. "dtln" is the denoiser of github.com/breizhn/DTLN with the
weights in its pretrained_model/model.h5, and runs in LiteRT.
"""

from __future__ import annotations

import functools
import io
import subprocess
import sys
import wave
from typing import Any

import h5py
import keras
import numpy as np
import tensorflow as tf
from absl import flags
from keras import layers

import quantize
from graph_transforms import commands
from tests.devices import run_on_micro
from tests.oracles import File, sqnr

RATE = 16000
WORDS = ("yes", "no", "go", "up", "down", "left", "right", "on", "off", "stop")
VOICES = [f"en-{a}+{v}" for a in ("us", "gb") for v in ("m1", "m3", "m5", "m7", "f1", "f2", "f4")]


@functools.cache
def spoken(word: str, voice: str, speed: int) -> np.ndarray:
    command = ["espeak-ng", "--stdout", "-v", voice, "-s", str(speed), word]
    with wave.open(io.BytesIO(subprocess.check_output(command))) as file:
        samples = np.trim_zeros(np.frombuffer(file.readframes(10**6), "<i2")) / 2**15
        return np.fft.irfft(np.fft.rfft(samples), len(samples) * RATE // file.getframerate())


def clips(count: int, seed: int, decibels: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """Returns seconds with one word each, 20 dB apart in loudness, this far over pink noise."""
    rng = np.random.default_rng(seed)
    labels, sounds = rng.integers(len(WORDS), size=count), np.zeros((count, RATE), np.float32)
    for sound, label in zip(sounds, labels):
        word = spoken(WORDS[label], rng.choice(VOICES), rng.choice([130, 180]))[: RATE - 1]
        noise = np.fft.irfft(
            np.fft.rfft(rng.normal(size=RATE)) / np.sqrt(np.arange(RATE // 2 + 1) + 50)
        )
        sound += noise / noise.std() * word.std() * 10 ** (-rng.uniform(*decibels) / 20)
        start = rng.integers(RATE - len(word))
        sound[start : start + len(word)] += word
        sound *= 10 ** rng.uniform(-1, 0)
    return sounds, labels


def mfccs(sounds: tf.Tensor, kind: str) -> tf.Tensor:
    spectra = tf.abs(tf.signal.stft(sounds, 480, 320))
    filters = tf.signal.linear_to_mel_weight_matrix(40, 257, RATE, 20.0, 7600.0)
    bands = tf.tensordot(tf.square(spectra) if kind == "power" else spectra, filters, 1)
    return tf.signal.mfccs_from_log_mel_spectrograms(tf.math.log(bands + 1e-6))[..., :13]


def keywords(kind: str, count: int) -> str:
    keras.utils.set_random_seed(0)
    (sounds, labels), (held, truth) = clips(3000, 0, (-8, 50)), clips(count, 1, (-8, 50))
    features = np.concatenate([mfccs(part, kind) for part in np.split(sounds, 30)])
    classifier = keras.Sequential(
        [
            keras.Input(features.shape[1:]),
            layers.Normalization(mean=features.mean((0, 1)), variance=features.var((0, 1))),
            *(layers.Conv1D(32, 5, 2, activation="relu") for _ in range(2)),
            layers.GlobalMaxPooling1D(),
            layers.Dense(len(WORDS)),
        ]
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    classifier.compile(keras.optimizers.Adam(3e-3), loss, steps_per_execution=16)
    classifier.fit(features, labels, epochs=12, verbose=0)

    def model(sounds: tf.Tensor) -> tf.Tensor:
        return classifier(mfccs(sounds, kind))

    file = File.export(quantize.prepare(model, sounds[:128], target="tflite-micro"))
    wanted, (actual,) = model(held).numpy(), run_on_micro(file, held)
    before, after = (np.mean(y.argmax(1) == truth) for y in (wanted, actual))
    result = f"{after:.1%} right (float {before:.1%}), {sqnr(wanted, actual):.1f} dB"
    return _row(f"keywords, {kind} MFCCs", file, f"{result}, arena {file.report.arena_bytes:,}")


def dtln(path: str) -> Any:
    with h5py.File(path) as file:
        stored = {n: {k: v[()] for k, v in file[n].get(n, {}).items()} for n in file}

    def loaded(name: str, layer: Any, inputs: int) -> Any:
        layer.build((None, None, inputs))
        layer.set_weights([stored[name][f"{w.name}:0"] for w in layer.weights])
        return layer

    def mask(lstms: tuple[str, str], dense: str, size: int) -> Any:
        cells = (
            loaded(n, layers.LSTM(128, return_sequences=True), i)
            for n, i in zip(lstms, (size, 128))
        )
        return keras.Sequential([*cells, loaded(dense, layers.Dense(size, "sigmoid"), 128)])

    first, second = (
        mask(("lstm", "lstm_1"), "dense", 257),
        mask(("lstm_2", "lstm_3"), "dense_1", 256),
    )
    encode = loaded("conv1d", layers.Conv1D(256, 1, use_bias=False), 512)
    decode = loaded("conv1d_1", layers.Conv1D(512, 1, use_bias=False), 256)
    norm = loaded("layer_normalization", layers.LayerNormalization(epsilon=1e-7), 256)

    def model(sounds: tf.Tensor) -> tf.Tensor:
        spectra = tf.signal.rfft(tf.signal.frame(sounds, 512, 128))
        size, phase = tf.abs(spectra), tf.cast(tf.math.angle(spectra), tf.complex64)
        codes = encode(
            tf.signal.irfft(tf.cast(size * first(size), tf.complex64) * tf.exp(1j * phase))
        )
        return tf.signal.overlap_and_add(decode(codes * second(norm(codes))), 128)

    model(tf.zeros((1, 512)))
    return model


def denoiser(path: str, length: int) -> str:
    middle = slice((RATE - length) // 2, (RATE + length) // 2)
    model, sounds, held = dtln(path), *(clips(32, seed, (0, 20))[0][:, middle] for seed in (0, 1))
    file = File.export(quantize.prepare(model, sounds))
    usual, loud = (sqnr(model(gain * held), file(gain * held)) for gain in (1, 2))
    return _row("DTLN", file, f"{usual:.1f} dB, and {loud:.1f} dB when twice as loud")


def _row(name: str, file: File, result: str) -> str:
    assert "FLOAT32" not in file.types
    cells = name, file.report.inputs[0].dtype, len(file.ops), f"{len(file.content):,}", result
    return f"| {' | '.join(map(str, cells))} |"


def main() -> int:
    values = flags.FlagValues()
    flags.DEFINE_list("models", "power,magnitude,dtln", "Which to measure.", flag_values=values)
    flags.DEFINE_string("dtln", None, "DTLN's weights. Without them, it is left out.", values)
    flags.DEFINE_integer("clips", 500, "How many keywords to test on.", 1, None, values)
    flags.DEFINE_integer("length", 4096, "The samples in a clip for DTLN.", 512, RATE, values)

    def run(_: list[str]) -> None:
        print("| Model | Input | Operators | Bytes | Result |\n|---|---|--:|--:|---|")
        for name in values.models:
            if name != "dtln":
                print(keywords(name, values.clips), flush=True)
            elif values.dtln:
                print(denoiser(values.dtln, values.length), flush=True)

    return commands.run(run, values, __doc__)


if __name__ == "__main__":
    sys.exit(main())
