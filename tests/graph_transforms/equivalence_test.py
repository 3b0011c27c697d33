"""Random graphs and real models keep their outputs, and a second run changes nothing."""

import random

import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from tensorflow.python.framework import convert_to_constants

from graph_transforms import read_graph
from tests.graph_transforms import support
from tests.graph_transforms.support import MODELS, batch_norm, build, conv, ops, ours, run, weights

PRESERVING = [
    "add_default_attributes",
    "backport_concatv2",
    "backport_tensor_array_v3",
    "drop_dead_branches",
    "flatten_atrous_conv",
    "fold_batch_norms",
    "fold_constants",
    "fold_old_batch_norms",
    "fuse_binary_into_following_affine",
    "fuse_binary_into_preceding_affine",
    "fuse_pad_and_conv",
    "fuse_resize_and_conv",
    "fuse_resize_pad_and_conv",
    "inline_partitionedcall",
    "merge_duplicate_nodes",
    "obfuscate_names",
    "optimize_for_inference",
    "propagate_data_types",
    "recover_dilated_conv",
    "remove_control_dependencies",
    "remove_device",
    "remove_nodes(op=Identity)",
    "remove_trivial_ops",
    "remove_unused_nodes",
    "sort_by_execution_order",
    "strip_unused_nodes",
    "unroll_loops",
]


def random_network(seed):
    rng = random.Random(seed)

    def w(*shape):
        array = tf.constant(weights(*shape, seed=rng.randrange(3), positive=len(shape) < 2))
        return tf.identity(array) if rng.random() < 0.3 else array

    def operand():
        return w(*rng.choice([(), (3,), (3,), (1, 1, 3), (6, 1), (6, 6, 3)]))

    def mirrored(x):
        return tf.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]], "REFLECT")

    def waiting(x, other):
        with tf.control_dependencies([other]):
            return tf.identity(x)

    def reshaped(x):
        return tf.reshape(tf.reshape(x, [tf.shape(x)[0], tf.shape(x)[1] * 18]), [-1, 6, 6, 3])

    layers = [
        lambda x, _: conv(x, w(3, 3, 3, 3)) / 3,
        lambda x, _: conv(x, w(1, 1, 3, 3)),
        lambda x, _: conv(mirrored(x), w(3, 3, 3, 3), "VALID") / 3,
        lambda x, _: conv(tf.raw_ops.ResizeBilinear(images=x, size=[7, 7]), w(2, 2, 3, 3), "VALID"),
        lambda x, _: tf.nn.depthwise_conv2d(x, w(2, 2, 3, 1), [1] * 4, "SAME", dilations=[2, 2]),
        lambda x, _: tf.nn.atrous_conv2d(x, w(2, 2, 3, 3), 2, "SAME"),
        lambda x, _: batch_norm(x),
        lambda x, _: tf.nn.bias_add(x, w(3)),
        lambda x, _: x * operand(),
        lambda x, _: operand() - x,
        lambda x, _: x / tf.exp(operand()),
        lambda x, _: tf.stop_gradient(x) * 1 + 0,
        lambda x, _: tf.transpose(tf.transpose(x, [0, 3, 1, 2]), [0, 2, 3, 1]),
        lambda x, _: tf.tanh(x) + tf.tanh(x),
        lambda x, _: reshaped(x),
        lambda x, other: tf.concat([x, other], 3)[..., ::2],
        lambda x, other: x + other,
        lambda x, other: tf.cond(w() > 1, lambda: x * 2, lambda: -other),
        lambda x, other: tf.cond(
            tf.reduce_sum(x) > 0, lambda: reshaped(x) + tf.exp(w(3)), lambda: other
        ),
        lambda x, _: tf.while_loop(lambda i, y: i < 2, lambda i, y: (i + 1, y * w(3)), [0, x])[1],
        lambda x, _: tf.function(lambda a: a - 1, autograph=False)(x),
        waiting,
    ]

    def function(x):
        values = [x]
        for _ in range(14):
            values.append(rng.choice(layers)(values[-1], rng.choice(values)))
        return values[-1]

    return build(function, (None if seed % 3 else 1, 6, 6, 3), v1_control_flow=seed % 2)


def _mfcc(frames):
    return {"Mfcc": weights(1, frames, 10)}, "labels_softmax"


FROZEN = {
    "arm_kws/Basic_LSTM_S.pb": _mfcc(49),
    "arm_kws/CNN_S.pb": _mfcc(49),
    "arm_kws/DNN_S.pb": _mfcc(25),
    "arm_kws/DS_CNN_M.pb": _mfcc(49),
    "arm_kws/DS_CNN_S.pb": _mfcc(49),
    "arm_kws/GRU_S.pb": _mfcc(25),
    "espcn/ESPCN_x2.pb": ({"IteratorGetNext": weights(1, 8, 8, 1)}, "NCHW_output"),
    "fsrcnn/FSRCNN_x2.pb": ({"IteratorGetNext": weights(1, 8, 8, 1)}, "NCHW_output"),
    "tf2onnx/lstm.pb": ({"X": weights(1, 784), "keep_prob": 1.0}, "output"),
    "utensor/quant_mnist.pb": ({"x": np.abs(weights(4, 784))}, "y_pred"),
    **dict.fromkeys(
        ("portrait_seg/frozen_inference_graph.pb", "portrait_seg/frozen_quant_inference_graph.pb"),
        ({"ImageTensor": np.uint8(weights(1, 32, 32, 3) * 127 + 128)}, "SemanticProbabilities"),
    ),
}


class EquivalenceTest(support.TransformTest, parameterized.TestCase):
    def check_each(self, graph_def, feeds, output, recipes, tolerance=1e-3):
        (expected,) = run(graph_def, feeds, [output])
        for recipe in recipes:
            with self.subTest(recipe):
                result = ours(graph_def, recipe, feeds, [output])
                if result != graph_def:
                    (actual,) = run(result, feeds, [output])
                    self.assertAllClose(expected, actual, rtol=tolerance, atol=tolerance)
                    if " " not in recipe:
                        self.assertSameGraph(result, ours(result, recipe, feeds, [output]))

    @parameterized.parameters(*range(10), 33, 151, 187)
    def test_random_graph(self, seed):
        mixed = " ".join(random.Random(seed).sample(PRESERVING, 12))
        x = weights(2 if seed % 3 else 1, 6, 6, 3)
        self.check_each(random_network(seed), {"x": x}, "y", [*PRESERVING, mixed])

    @parameterized.parameters(*FROZEN)
    def test_frozen_model(self, name):
        if not (MODELS / name).exists():
            self.skipTest("needs ../shared/models")
        feeds, output = FROZEN[name]
        self.check_each(read_graph(MODELS / name), feeds, output, PRESERVING)

    def test_keras_batch_norms_all_fold(self):
        import keras

        model = keras.Sequential([keras.Input((8, 8, 3))])
        for layer in (keras.layers.Conv2D(4, 3), keras.layers.DepthwiseConv2D(3, use_bias=False)):
            for item in (layer, keras.layers.BatchNormalization(), keras.layers.ReLU(6)):
                model.add(item)
        model.set_weights([weights(*array.shape, positive=True) - 0.45 for array in model.weights])
        function = tf.function(lambda x: tf.identity(model(x), name="y"), autograph=False)
        concrete = function.get_concrete_function(tf.TensorSpec((None, 8, 8, 3), name="x"))
        frozen = convert_to_constants.convert_variables_to_constants_v2(concrete)
        graph_def = frozen.graph.as_graph_def()
        usual = "remove_nodes(op=Identity) fold_constants fold_batch_norms fold_old_batch_norms"
        self.assertNotIn("Mul", ops(self.check(graph_def, usual)))
        self.assertEqual(
            ops(self.check(graph_def, "optimize_for_inference")),
            {
                "Placeholder": 1,
                "Const": 4,
                "Conv2D": 1,
                "DepthwiseConv2dNative": 1,
                "BiasAdd": 2,
                "Relu6": 2,
                "Identity": 1,
            },
        )
