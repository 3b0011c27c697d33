"""Seeded random functions of one tensor. Each op keeps the first axis for the batch."""

import functools
import math

import numpy as np
import tensorflow as tf

MAX_VALUES = 300_000  # Of one sample's tensor.
_OPS = []


def _op(*ranks):
    """Registers what takes a generator, a sample's shape and its size, and returns a function."""
    return lambda make: _OPS.append((make, ranks or range(1, 7))) or make


def _pick(rng, *options):
    return options[rng.integers(len(options))]


def _axis(rng, shape):
    return int(rng.integers(1, len(shape)))


def _weights(rng, *shape):
    channels = np.exp(0.4 * rng.normal(size=shape[-1]))
    return np.float32(rng.normal(size=shape) * channels / math.sqrt(math.prod(shape[:-1])))


def _other(rng, shape, size):
    """Returns a function that gives a second operand, which broadcasts against the first."""
    axes = [axis for axis in range(1, len(shape)) if rng.random() < 0.5]
    kept = [1 if axis in axes else n for axis, n in enumerate(shape)]
    stored = np.float32(size * rng.normal(size=kept[rng.integers(1, len(shape) + 1) :]))
    first = tuple(slice(1 if axis in axes else None) for axis in range(len(shape)))
    return _pick(
        rng,
        lambda x: stored,
        lambda x: tf.reduce_mean(x, axes, keepdims=True) * 0.7,
        lambda x: x[first] * -0.6,
    )


@_op()
def arithmetic(rng, shape, size):
    other = _other(rng, shape, size)
    binary = tf.add, tf.subtract, tf.multiply, tf.maximum, tf.minimum, tf.math.squared_difference
    function = _pick(rng, *binary, lambda x, y: x / (tf.abs(y) + size))
    return _pick(rng, lambda x: function(x, other(x)), lambda x: function(other(x), x))


@_op()
def comparison(rng, shape, size):
    other, test = _other(rng, shape, size), _pick(rng, tf.greater, tf.less, tf.greater_equal)
    return _pick(
        rng,
        lambda x: tf.where(test(x, other(x)), x, 0.5 * x),
        lambda x: x + size * tf.cast(test(x, other(x)) & (x < 3 * size), tf.float32),
    )


@_op()
def activation(rng, shape, size):
    gates = tf.sigmoid, tf.tanh, tf.nn.silu, tf.nn.gelu, tf.nn.elu, tf.nn.softplus, tf.nn.softmax
    gate = _pick(rng, *gates, tf.nn.log_softmax, tf.exp, tf.nn.relu6)
    return _pick(
        rng,
        *(tf.nn.relu, tf.abs, tf.negative, tf.nn.leaky_relu),
        *[lambda x: gate(x / (2 * size))] * (5 if len(shape) > 1 else 0),
        lambda x: tf.sqrt(tf.abs(x) + size),
        lambda x: tf.math.log(tf.abs(x) / size + 0.5),
        lambda x: tf.clip_by_value(x, -size, 2 * size),
        lambda x: x * 1e3,
        lambda x: x * 1e-3,
    )


@_op(2, 3, 4, 5, 6)
def reduction(rng, shape, size):
    axes = sorted({_axis(rng, shape) for _ in range(rng.integers(1, 5))})
    function = _pick(rng, tf.reduce_mean, tf.reduce_sum, tf.reduce_max, tf.reduce_min)
    return functools.partial(function, axis=axes, keepdims=rng.random() < 0.5)


@_op(2, 3, 4, 5, 6)
def norm(rng, shape, size):
    axes = list(range(_axis(rng, shape), len(shape)))

    def layer_norm(x):
        mean, variance = tf.nn.moments(x, axes, keepdims=True)
        return (x - mean) * tf.math.rsqrt(variance + 0.01 * size**2)

    return _pick(rng, layer_norm, lambda x: tf.math.l2_normalize(x, axes, 0.01 * size**2))


@_op(2, 3, 4, 5, 6)
def movement(rng, shape, size):
    axis, rank = _axis(rng, shape), len(shape)
    order = [0, *(1 + rng.permutation(rank - 1))]
    pads = [[0, 0], *(rng.integers(min(n, 3), size=2).tolist() for n in shape[1:])]
    steps = [_pick(rng, 1, 1, 2, 3, -1) if rng.random() < 0.6 else 1 for _ in shape[1:]]
    cuts = (slice(None), *(slice(int(n > 2), None, step) for n, step in zip(shape[1:], steps)))
    places, mode = rng.integers(shape[axis], size=3), _pick(rng, "CONSTANT", "REFLECT")
    mode = mode if len(shape) <= 5 else "CONSTANT"  # TensorFlow mirrors at most five axes.
    return _pick(
        rng,
        *[lambda x: tf.transpose(x, order)] * 2,
        lambda x: tf.pad(x, pads, mode),
        lambda x: x[cuts],
        lambda x: tf.concat([x, tf.nn.relu(x)], axis),
        lambda x: tf.stack([x, -x], axis),
        lambda x: tf.unstack(x, axis=axis)[-1] if shape[axis] < 9 else x,
        lambda x: tf.split(x, [shape[axis] - 1, 1], axis)[0] if shape[axis] > 1 else x,
        lambda x: tf.tile(x, [1 + (i == axis) for i in range(rank)]),
        lambda x: tf.reverse(x, [axis]) if shape[axis] < 99 else x,
        lambda x: tf.gather(x, places, axis=axis),
        lambda x: tf.expand_dims(x, axis),
        lambda x: tf.reshape(x, [-1, math.prod(shape[1:])]),
    )


@_op(2, 3, 4, 5, 6)
def product(rng, shape, size):
    weights, bias = _weights(rng, shape[-1], _pick(rng, 1, 3, 8)), np.float32(size / 2)
    is_small = len(shape) > 2 and shape[-2] < 99
    return _pick(
        rng,
        lambda x: tf.nn.relu(x @ weights + bias),
        lambda x: x @ weights,
        lambda x: tf.matmul(x, tf.abs(x), transpose_b=True) if is_small else x @ weights,
    )


@_op(4)
@_op(4)
def window(rng, shape, size):
    depth, padding = shape[-1], _pick(rng, "SAME", "SAME", "VALID")
    sizes = [int(rng.integers(1, min(n, 5) + 1)) for n in shape[1:3]]
    stride, groups = _pick(rng, 1, 1, 2, 2, 3, 4), 2 if depth % 2 == 0 else 1
    rate = _pick(rng, 1, 2) if stride == 1 and padding == "SAME" else 1
    dense, grouped, single = (
        _weights(rng, *sizes, *ends)
        for ends in ((depth, 4), (depth // groups, 6), (depth, _pick(rng, 1, 1, 2)))
    )
    spread = _weights(rng, *sizes, 3, depth)
    larger = [
        n * stride + max(window - stride, 0) * (padding == "VALID")
        for n, window in zip(shape[1:3], sizes)
    ]
    function = _pick(
        rng,
        lambda x: tf.nn.conv2d(x, dense, stride, padding, dilations=rate),
        lambda x: tf.nn.conv2d(x, grouped, stride, padding),
        lambda x: tf.nn.depthwise_conv2d(
            x, single, [1, stride, stride, 1], padding, None, [rate] * 2
        ),
        lambda x: tf.nn.conv2d_transpose(x, spread, [tf.shape(x)[0], *larger, 3], stride, padding),
        lambda x: tf.nn.max_pool2d(x, sizes, stride, padding),
        lambda x: tf.nn.avg_pool2d(x, sizes, stride, padding),
        lambda x: tf.image.resize(
            x, [2 * shape[1], 2 * shape[2]], "nearest" if rate > 1 else "bilinear"
        ),
    )
    return _pick(rng, function, lambda x: tf.nn.relu(function(x)))


def _samples(rng):
    rank = _pick(rng, 1, 2, 3, 4, 4, 4, 5, 6)
    shape = [int(n) for n in rng.integers(1, 10 if rank < 5 else 5, rank - 1)]
    is_long = rank > 1 and rng.random() < 0.08
    if is_long:
        shape = [min(n, 2) for n in shape]
        shape[rng.integers(rank - 1)] = _pick(rng, 5_003, 70_001, 140_000) // math.prod(shape) + 1
    count = 8 if is_long else 32
    values = _pick(rng, rng.normal, rng.uniform)(size=(count, *shape))
    # Samples differ in level, so that a long mean varies too.
    values += rng.uniform(0, _pick(rng, 0.5, 2), (count, *[1] * len(shape)))
    return np.float32(values * _pick(rng, 1, 1, 1, 255, 1e-3, 1e-6, 1e5)), is_long


def generate(seed):
    """Returns a function, samples for it, and the names of its kinds of op."""
    rng = np.random.default_rng(seed)
    samples, is_long = _samples(rng)
    y, functions, kinds = tf.constant(samples), [], []
    length = rng.integers(1, 5)
    while len(functions) < length:
        fitting = [make for make, ranks in _OPS if y.shape.rank in ranks]
        make = _pick(rng, reduction, product, norm) if is_long else _pick(rng, *fitting)
        function = make(rng, y.shape.as_list(), float(np.sqrt(np.mean(np.float64(y) ** 2))))
        result, is_long = function(y), False
        spread = np.float64(result).std()
        fits = result.shape.rank <= 6 and np.size(result[0]) <= MAX_VALUES
        # What hardly varies has no figure for its error.
        if fits and max(1e-8, 0.02 * np.abs(result).max()) < spread < 1e12:
            y = result
            functions.append(function)
            kinds.append(make.__name__)
    return lambda x: functools.reduce(lambda x, f: f(x), functions, x), samples, kinds
