"""Audio front ends and computed indices: the float graph after expansion, and then the file."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

import quantize
from graph_transforms.evaluation import evaluate
from graph_transforms.graph import Graph
from quantize.sources import load
from tests.devices import run_on_micro
from tests.oracles import File, normal, sqnr

RNG = np.random.default_rng(0)
COUNT = 48
X, ROWS, SOUND = normal(COUNT, 16), normal(COUNT, 10, 4, seed=1), normal(COUNT, 1200, seed=2)
IMAGE = tf.image.resize(normal(COUNT, 3, 3, 2), (8, 8)).numpy()
IDS = RNG.integers(0, 4, (COUNT, 10), "int32")
LENGTHS = RNG.integers(1, 11, COUNT, "int32")
MASK = np.tri(10, dtype="int32")[LENGTHS - 1]
CORNERS = np.sort(RNG.uniform(0.05, 0.95, (COUNT, 2, 2)), 1).reshape(COUNT, 4).astype("f")
FLOW = RNG.uniform(-1.5, 1.5, (COUNT, 8, 8, 2)).astype("f")
LOGITS = np.eye(5, dtype="f")[RNG.integers(0, 5, (COUNT, 10))] * 8 + normal(COUNT, 10, 5) / 2
# Rounding could swap two values that nearly tie for a maximum.
DISTINCT = np.argsort(normal(COUNT, 48)).reshape(COUNT, 4, 6, 2).astype("f") - 20
GAINS = (normal(9) + 1j * normal(9, seed=1)).astype("complex64")


def parts(z):
    return tf.stack([tf.math.real(z), tf.math.imag(z)], 1)


def complex_rows(x):
    return tf.complex(x, tf.reverse(x, [-1]) * 0.5)


def masked(x, length, polar):
    z = tf.signal.stft(x, length, length // 4)
    mask = tf.sigmoid(tf.abs(z) / 8)
    if polar:
        phase = tf.exp(1j * tf.cast(tf.math.angle(z), tf.complex64))
        return tf.signal.inverse_stft(
            tf.cast(mask * tf.abs(z), z.dtype) * phase, length, length // 4
        )
    return tf.signal.inverse_stft(z * tf.complex(mask, 0.3 * mask), length, length // 4)


def speech_commands(x):
    power = tf.raw_ops.AudioSpectrogram(
        input=tf.transpose(x), window_size=240, stride=160, magnitude_squared=True
    )
    return tf.raw_ops.Mfcc(spectrogram=power, sample_rate=16000, filterbank_channel_count=20)


def warp(image, flow):
    grid = np.stack(np.meshgrid(range(8), range(8), indexing="ij"), -1).astype("f")
    low = tf.clip_by_value(tf.floor(grid + flow), 0.0, 6.0)
    down, across = tf.split(tf.clip_by_value(grid + flow - low, 0.0, 1.0), 2, -1)
    pixels, starts = tf.reshape(image, [-1, 2]), 64 * tf.range(tf.shape(image)[0])[:, None, None]
    a, b, c, d = (
        tf.gather(pixels, starts + tf.cast((low[..., 0] + i) * 8 + low[..., 1] + j, tf.int32))
        for i in (0, 1)
        for j in (0, 1)
    )
    return (a + (b - a) * across) * (1 - down) + (c + (d - c) * across) * down


def crop(image, boxes, **options):
    return tf.image.crop_and_resize(image, boxes, tf.range(tf.shape(image)[0]), (3, 5), **options)


def unpool(x):
    y, places = tf.nn.max_pool_with_argmax(x, 2, 2, "SAME", include_batch_in_index=True)
    flat = tf.scatter_nd(
        tf.reshape(places, [-1, 1]), tf.reshape(2 * y, [-1]), [tf.size(x, tf.int64)]
    )
    return tf.reshape(flat, tf.shape(x))


def by_sample(reduce):
    def pool(rows, ids):
        count = tf.shape(ids)[0]
        return tf.reshape(reduce(rows, ids + 4 * tf.range(count)[:, None], 4 * count), [-1, 4, 4])

    return pool


def scattered(scatter):
    def write(rows, ids):
        samples = tf.broadcast_to(tf.range(tf.shape(ids)[0])[:, None], tf.shape(ids))
        return scatter(rows[:, :4], tf.stack([samples, ids], -1), 2 * rows)

    return write


def along_rows(function):
    return lambda x: tf.transpose(function(tf.transpose(x, [1, 0, 2])), [1, 0, 2])


def lengths(rounding):
    def halved(mask):
        return tf.cast(rounding((tf.cast(tf.reduce_sum(mask, 1), tf.float32) - 4) / 2), tf.int32)

    return halved


SORTED = [0, 0, 0, 1, 3, 3, 3, 3, 4, 4]
AUDIO = {
    **{f"dct_{n}": (lambda x, n=n: tf.signal.dct(x, n), [X]) for n in (1, 2, 3, 4)},
    "idct": (lambda x: tf.signal.idct(x, norm="ortho"), [X]),
    "fft": (lambda x: parts(tf.signal.fft(complex_rows(x))), [X]),
    "filter": (lambda x: tf.signal.irfft(tf.signal.rfft(x) * GAINS), [X]),
    "long_rfft": (lambda x: parts(tf.signal.rfft(x, [1024])), [SOUND]),
    "long_ifft": (lambda x: parts(tf.signal.ifft(complex_rows(x))), [SOUND]),
    "long_odd_irfft": (lambda x: tf.signal.irfft(complex_rows(x), [1001]), [SOUND]),
    "two_axes": (lambda x: tf.signal.irfft2d(tf.signal.rfft2d(x) * GAINS[:3]), [ROWS]),
    "shifted": (lambda x: tf.abs(tf.signal.fftshift(tf.signal.fft2d(complex_rows(x)), 2)), [ROWS]),
    "quotient": (lambda x: parts(tf.math.conj(complex_rows(x)) / (complex_rows(x) + 9)), [X]),
    "product": (lambda x: parts(complex_rows(x[:, :9]) @ np.outer(GAINS, GAINS)), [X]),
    "stft": (lambda x: tf.abs(tf.signal.stft(x, 100, 30, pad_end=True)), [SOUND]),
    "long_stft": (lambda x: tf.abs(tf.signal.stft(x, 400, 160)), [SOUND]),
    "complex_mask": (lambda x: masked(x, 64, False), [SOUND]),
    "magnitude_and_phase": (lambda x: masked(x, 512, True), [SOUND]),
    "keras_stft": (lambda x: keras.ops.istft(keras.ops.stft(x, 48, 16, 64), 48, 16, 64), [SOUND]),
    "speech_commands": (speech_commands, [SOUND]),
}
INDICES = {
    "warp": (warp, [IMAGE, FLOW]),
    "crop": (crop, [IMAGE, CORNERS]),
    "crop_outside": (
        lambda x: crop(x, tf.tile([[-0.2, 0.9, 1.0, 0.1]], [tf.shape(x)[0], 1]), method="nearest"),
        [IMAGE],
    ),
    "argmax_pool": (lambda x: tf.nn.max_pool_with_argmax(x, 3, 2, "SAME")[1], [IMAGE[:, 1:]]),
    "unpool": (unpool, [DISTINCT]),
    "update": (scattered(tf.tensor_scatter_nd_update), [ROWS, IDS]),
    "scatter_sub": (scattered(tf.tensor_scatter_nd_sub), [ROWS, IDS]),
    "scatter_max": (scattered(tf.tensor_scatter_nd_max), [ROWS, IDS]),
    "fixed_update": (
        along_rows(lambda x: tf.tensor_scatter_nd_update(x, [[7], [2]], x[:2])),
        [ROWS],
    ),
    "segment_mean": (by_sample(tf.math.unsorted_segment_mean), [ROWS, IDS]),
    "segment_max": (
        by_sample(lambda *a: tf.nn.relu(tf.math.unsorted_segment_max(*a))),
        [ROWS, IDS],
    ),
    "sorted_min": (along_rows(lambda x: tf.math.segment_min(x, SORTED)), [ROWS]),
    "sparse_mean": (along_rows(lambda x: tf.sparse.segment_mean(x, IDS[0], SORTED)), [ROWS]),
    "ctc": (lambda x, n: keras.ops.ctc_decode(x, n, mask_index=4)[0][0], [LOGITS, LENGTHS]),
    "ctc_score": (lambda x, n: keras.ops.ctc_decode(x, n)[1], [LOGITS, LENGTHS]),
    **{f"length_{f.__name__}": (lengths(f), [MASK]) for f in (tf.floor, tf.math.ceil, tf.round)},
    "length_cut": (lengths(tf.identity), [MASK]),
}
CASES = AUDIO | INDICES
QUICK = ("dct_2", "stft", "warp", "segment_mean", "ctc", "length_floor")
# tflite-micro divides no integers.
NOT_ON_MICRO = tuple(name for name in CASES if name.startswith("length"))


def traced(function, inputs):
    specs = [tf.TensorSpec((None, *x.shape[1:]), x.dtype) for x in inputs]
    return tf.function(function, input_signature=specs, autograph=False)


def run(program, inputs):
    graph = Graph(program.graph_def, [port.tensor for port in program.outputs])
    feeds = {graph.value(port.tensor): x for port, x in zip(program.inputs, inputs)}
    feeds |= {graph.value(v.tensor): v.value for v in program.variables}
    return evaluate(graph, graph.outputs, feeds)


def named(names):
    return parameterized.named_parameters((name, *CASES[name]) for name in names)


class ExpansionsTest(tf.test.TestCase, parameterized.TestCase):
    @named(CASES)
    def test_float_graph_computes_the_same(self, function, inputs):
        program = load(traced(function, inputs))
        actual = run(program, [x[:5] for x in inputs])
        self.assertGreater(sqnr(function(*(x[:5] for x in inputs)), actual), 90)
        self.assertFalse(
            [n.op for n in program.graph_def.node if "FFT" in n.op or "Complex" in n.op]
        )

    @parameterized.parameters((None, 32), (None, 48), (1200, 48))
    def test_a_short_stft_is_a_convolution(self, length, hop):
        def function(x):
            return tf.abs(tf.signal.stft(tf.cast(x, tf.float64), 64, hop))

        program = load(tf.function(function, input_signature=[tf.TensorSpec((None, length))]))
        self.assertEqual([node.op for node in program.graph_def.node].count("Conv2D"), 2)
        self.assertGreater(sqnr(function(SOUND), run(program, [SOUND])), 90)

    def check_file(self, function, inputs, target):
        qmodel = quantize.prepare(
            traced(function, inputs), tuple(inputs), target=target, effort="fast"
        )
        file, held = File.export(qmodel), [x[:16] for x in inputs]
        (actual,) = run_on_micro(file, *held) if target == "tflite-micro" else file(*held)
        wanted = function(*held).numpy()
        self.assertNotIn("FLOAT32", file.types)
        if wanted.dtype.kind == "f":
            self.assertGreater(sqnr(wanted, actual), 20)
        else:
            self.assertGreater(np.mean(wanted == actual), 0.9)

    @named(QUICK)
    def test_file(self, function, inputs):
        self.check_file(function, inputs, "litert")

    @pytest.mark.slow
    @named(name for name in NOT_ON_MICRO if name not in QUICK)
    def test_other_files(self, function, inputs):
        self.check_file(function, inputs, "litert")

    @pytest.mark.slow
    @named(name for name in CASES if name not in NOT_ON_MICRO)
    def test_on_micro(self, function, inputs):
        """Export checks each of these files in LiteRT too."""
        self.check_file(function, inputs, "tflite-micro")
