"""Builders, a runner and the C++ oracle that the transform tests share."""

import collections
import pathlib

import numpy as np
import pytest
import tensorflow as tf

from graph_transforms import TransformGraph

v1 = tf.compat.v1
MODELS = pathlib.Path(__file__).resolve().parents[3] / "shared" / "models"


def weights(*shape, seed=0, positive=False):
    array = np.random.default_rng([seed, *shape]).uniform(-1, 1, shape).astype(np.float32)
    return np.abs(array) + 0.5 if positive else array


def build(function, shape=(2, 6, 6, 3), dtype=tf.float32, v1_control_flow=False):
    """Returns the GraphDef of `y = function(x)`."""
    with tf.Graph().as_default() as graph:
        if v1_control_flow:
            v1.disable_control_flow_v2()
        try:
            result = function(v1.placeholder(dtype, shape, name="x"))
        finally:
            v1.enable_control_flow_v2()
        if result.op.name != "y":
            tf.identity(result, name="y")
    return graph.as_graph_def()


def conv(x, kernel=None, padding="SAME", strides=(1, 1, 1, 1), **attrs):
    kernel = weights(3, 3, x.shape[-1], 4) if kernel is None else kernel
    return tf.raw_ops.Conv2D(
        input=x, filter=kernel, strides=list(strides), padding=padding, **attrs
    )


def batch_norm(x, op="FusedBatchNormV3", is_training=False, data_format="NHWC"):
    count = x.shape[-1 if data_format == "NHWC" else 1]
    names = ("scale", "offset", "mean", "variance")
    parameters = {name: weights(count, seed=i, positive=True) for i, name in enumerate(names)}
    function = getattr(tf.raw_ops, op)
    return function(x=x, is_training=is_training, data_format=data_format, **parameters)[0]


def run(graph_def, feeds, outputs=("y",), first=None):
    """Runs a graph in plain TensorFlow, unoptimized. `first` is an op to run before."""

    def tensor(name):
        return name if ":" in name else f"{name}:0"

    config = v1.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = v1.OptimizerOptions.L0
    with tf.Graph().as_default(), v1.Session(config=config) as session:
        tf.import_graph_def(graph_def, name="")
        if first:
            session.run(first)
        return session.run([*map(tensor, outputs)], {tensor(k): v for k, v in feeds.items()})


def ours(graph_def, recipe, inputs=("x",), outputs=("y",)):
    return TransformGraph(graph_def, inputs, outputs, [recipe])


def original(graph_def, recipe, inputs=("x",), outputs=("y",)):
    """Runs the C++ Graph Transform Tool, through the private binding that TensorFlow keeps."""

    binding = pytest.importorskip("tensorflow.python.util._pywrap_transform_graph")
    texts = (",".join(inputs), ",".join(outputs), recipe)
    data = binding.TransformGraphWithStringInputs(
        graph_def.SerializeToString(), *(text.encode() for text in texts)
    )
    return v1.GraphDef.FromString(data)


def ops(graph_def):
    return collections.Counter(node.op for node in graph_def.node)


class TransformTest(tf.test.TestCase):
    def check(self, graph_def, recipe, x=None, tolerance=1e-4):
        """Asserts that a recipe keeps `y` and that a second run changes nothing."""
        if x is None:
            placeholder = next(node for node in graph_def.node if node.name == "x")
            dims = placeholder.attr["shape"].shape.dim
            x = weights(*[dim.size if dim.size >= 0 else 7 for dim in dims], seed=9)
        result = ours(graph_def, recipe)
        expected, actual = (run(graph, {"x": x})[0] for graph in (graph_def, result))
        self.assertEqual(expected.shape, actual.shape)
        self.assertAllClose(expected, actual, rtol=tolerance, atol=tolerance)
        self.assertSameGraph(result, ours(result, recipe))
        return result

    def assertSameGraph(self, first, second):
        one, other = ({n.name: _canonical(n) for n in g.node} for g in (first, second))
        different = [name for name in one | other if one.get(name) != other.get(name)]
        self.assertEmpty(
            [(name, str(one.get(name))[:300], str(other.get(name))[:300]) for name in different]
        )


def _canonical(node):
    def attr(value):
        if value.HasField("tensor"):
            array = tf.make_ndarray(value.tensor)
            return (
                value.tensor.dtype,
                array.shape,
                str(array) if array.dtype == object else array.tobytes(),
            )
        return value.SerializeToString(deterministic=True)

    inputs = [text.removesuffix(":0") for text in node.input]
    edges = [t for t in inputs if t[0] != "^"] + sorted(t for t in inputs if t[0] == "^")
    return node.op, node.device, edges, {key: attr(value) for key, value in node.attr.items()}
