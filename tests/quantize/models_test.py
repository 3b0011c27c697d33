"""Whole models: the zoo, keras.applications, random architectures and published networks."""

import hypothesis
import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized
from ai_edge_litert.interpreter import OpResolverType
from hypothesis import strategies as st

import quantize
from tests import devices, runtimes, zoo
from tests.oracles import MODELS, File, normal, sqnr, steps_apart

# With random weights these amplify one rounding flip, so only the op-by-op check applies.
CHAOTIC = (
    *("mobilenet_v1", "mobilenet_v2", "mobilenet_v3_small"),
    *("efficientnet_b0", "resnet50_v2", "densenet121"),
)
SMALL = [name for name in zoo.ZOO if name not in CHAOTIC]
NO_GATHER = [name for name in SMALL if name != "text_cnn"]


def built(name, count=32):
    keras.utils.set_random_seed(0)
    model, shapes, dtypes = zoo.ZOO[name](keras)
    inputs = zoo.samples(shapes, dtypes, count, seed=0)
    zoo.settle(model, inputs)
    return model, inputs


def unlisted(inputs):
    return inputs if len(inputs) > 1 else inputs[0]


class ModelTest(tf.test.TestCase, parameterized.TestCase):
    def assertFullyInteger(self, file):
        self.assertNotIn("FLOAT32", file.types)
        self.assertNoCommonElements(["WHILE", "SHAPE"], file.ops)

    @parameterized.parameters(SMALL)
    def test_small_zoo_model_trains_and_exports(self, name):
        model, inputs = built(name)
        wanted = model(unlisted(inputs))
        qmodel = quantize.prepare(model, inputs)
        before = File.export(qmodel)
        qmodel.compile(keras.optimizers.Adam(1e-5), "mse")
        qmodel.fit(unlisted(inputs), wanted, batch_size=16, verbose=0)
        file = File.export(qmodel)
        self.assertNotEqual(before.content, file.content)
        self.assertFullyInteger(file)
        limit = 1 if "INT16" in file.types else 0.5  # 16-bit tables are within two of their steps.
        self.assertLess(steps_apart(file, file(*inputs), qmodel(unlisted(inputs))), limit)
        self.assertGreater(sqnr(wanted, file(*inputs)), 15)

    @parameterized.parameters(*CHAOTIC)
    @pytest.mark.slow
    def test_deep_zoo_model_trains_and_exports(self, name):
        model, inputs = built(name, 8)
        qmodel = quantize.prepare(model, inputs, effort="fast")
        qmodel.compile(keras.optimizers.Adam(1e-5), "mse")
        history = qmodel.fit(inputs[0], np.zeros((8, zoo.CLASSES)), verbose=0)
        self.assertTrue(np.isfinite(history.history["loss"][0]))
        file = File.export(qmodel)
        self.assertFullyInteger(file)
        self.assertLessEqual(file.report.mismatch, 1)

    @parameterized.parameters(SMALL)
    def test_zoo_model_runs_in_tflite_micro(self, name):
        model, inputs = built(name, 4)
        file = File.export(quantize.prepare(model, inputs, target="tflite-micro", effort="fast"))
        wanted = file(*inputs, experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
        self.assertLess(steps_apart(file, devices.run_on_micro(file, *inputs), wanted), 0.5)
        for build in filter(runtimes.is_available, runtimes.BUILDS):
            self.assertLess(steps_apart(file, runtimes.run_on(build, file, *inputs), wanted), 0.5)

    @parameterized.parameters(*CHAOTIC)
    @pytest.mark.slow
    def test_deep_zoo_model_runs_in_tflite_micro(self, name):
        model, (images,) = built(name, 4)
        file = File.export(quantize.prepare(model, images, target="tflite-micro", effort="fast"))
        self.assertLessEqual(devices.first_difference_on_micro(file, images[0]), 1)
        for build in filter(runtimes.is_available, runtimes.BUILDS):
            actual = runtimes.run_on(build, file, images[:1])
            self.assertAllClose(actual, devices.run_on_micro(file, images[:1]), msg=build)

    def assertRunsOnEthosU(self, name):
        model, inputs = built(name, 4)
        file = File.export(quantize.prepare(model, inputs, target="ethos-u", effort="fast"))
        self.assertEmpty(devices.ops_left_on_cpu(file))

    @parameterized.parameters(*NO_GATHER)
    def test_zoo_model_runs_wholly_on_ethos_u(self, name):
        self.assertRunsOnEthosU(name)

    @parameterized.parameters(*CHAOTIC)
    @pytest.mark.slow
    def test_deep_zoo_model_runs_wholly_on_ethos_u(self, name):
        self.assertRunsOnEthosU(name)

    def test_ethos_u_refuses_an_embedding_by_name(self):
        with self.assertRaisesRegex(quantize.UnsupportedError, "embedding.*GATHER"):
            quantize.prepare(*built("text_cnn"), target="ethos-u")

    # The zoo has the other families.
    @parameterized.parameters(
        ("ConvNeXtTiny", 32),
        ("EfficientNetV2B0", 32),
        ("InceptionResNetV2", 75),
        ("InceptionV3", 75),
        ("NASNetMobile", 32),
        ("ResNet50", 32),
        ("VGG16", 32),
        ("Xception", 71),
    )
    @pytest.mark.slow
    def test_application_exports(self, name, size):
        keras.utils.set_random_seed(0)
        model = getattr(keras.applications, name)(
            weights=None, input_shape=(size, size, 3), classes=9
        )
        images = normal(4, size, size, 3) * 50 + 120
        zoo.settle(model, [images])
        file = File.export(quantize.prepare(model, images, effort="fast"))
        self.assertFullyInteger(file)
        self.assertLessEqual(file.report.mismatch, 1 if name != "ConvNeXtTiny" else 3)


L = keras.layers
ACTIVATIONS = [None, "relu", "relu6", "sigmoid", "tanh", "swish", "gelu", "elu", "hard_swish"]
BLOCKS = [
    lambda x, n, f: L.Conv2D(n, 3, n % 2 + 1, "same", activation=f)(x),
    lambda x, n, f: L.Conv2D(n, 2, padding="same", dilation_rate=2, activation=f)(x),
    lambda x, n, f: L.DepthwiseConv2D(3, padding="same", depth_multiplier=n % 2 + 1)(x),
    lambda x, n, f: L.Conv2DTranspose(n, 3, 2, "same", activation=f)(x),
    lambda x, n, f: L.Dense(n, f, bias_initializer="random_normal")(x),
    lambda x, n, f: L.Activation(f)(L.BatchNormalization(gamma_initializer="random_normal")(x)),
    lambda x, n, f: L.LayerNormalization()(x),
    lambda x, n, f: L.MaxPooling2D(2, padding="same")(x),
    lambda x, n, f: L.AveragePooling2D(3, 1, "same")(x),
    lambda x, n, f: L.UpSampling2D(interpolation="bilinear" if n % 2 else "nearest")(x),
    lambda x, n, f: L.Add()([x, L.Conv2D(x.shape[-1], 1, activation=f)(x)]),
    lambda x, n, f: L.Concatenate()([x, L.Conv2D(n, 1, activation=f)(x)]),
    lambda x, n, f: x * L.Dense(x.shape[-1], f)(L.GlobalAveragePooling2D(keepdims=True)(x)),
    lambda x, n, f: L.Rescaling(10.0 ** (n - 4))(x),
    lambda x, n, f: L.ZeroPadding2D(((0, 1), (n % 3, 0)))(L.Dropout(0.2)(x)),
]


class RandomArchitectureTest(tf.test.TestCase):
    @hypothesis.settings(max_examples=40, deadline=None, derandomize=True, database=None)
    @hypothesis.given(
        blocks=st.lists(
            st.tuples(
                st.integers(0, len(BLOCKS) - 1), st.integers(1, 7), st.sampled_from(ACTIVATIONS)
            ),
            min_size=2,
            max_size=6,
        ),
        bits=st.sampled_from([(8, 8), (8, 8), (4, 8), (8, 16)]),
        exponent=st.sampled_from([0, 0, -6, -3, 3]),
    )
    def test_each_op_is_within_its_tolerance(self, blocks, bits, exponent):
        keras.utils.set_random_seed(0)
        x = inputs = keras.Input((7, 6, 3))
        for index, size, activation in blocks:
            x = BLOCKS[index](x, size, activation)
        samples = normal(8, 7, 6, 3) * 10.0**exponent
        qmodel = quantize.prepare(
            keras.Model(inputs, x), samples, weight_bits=bits[0], activation_bits=bits[1]
        )
        file = File.export(qmodel)  # It raises if any op is past its row's tolerance.
        self.assertNotIn("FLOAT32", file.types)
        self.assertTrue(np.isfinite(file(samples)[0]).all())
        if bits[1] == 8 and "RSQRT" not in file.ops:
            self.assertLessEqual(file.report.mismatch, 1)


@pytest.mark.slow
class PublishedModelTest(tf.test.TestCase, parameterized.TestCase):
    def setUp(self):
        super().setUp()
        if not MODELS.exists():
            self.skipTest("the published models are not beside the checkout")

    def top_1(self, model, features, stride=1, **options):
        with np.load(MODELS / "speech_commands" / features) as clips:
            x, y = clips["x"][:, ::stride], clips["y"]
        file = File.export(quantize.prepare(MODELS / model, x[:1000], **options))
        self.assertNotIn("FLOAT32", file.types)
        return 100 * np.mean(file(x[1000:])[0].argmax(1) == y[1000:])

    def test_mlperf_keywords(self):
        self.assertGreaterEqual(
            self.top_1("mlperf_tiny/kws_ref_model", "mlperf_mfcc_49x10.npz"), 91.7
        )

    @parameterized.parameters(("Basic_LSTM_S", 1, 85.37), ("GRU_S", 2, 87.04))
    def test_recurrent_keywords(self, name, stride, float_top_1):
        ends = {"inputs": ["Mfcc"], "outputs": ["labels_softmax"]}
        top_1 = self.top_1(f"arm_kws/{name}.pb", "arm_mfcc_49x10.npz", stride, **ends)
        self.assertGreater(top_1, float_top_1 - 1)

    @parameterized.parameters(
        ("mlperf_tiny/vww_96.h5", (96, 96, 3), {}),
        ("mlperf_tiny/str_ww_ref_model.h5", (30, 1, 40), {}),
        ("mlperf_tiny/ad01/ad01.h5", (640,), {}),
        ("hand_gesture/keypoint_classifier.hdf5", (42,), {}),
        ("arm_kws/DS_CNN_S.pb", (49, 10), {"inputs": ["Mfcc"]}),
        ("arm_kws/CNN_S.pb", (49, 10), {"inputs": ["Mfcc"]}),
        ("arm_kws/DNN_S.pb", (25, 10), {"inputs": ["Mfcc"]}),
        (
            "espcn/ESPCN_x2.pb",
            (9, 9, 1),
            {"inputs": ["IteratorGetNext"], "outputs": ["NCHW_output"]},
        ),
        (
            "fsrcnn/FSRCNN_x2.pb",
            (9, 9, 1),
            {"inputs": ["IteratorGetNext"], "outputs": ["NCHW_output"]},
        ),
        ("tf2onnx/lstm.pb", (784,), {"outputs": ["output"], "feeds": {"keep_prob": 1.0}}),
    )
    def test_converts(self, model, shape, options):
        samples = np.random.default_rng(0).random((16, *shape))
        file = File.export(quantize.prepare(MODELS / model, samples, effort="fast", **options))
        self.assertNotIn("FLOAT32", file.types)
        self.assertLessEqual(file.report.mismatch, 16 if "INT16" in file.types else 1)
