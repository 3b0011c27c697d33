"""One or more small functions for each kernel and each composition. Add a case with each row."""

import dataclasses

import keras
import numpy as np
import tensorflow as tf

from tests.oracles import normal

IMAGE = (6, 8, 4)
SEQUENCE = (6, 4)
CASES = {}


@dataclasses.dataclass
class Case:
    function: object
    ops: str  # What the file holds for LiteRT at W8A8, besides reshapes. "..." allows more.
    shapes: tuple
    decibels: float  # The least SQNR from float at W8A8.

    def samples(self, count=12):
        return [normal(count, *shape, seed=i) for i, shape in enumerate(self.shapes)]


def case(name, function, ops, *shapes, decibels=25):
    CASES[name] = Case(function, ops, shapes or (IMAGE,), decibels)


def w(*shape):
    return normal(*shape, seed=sum(shape)) / 2


def positive(x):
    return tf.abs(x) + 0.5


def batch_norm(x, channels=5, data_format="NHWC"):
    gamma, beta, mean, variance = np.abs(w(4, channels)) + 0.3
    return tf.compat.v1.nn.fused_batch_norm(
        x, gamma, beta, mean, variance, is_training=False, data_format=data_format
    )[0]


def conv(x, strides=1, padding="SAME", **options):
    return tf.nn.conv2d(x, w(3, 3, 4, 5), strides, padding, **options)


def transposed(x, padding="SAME", size=(12, 16)):
    return tf.nn.conv2d_transpose(x, w(3, 3, 5, 4), [tf.shape(x)[0], *size, 5], 2, padding)


def depthwise(x, multiplier=1, strides=1, **options):
    weights = w(3, 3, 4, multiplier)
    return tf.nn.depthwise_conv2d(x, weights, [1, strides, strides, 1], "SAME", **options)


def layer_norm(x):
    mean, variance = tf.nn.moments(x, [-1], keepdims=True)
    return tf.nn.batch_normalization(x, mean, variance, w(16), w(16) + 1, 1e-3)


def attention(x, mask):
    return tf.nn.softmax(mask(tf.matmul(x, x, transpose_b=True) * 0.3)) @ x


CAUSAL = np.tri(6, dtype=np.float32)
TWO = (IMAGE, IMAGE)

case("conv", lambda x: tf.nn.relu(conv(x) + w(5)), "CONV_2D")
case("conv_strided", lambda x: tf.nn.relu6(batch_norm(conv(x, [2, 1], "VALID"))), "CONV_2D")
case("conv_stride_4", lambda x: conv(x, 4), "PAD CONV_2D")
case("conv_dilated", lambda x: conv(x, dilations=2), "CONV_2D")
case("conv_atrous", lambda x: tf.nn.atrous_conv2d(x, w(3, 3, 4, 5), 2, "SAME") + w(5), "CONV_2D")
case("conv_explicit", lambda x: conv(x, 1, [[0, 0], [2, 0], [1, 3], [0, 0]]), "PAD CONV_2D")
case(
    "conv_padded",
    lambda x: conv(tf.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]]), 1, "VALID"),
    "CONV_2D",
)
case("conv_grouped", lambda x: tf.nn.conv2d(x, w(3, 3, 2, 6), 1, "SAME"), "CONV_2D")
case("conv_negated", lambda x: 5.0 - (conv(x) + w(5)) / (np.abs(w(5)) + 1), "CONV_2D")
case("conv_position", lambda x: conv(x) + w(6, 8, 5), "CONV_2D ADD")
case(
    "conv_1d",
    lambda x: tf.nn.relu(tf.nn.conv1d(x, w(3, 4, 5), 2, "SAME") + w(5)),
    "CONV_2D",
    SEQUENCE,
)
case(
    "conv_1d_dilated",
    lambda x: tf.nn.convolution(x, w(2, 4, 5), padding="SAME", dilations=[3]) + w(5),
    "CONV_2D",
    SEQUENCE,
)
case(
    "conv_3d",
    lambda x: tf.nn.relu(tf.nn.conv3d(x, w(3, 2, 3, 2, 5), [1, 2, 1, 2, 1], "SAME") + w(5)),
    "CONV_2D ...",
    (5, 4, 6, 2),
)
case(
    "conv_channels_first",
    lambda x: tf.nn.relu(
        tf.transpose(conv(tf.transpose(x, [0, 2, 3, 1])), [0, 3, 1, 2]) * w(5, 1, 1)
    ),
    "TRANSPOSE CONV_2D TRANSPOSE",
    (4, 6, 8),
)
case("depthwise", lambda x: batch_norm(depthwise(x, 2, 2), 8), "DEPTHWISE_CONV_2D")
case("depthwise_dilated", lambda x: depthwise(x, dilations=[2, 2]), "DEPTHWISE_CONV_2D")
case("transposed", lambda x: tf.nn.relu(batch_norm(transposed(x))), "TRANSPOSE_CONV")
case("transposed_valid", lambda x: transposed(x, "VALID", (13, 17)), "TRANSPOSE_CONV")
case("scale_and_shift", lambda x: tf.nn.relu(batch_norm(x, 4)), "DEPTHWISE_CONV_2D")
case("scale_and_shift_rows", lambda x: x * w(6, 1) - 2.0, "DEPTHWISE_CONV_2D ...", SEQUENCE)

case("dense", lambda x: tf.nn.relu(x @ w(4, 5) + w(5)), "FULLY_CONNECTED", (4,))
case("dense_3d", lambda x: x @ w(4, 5) + w(1, 1, 5), "FULLY_CONNECTED", SEQUENCE)
case("dense_tensordot", lambda x: tf.tensordot(x, w(4, 5), 1) + w(5), "FULLY_CONNECTED", SEQUENCE)
case("dense_transposed", lambda x: tf.matmul(x, w(5, 4), transpose_b=True), "FULLY_CONNECTED", (4,))
case(
    "dense_on_left",
    lambda x: w(5, 6) @ x + w(5, 1),
    "TRANSPOSE FULLY_CONNECTED TRANSPOSE",
    SEQUENCE,
)
case("matmul", lambda x, y: tf.matmul(x, y, adjoint_a=True), "BATCH_MATMUL", SEQUENCE, SEQUENCE)
case("matmul_constant", lambda x: x @ w(6, 4, 3), "BATCH_MATMUL")
case(
    "einsum_heads",
    lambda x: tf.einsum("abc,cde->abde", x, w(4, 2, 3)) + w(2, 3),
    "FULLY_CONNECTED",
    SEQUENCE,
)
case(
    "einsum_merge", lambda x: tf.einsum("...cd,cde->...e", x, w(8, 4, 3)) + w(3), "FULLY_CONNECTED"
)
case("einsum_scores", lambda x, y: tf.einsum("aecd,abcd->acbe", x, y), "BATCH_MATMUL ...", *TWO)
case("einsum_outer", lambda x, y: tf.einsum("bi,bj->bji", x, y), "BATCH_MATMUL ...", (3,), (4,))
case("einsum_sum", lambda x: tf.einsum("abcd->adb", x), "SUM TRANSPOSE")
case(
    "einsum_grouped",
    lambda x: tf.einsum("bgi,gio->bgo", x, w(6, 4, 3)),
    "BATCH_MATMUL ...",
    SEQUENCE,
)

case("add", lambda x, y: tf.nn.relu(x + y), "ADD", *TWO)
case("add_broadcast", lambda x, y: x + y, "ADD", IMAGE, (1, 8, 1))
case("add_many", lambda x, y: tf.add_n([x, y, x]), "ADD ADD", *TWO)
case("subtract", lambda x, y: x - y, "SUB", *TWO)
case("subtract_from", lambda x: 1.0 - x, "SUB")
case("multiply", lambda x, y: x * y, "MUL", *TWO)
case("negate", lambda x: -x, "MUL")
case("square", tf.square, "MUL")
case("squared_difference", tf.math.squared_difference, "SQUARED_DIFFERENCE", *TWO)
case("divide_constant", lambda x: x / 3.0, "MUL")
case("divide", lambda x, y: x / positive(y), "RSQRT ...", *TWO)
case("divide_signed", lambda x, y: x / (y * 0.2 - 2.0), "RSQRT ...", *TWO)
case("reciprocal", lambda x: tf.math.reciprocal(positive(x)), "RSQRT ...")
case("maximum", tf.maximum, "MAXIMUM", *TWO)
case("minimum", lambda x: tf.minimum(x, w(4)), "MINIMUM")
case("clip", lambda x: tf.clip_by_value(x, -0.5, 2.0), "MINIMUM MAXIMUM")
case("clip_to_unit", lambda x: tf.clip_by_value(x, 0.0, 1.0), "RELU_0_TO_1")
case("clip_to_ones", lambda x: tf.clip_by_value(x, -1.0, 1.0), "RELU_N1_TO_1")

case("relu", tf.nn.relu, "ADD")
case("relu6", lambda x: tf.nn.relu6(tf.abs(x * 4.0)), "MUL ABS ADD")
case("sigmoid", tf.sigmoid, "LOGISTIC")
case("tanh", tf.tanh, "TANH")
case("swish", tf.nn.silu, "LOGISTIC MUL")
case("hard_swish", lambda x: x * (tf.nn.relu6(x + 3.0) / 6.0), "DEPTHWISE_CONV_2D MUL")
case("hard_swish_late", lambda x: x * tf.nn.relu6(3.0 + x) * 0.16667, "DEPTHWISE_CONV_2D MUL")
case("hard_swish_early", lambda x: tf.nn.relu6(x + 3.0) * (x / 6.0), "DEPTHWISE_CONV_2D MUL")
case(
    "hard_swish_clip",
    lambda x: tf.clip_by_value(x / 6.0 + 0.5, 0.0, 1.0) * x,
    "DEPTHWISE_CONV_2D MUL",
)
case("gelu", tf.nn.gelu, "GELU")
case("gelu_tanh", lambda x: tf.nn.gelu(x, approximate=True), "GELU")
case("gelu_erf", lambda x: x * 0.5 * (1.0 + tf.math.erf(x / 2**0.5)), "GELU")
case("elu", tf.nn.elu, "ELU")
case("leaky_relu", lambda x: tf.nn.leaky_relu(x, 0.1), "LEAKY_RELU")
case("leaky_maximum", lambda x: tf.maximum(x, 0.2 * x), "LEAKY_RELU")
case("prelu", lambda x: tf.nn.relu(x) - w(4) * tf.nn.relu(-x), "PRELU")
case("prelu_abs", lambda x: tf.nn.relu(x) + w(4) * (x - tf.abs(x)) * 0.5, "PRELU")
case("exp", tf.exp, "EXP")
case("log", lambda x: tf.math.log(positive(x)), "ABS ADD CAST ADD GATHER")
case("rsqrt", lambda x: tf.math.rsqrt(positive(x)), "RSQRT ...")
case("sqrt", lambda x: tf.sqrt(positive(x)), "RSQRT ...")
case("sqrt_of_relu", lambda x: tf.sqrt(tf.maximum(x, 0.0)), "ADD RSQRT ...", decibels=20)
case("signed_sqrt", lambda x: tf.sign(x) * tf.sqrt(tf.abs(x)), "CAST ADD GATHER")
case("mish", lambda x: x * tf.tanh(tf.nn.softplus(x)), "CAST ADD GATHER")
case("selu", tf.nn.selu, "CAST ADD GATHER")
case("sine", lambda x: tf.sin(2.0 * x), "CAST ADD GATHER")
case("power", lambda x: positive(x) ** 1.5, "CAST ADD GATHER")
case(
    "trained_range",
    lambda x: tf.quantization.fake_quant_with_min_max_args(conv(x), -3, 4),
    "CONV_2D",
)

case("softmax", tf.nn.softmax, "SOFTMAX")
case("softmax_axis", lambda x: tf.nn.softmax(x, 1), "TRANSPOSE SOFTMAX TRANSPOSE")
case("softmax_written", lambda x: tf.exp(x) / tf.reduce_sum(tf.exp(x), -1, True), "SOFTMAX")
case(
    "softmax_axes",
    lambda x: tf.exp(x - tf.reduce_logsumexp(x, [2, 3], True)),
    "SOFTMAX",
    decibels=20,
)
case("log_softmax", tf.nn.log_softmax, "LOG_SOFTMAX")
case("max_pool", lambda x: tf.nn.max_pool2d(x, 3, 2, "SAME"), "MAX_POOL_2D")
case("average_pool", lambda x: tf.nn.avg_pool2d(x, 2, 1, "SAME"), "AVERAGE_POOL_2D")
case("average_pool_whole", lambda x: tf.nn.avg_pool2d(x, [6, 8], [6, 8], "VALID"), "MEAN")
case("pool_1d", lambda x: tf.nn.max_pool1d(x, 2, 2, "VALID"), "MAX_POOL_2D", SEQUENCE)
case(
    "pool_3d", lambda x: tf.nn.max_pool3d(x, 2, 2, "SAME"), "MAX_POOL_2D MAX_POOL_2D", (5, 4, 6, 2)
)
case("mean", lambda x: tf.reduce_mean(x, [1, 2]), "MEAN")
case("mean_of_channels", lambda x: tf.reduce_mean(x, -1, keepdims=True), "MEAN")
case("sum", lambda x: tf.reduce_sum(x, 1), "SUM")
case("max", lambda x: tf.reduce_max(x, [1, 2]), "REDUCE_MAX")
case("min", lambda x: tf.reduce_min(x, -1), "REDUCE_MIN")
case("product", lambda x: tf.reduce_prod(x * 0.2 + 1.0, 1), "MUL ...", (5, 4))
case("cumsum", lambda x: tf.cumsum(x, -1, exclusive=True, reverse=True), "FULLY_CONNECTED")
case("cumprod", lambda x: tf.math.cumprod(tf.sigmoid(x), 1, True, True), "MUL ...", SEQUENCE)
case("log_sum_exp", lambda x: tf.reduce_logsumexp(x, -1), "EXP SUM ...", SEQUENCE)
case(
    "segment_sum",
    lambda x: tf.transpose(tf.math.unsorted_segment_sum(tf.transpose(x), [2, 0, -1, 2], 3)),
    "FULLY_CONNECTED ...",
    SEQUENCE,
)
case("contrast", lambda x: tf.image.adjust_contrast(x + w(4), 1.5), "MEAN ...")
case("argmax", lambda x: tf.argmax(x, -1), "ARG_MAX", decibels=10)
case("argmax_keras", lambda x: keras.ops.argmax(x, -1), "ARG_MAX", decibels=10)
case("argmin", lambda x: tf.argmin(x, 1, tf.int32), "ARG_MIN", decibels=10)
case("top_k", lambda x: tf.math.top_k(x, 2).values, "TOPK_V2")
case("layer_norm", layer_norm, "RSQRT ...", (6, 16))
case(
    "layer_norm_uneven",
    lambda x: layer_norm(x * np.float32([[1], [0.03], [0], [0.1], [1], [1]])),
    "RSQRT ...",
    (6, 16),
    decibels=15,
)
case(
    "rms_norm",
    lambda x: x * tf.math.rsqrt(tf.reduce_mean(x**2, -1, True) + 1e-6),
    "RSQRT ...",
    (6, 16),
)
case("l2_norm", lambda x: tf.math.l2_normalize(x, -1), "RSQRT ...", (16,))
case("norm_by_root", lambda x: x / (tf.norm(x, axis=-1, keepdims=True) + 1e-6), "RSQRT ...", (16,))
case("local_response", lambda x: tf.nn.local_response_normalization(x, 1, 1.0, 0.1), "GATHER ...")
case(
    "mask_added", lambda x: attention(x, lambda s: s + (1 - CAUSAL) * -1e9), "SOFTMAX ...", SEQUENCE
)
case(
    "mask_selected",
    lambda x: attention(x, lambda s: tf.where(CAUSAL > 0, s, -1e9)),
    "SELECT_V2 ...",
    SEQUENCE,
)
case(
    "mask_after_dense",
    lambda x: tf.nn.softmax(x @ w(4, 3) + [0, -1e9, 0]),
    "FULLY_CONNECTED ADD SOFTMAX",
    (4,),
)
case(
    "mask_from_input",
    lambda x, m: attention(x, lambda s: s + (1.0 - tf.cast(m > -50.0, tf.float32) * CAUSAL) * -1e9),
    "SOFTMAX ...",
    SEQUENCE,
    (6, 6),
)

case("reshape", lambda x: tf.squeeze(tf.reshape(x, [-1, 1, 48, 4]), 1)[..., None], "...")
case("transpose", lambda x: tf.transpose(x, [0, 3, 1, 2]), "TRANSPOSE")
case("slice", lambda x: tf.slice(x, [0, 1, 2, 0], [-1, 3, -1, 2]), "SLICE")
case("strided_slice", lambda x: x[:, 1:-1:2, None, ..., 1], "STRIDED_SLICE")
case("slice_frames", lambda x: x[:, 1], "STRIDED_SLICE", (3, 4, 5, 2))
case("slice_backwards", lambda x: x[:, ::-1, -1], "STRIDED_SLICE")
case("split", lambda x: tf.split(x, 2, -1), "SPLIT")
case("split_sizes", lambda x: tf.split(x, [1, -1, 2], 1), "SPLIT_V")
case("unpack", lambda x: tf.unstack(x, axis=-1)[::2], "UNPACK")
case("pack", lambda x, y: tf.stack([x, y], -2), "PACK", SEQUENCE, SEQUENCE)
case("concat", lambda x, y: tf.concat([x, y], 2), "CONCATENATION", *TWO)
case("concat_many", lambda x: tf.concat([x] * 13, 1), "CONCATENATION")
case("concat_fixed", lambda x: tf.concat([x, tf.sigmoid(x)], -1), "LOGISTIC QUANTIZE CONCATENATION")
case(
    "concat_token",
    lambda x: tf.concat([tf.tile(w(1, 1, 4) * 9, [tf.shape(x)[0], 1, 1]), x], 1),
    "CONCATENATION",
    SEQUENCE,
)
case("pad", lambda x: tf.pad(x, [[0, 0], [1, 2], [0, 1], [0, 0]]), "PAD")
case(
    "pad_value",
    lambda x: tf.pad(x, [[0, 0], [1, 2], [0, 1]], constant_values=5.0),
    "PADV2",
    SEQUENCE,
)
case("mirror_pad", lambda x: tf.pad(x, [[0, 0], [1, 2], [2, 1], [0, 0]], "SYMMETRIC"), "MIRROR_PAD")
case("tile", lambda x: tf.tile(x, [1, 2, 3]), "TILE", SEQUENCE)
case("broadcast", lambda x: tf.broadcast_to(x, [tf.shape(x)[0], 3, 4]), "BROADCAST_TO", (1, 4))
case("reverse", lambda x: tf.reverse(x, [1, -1]), "REVERSE_V2 REVERSE_V2")
case(
    "reverse_sequence",
    lambda x, y: tf.reverse_sequence(x, tf.argmax(y, -1), 1, 0),
    "GATHER ...",
    SEQUENCE,
    (7,),
    decibels=10,
)
case("band", lambda x: tf.linalg.band_part(x, 2, 0), "SELECT_V2", SEQUENCE)
case("diagonal", tf.linalg.diag_part, "STRIDED_SLICE")
case("roll", lambda x: tf.roll(x, [2, -3], [1, 2]), "CONCATENATION ...")
case("gather", lambda x: tf.gather(x, [3, 0, 0], axis=2), "GATHER")
case("gather_table", lambda x: tf.gather(w(4, 5), tf.argmax(x, -1)), "ARG_MAX GATHER", decibels=10)
case(
    "gather_nd",
    lambda x: tf.transpose(tf.gather_nd(tf.transpose(x, [1, 2, 0]), [[0, 1], [5, 3]])),
    "GATHER_ND",
    SEQUENCE,
)
case(
    "patches",
    lambda x: tf.image.extract_patches(x, [1, 2, 2, 1], [1, 2, 2, 1], [1] * 4, "VALID"),
    "...",
)
case(
    "patches_overlapping",
    lambda x: tf.image.extract_patches(x, [1, 3, 2, 1], [1] * 4, [1] * 4, "SAME"),
    "...",
)
case("resize_nearest", lambda x: tf.image.resize(x, [12, 16], "nearest"), "RESIZE_NEAREST_NEIGHBOR")
case(
    "resize_nearest_odd", lambda x: tf.image.resize(x, [9, 5], "nearest"), "RESIZE_NEAREST_NEIGHBOR"
)
case("resize_bilinear", lambda x: tf.image.resize(x, [12, 16]), "RESIZE_BILINEAR")
case("resize_odd", lambda x: tf.image.resize(x, [50, 37]), "RESIZE_BILINEAR")
case(
    "resize_corners",
    lambda x: tf.compat.v1.image.resize_bilinear(x, [129, 129], align_corners=True),
    "RESIZE_BILINEAR",
    (17, 17, 2),
)
case("resize_bicubic", lambda x: tf.image.resize(x, [9, 16], "bicubic"), "FULLY_CONNECTED ...")
case(
    "resize_lanczos",
    lambda x: tf.image.resize(x, [4, 5], "lanczos3", antialias=True),
    "FULLY_CONNECTED ...",
)
case("repeat", lambda x: tf.repeat(tf.repeat(x, 2, 1), 2, 2), "RESIZE_NEAREST_NEIGHBOR")
case("depth_to_space", lambda x: tf.nn.depth_to_space(x, 2), "DEPTH_TO_SPACE")
case("space_to_depth", lambda x: tf.nn.space_to_depth(x, 2), "SPACE_TO_DEPTH")
case(
    "space_to_batch",
    lambda x: tf.batch_to_space(
        tf.abs(tf.space_to_batch(x, [2, 2], [[1, 1], [0, 0]])), [2, 2], [[0, 0]] * 2
    ),
    "SPACE_TO_BATCH_ND ABS BATCH_TO_SPACE_ND",
)

case("select", lambda x, y: tf.where(x > y, x, y), "GREATER SELECT_V2", *TWO)
case(
    "logic",
    lambda x, y: tf.cast(~(x < 1.0) | ((y >= 0.0) & (x <= y)), tf.float32),
    "LESS LOGICAL_NOT GREATER_EQUAL LESS_EQUAL LOGICAL_AND LOGICAL_OR SELECT_V2",
    *TWO,
    decibels=12,
)
case(
    "any_and_all",
    lambda x: tf.reduce_any(tf.reduce_all(tf.not_equal(tf.argmax(x, -1), 0), 1), 1),
    "ARG_MAX NOT_EQUAL REDUCE_ALL REDUCE_ANY",
    decibels=5,
)
case(
    "cache_write",
    lambda x: keras.ops.slice_update(tf.ones_like(x), [0, 2, 0, 0], x[:, :3]),
    "STRIDED_SLICE DYNAMIC_UPDATE_SLICE",
)
case("one_hot", lambda x: tf.one_hot(tf.argmax(x, -1), 4), "ARG_MAX EQUAL SELECT_V2", decibels=10)
case(
    "indices",
    lambda x: tf.cast(tf.cumsum(tf.cast(tf.argmax(x, -1), tf.int32) // 2 % 2, 1), tf.float32),
    "CAST FLOOR_DIV FLOOR_MOD CUMSUM ...",
    decibels=10,
)
case(
    "buckets",
    lambda x: tf.raw_ops.Bucketize(input=x, boundaries=[-1, 0.3, 1]),
    "GREATER_EQUAL ...",
    decibels=20,
)
case("to_integers", lambda x: tf.cast(x * 3.0, tf.int32), "CAST ...", decibels=20)
case(
    "to_bytes",
    lambda x: tf.cast(tf.round(tf.sigmoid(x) * 255.0), tf.uint8),
    "CAST ...",
    decibels=35,
)
case(
    "cast_back",
    lambda x: tf.one_hot(tf.cast(tf.cast(tf.argmax(x, -1), tf.float32), tf.int32), 4),
    "ARG_MAX CAST EQUAL SELECT_V2",
    decibels=10,
)
