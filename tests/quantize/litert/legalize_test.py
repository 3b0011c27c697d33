"""Each form that some runtime gets wrong, on those runtimes and against float TensorFlow."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized
from scipy import special

import quantize
from tests import devices, runtimes
from tests.oracles import File, normal, sqnr


def w(*shape):
    return normal(*shape, seed=1) * np.geomspace(0.3, 1, shape[-1], dtype=np.float32)


def spread(x, window, stride):
    sizes = [tf.shape(x)[0], x.shape[1] * stride, x.shape[2] * stride, 3]
    return tf.nn.conv2d_transpose(x, w(window, window, 3, 4), sizes, stride, "SAME")


def softmax(x):
    """Run eagerly, oneDNN's takes five axes at most."""
    return special.softmax(x, -1) if tf.executing_eagerly() else tf.nn.softmax(x)


def chosen(x, scale=1.0):
    return tf.where(x * scale > x[:, :1] * scale, x, 0.9 * x)


IMAGE, SIX_AXES = (6, 8, 4), (2, 3, 2, 3, 2)
FORMS = {
    "dense": (lambda x: x @ w(4, 5) + 1.0, (3, 4)),
    "dense_of_five_axes": (lambda x: x @ w(4, 5), (2, 3, 2, 4)),
    "least_of_rows": (lambda x: tf.minimum(tf.reduce_mean(x, [2, 3], True), x), IMAGE),
    "most_of_columns": (lambda x: tf.maximum(x, tf.reduce_mean(x, [1, 3], True)), IMAGE),
    "most_by_channel": (lambda x: tf.maximum(tf.reduce_mean(x, [2], True), x), IMAGE),
    "least_by_channel": (lambda x: tf.minimum(x, tf.reduce_mean(x, [1], True)), IMAGE),
    "long_dense": (lambda x: x @ w(70001, 2), (70001,)),
    "groups": (lambda x: tf.nn.conv2d(x, w(3, 3, 2, 24), 1, "SAME"), (5, 5, 24)),
    "stride_past_window": (lambda x: tf.nn.conv2d(x, w(3, 1, 4, 5), 3, "SAME"), (5, 9, 4)),
    "transposed_padding": (lambda x: spread(x, 4, 2), IMAGE),
    "transposed_activation": (
        lambda x: tf.concat([r := tf.nn.relu(spread(x, 2, 2)), -r], 1),
        IMAGE,
    ),
    "transpose": (lambda x: tf.transpose(x, [0, 5, 3, 1, 4, 2]), SIX_AXES),
    "alternating_broadcast": (
        lambda x: tf.matmul(x[:, :, :1], x[:, :1, :, :1], transpose_b=True),
        SIX_AXES,
    ),
    "pad_and_slice": (
        lambda x: tf.pad(x, [[0, 0], *[[1, 0]] * 5])[:, 1:, ::2, :, 1:, ::2],
        SIX_AXES,
    ),
    "join_and_split": (lambda x: tf.stack(tf.unstack(tf.concat([x, -x], 2), axis=3), 1), SIX_AXES),
    "reduce": (lambda x: tf.reduce_sum(x, [1, 3, 5]) + tf.reduce_max(x, [1, 3, 5]), SIX_AXES),
    "product": (lambda x: tf.matmul(x, softmax(x[:, :1]), transpose_b=True), SIX_AXES),
    "channel_padding": (
        lambda x: tf.nn.conv2d(tf.pad(x, [[0, 0]] * 3 + [[1, 2]]), normal(1, 1, 5, 3), 1, "VALID"),
        (4, 4, 2),
    ),
    "gather": (lambda x: tf.gather(x, [2, 0], axis=2), SIX_AXES),
    "root_and_log": (lambda x: tf.math.log(tf.sqrt(tf.abs(x) + 0.5)), IMAGE),
    "gelu": (tf.nn.gelu, IMAGE),
    "gelu_of_many": (tf.nn.gelu, (2**15,)),
    "tile": (lambda x: tf.tile(x, [1, 2, 1, 3]), IMAGE),
    "compare_large": (lambda x: chosen(x, 1e4), IMAGE),
    "compare_tiny": (lambda x: chosen(x, 1e-5), IMAGE),
    "compare_five_axes": (chosen, (3, 2, 2, 3)),
}
ON_NPU = {
    "channel_stride": (lambda x: x[..., ::2] - x[..., 1::2], IMAGE),
    "long_mean": (lambda x: tf.reduce_mean(x + 3 * x[:, :1], 1), (4099, 2)),
    "many_rows": (tf.nn.softmax, (256, 256, 2)),
    **{name: FORMS[name] for name in ("transpose", "alternating_broadcast", "pad_and_slice")},
}


def converted(form, **options):
    function, shape = form
    x = normal(8, *shape)
    file = File.export(quantize.prepare(function, x, effort="fast", **options))
    return file, x, function(tf.constant(x))


class LegalizeTest(tf.test.TestCase, parameterized.TestCase):
    def assertRightOn(self, names, form, **options):
        file, x, wanted = converted(form, **options)
        figure = sqnr(wanted, file(x))
        self.assertGreater(figure, 24)
        for name in runtimes.available(self, names):
            self.assertGreater(
                sqnr(wanted, runtimes.run_on(name, file, x)), min(figure - 2, 45), name
            )
        return file

    @parameterized.product(name=list(FORMS), bits=[8, 16])
    def test_tflite_micro(self, name, bits):
        self.assertRightOn(
            runtimes.BUILDS, FORMS[name], target="tflite-micro", activation_bits=bits
        )

    @parameterized.parameters((tf.sigmoid,), (tf.tanh,))
    def test_coarse_input_of_a_gate_on_tflite_micro(self, gate):
        x = np.float32([[-1200, 0, 1200, 600], [1200, 0, -1200, 0]])
        options = {"target": "tflite-micro", "rules": [{"pattern": "", "activation_bits": 8}]}
        file = File.export(
            quantize.prepare(lambda x: tf.concat([gate(x), x / 1200], 1), x, **options)
        )
        self.assertAllClose(devices.run_on_micro(file, x)[0][:, :4], gate(x), atol=0.02)

    def test_first_code_of_a_coarse_sigmoid_on_tflite_micro(self):
        x = np.float32([[-127, -1, 0, 1, 128], [128, 1, 0, -1, -127]]) * 4.1
        options = {"target": "tflite-micro", "rules": [{"pattern": "", "activation_bits": 8}]}
        qmodel = quantize.prepare(lambda x: (tf.sigmoid(x), x / 2), x, effort="fast", **options)
        self.assertAllClose(
            devices.run_on_micro(File.export(qmodel), x)[0], tf.sigmoid(x), atol=5e-3
        )

    def test_dense_with_one_scale_on_tflite_micro(self):
        self.assertRightOn(
            runtimes.BUILDS, FORMS["dense"], target="tflite-micro", per_channel=False
        )

    @parameterized.product(name=list(FORMS), bits=[8, 16])
    @pytest.mark.slow
    def test_older_litert(self, name, bits):
        self.assertRightOn(runtimes.WHEELS, FORMS[name], activation_bits=bits)

    @parameterized.named_parameters((name, form) for name, form in ON_NPU.items())
    def test_ethos_u(self, form):
        file, x, wanted = converted(form, target="ethos-u")
        self.assertGreater(sqnr(wanted, file(x)), 24)
        self.assertEmpty(devices.ops_left_on_cpu(file))

    @parameterized.parameters("compare_large", "compare_tiny", "gather")
    def test_ethos_u85(self, name):
        file, x, wanted = converted(FORMS[name], target="ethos-u85")
        self.assertGreater(sqnr(wanted, file(x)), 24)
        self.assertEmpty(devices.ops_left_on_cpu(file, "ethos-u85"))

    @parameterized.named_parameters(
        ("pool", lambda x: tf.nn.max_pool2d(x, [300, 1], 1, "VALID"), (310, 1, 1), "256 high"),
        ("scale", lambda x: x * 1e13, (4,), "no scale above"),
    )
    def test_prepare_refuses_what_vela_cannot_take(self, function, shape, reason):
        with self.assertRaisesRegex(quantize.UnsupportedError, reason):
            quantize.prepare(function, normal(8, *shape), target="ethos-u", effort="fast")

    def test_open_batch(self):
        function, shape = FORMS["compare_five_axes"]
        x = normal(8, *shape)
        file = File.export(quantize.prepare(function, x, activation_bits=16), batch_size=None)
        self.assertGreater(sqnr(function(x), file(x)), 40)


class OldestReleaseTest(tf.test.TestCase, parameterized.TestCase):
    @parameterized.parameters(
        (8, "tflite-runtime 2.14.0", "2.14.0"), (4, "ai-edge-litert 1.2.0", "2.20.0")
    )
    def test_report_and_metadata(self, bits, release, version):
        rules = [quantize.Rule(".", weight_bits=bits)]
        file, _, _ = converted(FORMS["dense"], rules=rules)
        stored = {bytes(entry.name): entry.buffer for entry in file.model.metadata}
        text = bytes(file.model.buffers[stored[b"min_runtime_version"]].data)
        self.assertEqual(text.rstrip(b"\0").decode(), version)
        self.assertIn(f"runs on {release} and later", str(file.report))

    def test_attention_has_no_zero_point_on_the_right(self):
        x = keras.Input((6, 8))
        values = keras.layers.Activation("sigmoid")(x)
        model = keras.Model(
            x, keras.layers.MultiHeadAttention(2, 4)(x, x) @ keras.ops.swapaxes(values, 1, 2)
        )
        samples = normal(32, 6, 8) + 1
        file = File.export(quantize.prepare(model, samples, effort="fast"))
        products = [
            op for op, name in zip(file.graph.operators, file.ops) if name == "BATCH_MATMUL"
        ]
        points = [file.graph.tensors[op.inputs[1]].quantization.zeroPoint[0] for op in products]
        self.assertEqual(points, [0, 0, 0])
        self.assertGreater(sqnr(model(samples), file(samples)), 22)
