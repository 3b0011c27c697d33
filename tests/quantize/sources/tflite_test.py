"""A float .tflite file as the source, against LiteRT's run of that file."""

import collections
import os
import pathlib
import tempfile

import flatbuffers
import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from flatbuffers import flexbuffers
from keras import layers

import quantize
from quantize import sources
from quantize.litert.decoding import DecodedFile
from tests.quantize.sources_helpers import normal, ops, randomize, run

OPS = tf.lite.OpsSet


def converted(function, *shapes, **options):
    """Returns the converter's file for a function or a Keras model."""
    traced = tf.function(lambda *xs: function(*xs), autograph=False)
    specs = [s if isinstance(s, tf.TensorSpec) else tf.TensorSpec(s) for s in shapes]
    converter = tf.lite.TFLiteConverter.from_concrete_functions(
        [traced.get_concrete_function(*specs)]
    )
    vars(converter).update(
        {key: v for key, v in options.items() if not key.startswith("supported")}
    )
    vars(converter.target_spec).update(
        {k: v for k, v in options.items() if k.startswith("supported")}
    )
    return converter.convert()


def in_litert(content, *inputs):
    lite = Interpreter(model_content=content)
    for x, port in zip(inputs, lite.get_input_details()):
        lite.resize_tensor_input(port["index"], x.shape)
    lite.allocate_tensors()
    for x, port in zip(inputs, lite.get_input_details()):
        lite.set_tensor(port["index"], x)
    lite.invoke()
    return [lite.get_tensor(port["index"]) for port in lite.get_output_details()]


def edited(content, edit):
    model = schema.ModelT.InitFromPackedBuf(content)
    edit(model)
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def codes(content):
    return collections.Counter(op.code for op in DecodedFile(content).graphs[0].operators)


def classifier():
    keras.utils.set_random_seed(0)
    stack = [
        layers.Conv2D(8, 3, 2, "same", name="stem"),
        layers.BatchNormalization(),
        layers.Activation("hard_swish"),
        layers.DepthwiseConv2D(3, depth_multiplier=2, activation="relu6"),
        layers.Conv2D(8, 1, groups=2, name="grouped"),
        layers.GlobalAveragePooling2D(),
        layers.Dense(4, name="head"),
    ]
    return randomize(keras.Sequential([keras.Input((12, 12, 3)), *stack]))


def convolutions(x):
    w = normal(3, 3, 4, 4)
    up = tf.nn.conv2d_transpose(x, normal(2, 3, 5, 4), [1, 16, 16, 5], 2)
    volume = tf.nn.conv3d(x[None], normal(1, 2, 2, 4, 3), [1] * 5, "SAME")
    return (
        tf.nn.conv2d(x, w, 1, "SAME", dilations=2),
        tf.nn.depthwise_conv2d(x, w[..., :2], [1, 2, 2, 1], "VALID") + normal(8),
        tf.nn.relu(up + normal(5)),
        volume,
        tf.nn.avg_pool2d(tf.pad(x, [[0, 0], [1, 1], [2, 0], [0, 0]], "REFLECT"), 3, 2, "SAME"),
        tf.nn.depth_to_space(tf.image.resize(x, (5, 11)), 2),
        tf.nn.lrn(x),
    )


def arithmetic(x):
    a, b = tf.split(x, [1, 3], -1)
    return (
        tf.nn.softmax(x * 0.3),
        tf.nn.gelu(x, True) / (tf.abs(a) + 1) - tf.nn.leaky_relu(x, 0.1),
        tf.math.log(tf.sqrt(tf.square(b) + 1)) + tf.math.l2_normalize(b, -1),
        tf.where(x > 0, tf.sin(x), -x)[:, ::-2, 1, None],
        tf.one_hot(tf.argmax(x, 1), 8),
        tf.gather(tf.cumsum(x, 2, reverse=True), [2, 0], axis=1),
        tf.math.top_k(x, 2).values,
        tf.matmul(x, x, transpose_b=True),
        tf.stack(tf.unstack(x, axis=3)[::-1], 1),
    )


def control_flow(x):
    step = lambda i, y: (i + 1, tf.tanh(y @ normal(4, 4)))  # noqa: E731
    y = tf.while_loop(lambda i, y: i < 3, step, (0, x))[1]
    return tf.cond(tf.reduce_sum(x) > 0, lambda: y * 2, lambda: y - 1)


def moments(x, axes):
    mean = tf.reduce_mean(x, axes)
    return mean, tf.reduce_mean(x * x, axes) - mean * mean


def flat_layer_norm(x):
    mean, variance = moments(x, [0, 2])
    scale = tf.math.rsqrt(variance + 1e-3)
    y = x * tf.reshape(scale, [1, -1, 1]) + tf.reshape(-mean * scale, [1, -1, 1])
    return tf.nn.relu(y * normal(8) + normal(8, seed=1))


def group_norm(x):
    mean, variance = moments(tf.reshape(x, [1, 2, 2, 8]), [2, 3])
    scale = tf.math.rsqrt(variance + 1e-5)
    spread = lambda v: tf.reshape(tf.broadcast_to(v[..., None], [1, 2, 2]), [1, 4, 1])  # noqa: E731
    factor = spread(scale) * normal(4, 1)
    return x * factor - spread(mean) * factor


def rms_norm(x):
    return x / tf.sqrt(tf.reduce_sum(x * x, 2) / 8 + 1e-6)[..., None]


def spelled_softmax(x):
    powers = tf.exp(x - tf.maximum(tf.reduce_max(x, 1), -np.inf))
    return powers / tf.reduce_sum(powers, 1)


def channels_first(x, rectify=tf.nn.relu):
    """As an exporter writes it: each convolution and pool between two transposes."""

    def in_nhwc(function, x):
        return tf.transpose(function(tf.transpose(x, [0, 2, 3, 1])), [0, 3, 1, 2])

    def conv(x, seed):
        kernel = normal(3, 3, x.shape[1], 4, seed=seed) / 5
        return in_nhwc(lambda x: tf.nn.conv2d(x, kernel, 1, "SAME"), x)

    a = conv(x, 0)
    gate = tf.sigmoid(tf.reduce_mean(a, [2, 3], keepdims=True))
    y = tf.concat([a * gate, tf.minimum(conv(a, 1) + a, normal(4, 1, 1))], 1)
    y = tf.pad(rectify(conv(y, 2)), [[0, 0], [0, 0], [1, 1], [1, 1]], constant_values=-np.inf)
    return tf.reduce_mean(in_nhwc(lambda x: tf.nn.max_pool2d(x, 3, 2, "VALID"), y), [2, 3])


class TfliteSourceTest(tf.test.TestCase, parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.path = self.folder / "int8.tflite"

    def same_function(self, content, *inputs, **keywords):
        program = sources.load(content, **keywords)
        for got, wanted in zip(run(program, inputs), in_litert(content, *inputs), strict=True):
            self.assertAllClose(got, wanted, rtol=1e-3, atol=1e-3)
        return program

    def sqnr(self, content, x):
        return quantize.compare(content, self.path, x, layers=False).sqnr

    @parameterized.parameters(convolutions, arithmetic, control_flow)
    def test_operators(self, function):
        self.same_function(converted(function, (1, 8, 8, 4)), normal(1, 8, 8, 4))

    def test_as_good_as_from_keras_and_trains(self):
        model, x = classifier(), normal(96, 12, 12, 3)
        source = self.folder / "float.tflite"
        source.write_bytes(converted(model, (1, 12, 12, 3)))
        direct = quantize.export(quantize.prepare(model, x[:64]), self.path)
        least = self.sqnr(source, x[64:]) - 1.5
        qmodel = quantize.prepare(source, x[:64])
        self.assertEqual(quantize.export(qmodel, self.path).ops, direct.ops)
        self.assertGreater(self.sqnr(source, x[64:]), least)
        self.assertIsNone(qmodel.program.batch_size)
        self.assertLen(qmodel.program.variables, 8)
        quantize.distill(qmodel, x, steps=2)

    @parameterized.named_parameters(
        (
            "float16",
            {"optimizations": [tf.lite.Optimize.DEFAULT], "supported_types": [tf.float16]},
            "DEQUANTIZE",
        ),
        ("sparse", {"optimizations": [tf.lite.Optimize.EXPERIMENTAL_SPARSITY]}, "DENSIFY"),
    )
    def test_packed_weights(self, options, unpacker):
        kept = np.random.default_rng(0).random((16, 32)) < 0.15
        filters = (normal(16, 32) * kept)[None, None]
        blocks = normal(32, 16) * np.repeat(kept.T[:8], 4, axis=0)
        content = converted(
            lambda x: tf.reshape(tf.nn.conv2d(x, filters, 1, "SAME"), [-1, 32]) @ blocks,
            (1, 2, 2, 16),
            **options,
        )
        self.assertIn(unpacker, codes(content))
        self.same_function(content, normal(1, 2, 2, 16))

    @parameterized.parameters(flat_layer_norm, group_norm, rms_norm)
    def test_norms_are_lowered_as_norms(self, function):
        content, x = converted(function, (1, 4, 8)), normal(64, 4, 8) + 1
        program = self.same_function(content, x[:1])
        self.assertNoCommonElements(ops(program), ["BroadcastTo", "Sum", "Sqrt", "Square"])
        quantize.export(quantize.prepare(content, x), self.path)
        self.assertGreater(self.sqnr(content, x), 28)

    def test_what_is_nearly_a_norm_stays(self):
        def with_a_floor(x):
            return x * tf.math.rsqrt(tf.maximum(tf.reduce_mean(x * x, 2, True), 0.5))

        self.same_function(converted(with_a_floor, (1, 4, 8)), normal(1, 4, 8) / 2)

    def test_softmax_along_channels(self):
        program = self.same_function(converted(spelled_softmax, (1, 4, 8)), normal(1, 4, 8))
        self.assertIn("Softmax", ops(program))

    @parameterized.parameters(tf.nn.relu, tf.tanh)
    def test_channels_first(self, rectify):
        content, x = (
            converted(lambda x: channels_first(x, rectify), (1, 3, 8, 8)),
            normal(64, 3, 8, 8),
        )
        self.assertGreater(codes(content)["TRANSPOSE"], 2)
        self.same_function(content, x[:1])
        report = quantize.export(quantize.prepare(content, x), self.path)
        self.assertEqual(report.ops["TRANSPOSE"], 1)
        self.assertNotIn("PADV2", report.ops)
        self.assertGreater(self.sqnr(content, x), 20)

    @parameterized.named_parameters(
        (
            "dilated_1d",
            lambda: layers.Conv1D(4, 3, dilation_rate=2, padding="causal"),
            (None, 9, 3),
        ),
        (
            "dilated_2d",
            lambda: layers.Conv2D(4, 3, dilation_rate=3, padding="same"),
            (None, 7, 8, 3),
        ),
        ("recurrent", lambda: layers.LSTM(4, return_sequences=True), (1, 3, 2)),
    )
    def test_same_operators_as_from_keras(self, layer, shape):
        model = randomize(keras.Sequential([keras.Input(batch_shape=shape), layer()]))
        content, x = (
            tf.lite.TFLiteConverter.from_keras_model(model).convert(),
            normal(16, *shape[1:]),
        )
        self.same_function(content, x[:1])
        direct, by_file = (
            quantize.export(quantize.prepare(source, x, effort="fast"), self.path).ops
            for source in (model, content)
        )
        self.assertLessEqual(by_file.keys(), direct.keys() | {"RESHAPE"})
        self.assertLessEqual(sum(by_file.values()), sum(direct.values()) + 2)

    def test_composite(self):
        """The converter writes a call as a loop's body, which stands in for a decomposition."""

        def as_composite(model):
            main, loop = model.subgraphs[0], model.subgraphs[0].operators[0]
            code = model.operatorCodes[loop.opcodeIndex]
            code.builtinCode, code.deprecatedBuiltinCode = (
                schema.BuiltinOperator.STABLEHLO_COMPOSITE,
                127,
            )
            loop.builtinOptions2Type = schema.BuiltinOptions2.StableHLOCompositeOptions
            loop.builtinOptions2 = options = schema.StableHLOCompositeOptionsT()
            options.name, options.decompositionSubgraphIndex = (
                "block",
                loop.builtinOptions.bodySubgraphIndex,
            )
            loop.builtinOptionsType, loop.builtinOptions = 0, None
            self.assertLen(main.operators, 1)

        def looped(x):
            return tf.while_loop(lambda y: y[0, 0] < 9, lambda y: [tf.exp(y) + 1], [x])[0]

        x = normal(1, 4)
        program = sources.load(edited(converted(looped, (1, 4)), as_composite))
        self.assertAllClose(run(program, [x])[0], np.exp(x) + 1)

    @pytest.mark.slow
    def test_fused_lstm(self):
        tf_keras = pytest.importorskip("tf_keras")
        model = tf_keras.Sequential(
            [tf_keras.Input((5, 3), 1), tf_keras.layers.LSTM(4, return_sequences=True)]
        )
        content, x = tf.lite.TFLiteConverter.from_keras_model(model).convert(), normal(64, 5, 3)
        self.assertIn("UNIDIRECTIONAL_SEQUENCE_LSTM", codes(content))
        self.same_function(content, x[:1])
        quantize.export(quantize.prepare(content, x), self.path)
        self.assertGreater(self.sqnr(content, x), 25)

    def test_select_tensorflow_ops_become_integer(self):
        function = lambda x: tf.math.erf(tf.roll(x, 1, 1))  # noqa: E731
        content = converted(
            function, (1, 8), supported_ops=[OPS.TFLITE_BUILTINS, OPS.SELECT_TF_OPS]
        )
        self.assertIn("FlexErf", codes(content))
        x = normal(64, 8)
        self.assertAllClose(run(sources.load(content), [x[:1]])[0], function(x[:1]))
        self.assertEmpty(quantize.export(quantize.prepare(content, x), self.path).floats)

    def test_variables_become_states(self):
        module = tf.Module()
        module.total = tf.Variable(tf.ones((1, 4)), name="total")
        module.add = tf.function(lambda x: module.total.assign_add(x) * 2)
        function = module.add.get_concrete_function(tf.TensorSpec((1, 4)))
        content = tf.lite.TFLiteConverter.from_concrete_functions([function], module).convert()
        (state,) = self.same_function(content, normal(1, 4)).states
        self.assertEqual(state.name, "total")
        self.assertAllEqual(state.initial, np.ones((1, 4)))

    def test_cutting_before_an_unknown_operator(self):
        def as_custom(model):
            code = model.operatorCodes[model.subgraphs[0].operators[-1].opcodeIndex]
            code.builtinCode = code.deprecatedBuiltinCode = schema.BuiltinOperator.CUSTOM
            code.customCode = "Boxes"

        function = lambda x: tf.sin(tf.tanh(tf.exp(x, name="first"), name="scores"))  # noqa: E731
        content, x = edited(converted(function, (1, 4)), as_custom), normal(1, 4)
        with self.assertRaisesRegex(quantize.ModelError, r"Boxes .*outputs=\['scores'\]"):
            sources.load(content)
        program = sources.load(content, inputs=["first"], outputs=["scores"])
        self.assertAllClose(run(program, [x])[0], np.tanh(x))
        with self.assertRaisesRegex(quantize.ModelError, "no tensor or layer 'score'.*scores"):
            sources.load(content, outputs=["score"])

    def test_ssd_postprocessing(self):
        options = {"max_detections": 3, "max_classes_per_detection": 1, "num_classes": 2}
        options |= {"nms_score_threshold": 0.1, "nms_iou_threshold": 0.5}
        options |= {f"{axis}_scale": 10.0 for axis in "yxhw"}

        def with_detections(model):
            main, anchors = model.subgraphs[0], np.abs(normal(6, 4))
            sources, first = [*main.outputs, len(main.tensors)], len(main.tensors) + 1
            main.tensors += [schema.TensorT([6, 4], buffer=len(model.buffers), name="anchors")]
            main.tensors += [schema.TensorT([], name=f"result_{i}") for i in range(4)]
            model.buffers.append(schema.BufferT(anchors.ravel().view(np.uint8)))
            main.outputs, stored = list(range(first, first + 4)), flexbuffers.Dumps(options)
            code = len(model.operatorCodes)
            main.operators.append(
                schema.OperatorT(code, sources, main.outputs, customOptions=stored)
            )
            model.operatorCodes.append(
                schema.OperatorCodeT(32, "TFLite_Detection_PostProcess", 1, 32)
            )

        heads = converted(lambda x: (x @ normal(5, 4), tf.sigmoid(x @ normal(5, 2))), (1, 6, 5))
        content, x = edited(heads, with_detections), normal(64, 6, 5)
        self.same_function(content, x[:1])
        report = quantize.export(quantize.prepare(content, x, allow_float=True), self.path)
        self.assertIn("TFLite_Detection_PostProcess", report.ops)

    def test_other_formats_are_named(self):
        content = converted(
            lambda x: x @ normal(64, 32), (1, 64), optimizations=[tf.lite.Optimize.DEFAULT]
        )
        for name, stored, message in (
            ("a.tflite", content, "already quantized .tflite.*float32 or float16"),
            ("a.onnx", b"\x08\x08", "ONNX.*onnx2tf"),
            ("a.pt", b"PK", "PyTorch.*litert-torch"),
            ("b.tflite", content[:200], "truncated"),
            ("c.tflite", b"", "truncated"),
        ):
            (self.folder / name).write_bytes(stored)
            with self.subTest(name), self.assertRaisesRegex(quantize.ModelError, message):
                sources.load(os.fspath(self.folder / name))

    def test_damage_gives_a_model_error(self):
        content = converted(lambda x: rms_norm(tf.nn.relu(x @ normal(2, 8) + 1)), (1, 2, 2))
        rng = np.random.default_rng(0)
        for place in rng.integers(len(content), size=60):
            damaged = bytearray(content)
            damaged[place] ^= 1 << rng.integers(8)
            try:
                sources.load(damaged)
            except quantize.ModelError:
                continue
