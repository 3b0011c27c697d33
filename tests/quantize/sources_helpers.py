"""Runs a Program with TensorFlow alone."""

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context

from graph_transforms import Graph
from graph_transforms.cpu_kernels import use_portable_kernels


def function_of(program, *, training=False, live_norms=False):
    """Returns f(inputs, values, fetches), which runs the graph inside a tf.function."""
    graph = Graph(program.graph_def)
    use_portable_kernels(graph)
    graph_def = graph.to_graph_def()
    for function in graph_def.library.function:  # Importing inside a tf.function does not add them.
        if not context.context().has_function(function.signature.name):
            context.context().add_function_def(function)
    detours = dict(program.training.detours) if training else {}
    detours.update(program.training.norm_detours if live_norms else {})
    for node in graph_def.node:
        if node.name in detours:
            assert node.op == "Identity"
            node.input[0] = detours[node.name]

    @tf.function(autograph=False)
    def run(inputs, values, fetches):
        feeds = {**values, **{port.tensor: x for port, x in zip(program.inputs, inputs)}}
        return tf.graph_util.import_graph_def(graph_def, feeds, list(fetches))

    return run


def values_of(program):
    values = {variable.tensor: tf.constant(variable.value) for variable in program.variables}
    return values | {state.read: tf.constant(state.initial) for state in program.states}


def run(program, inputs, fetches=None, values=None, **mode):
    fetches = tuple(fetches or [port.tensor for port in program.outputs])
    inputs = [tf.constant(x) for x in inputs]
    results = function_of(program, **mode)(inputs, values_of(program) | (values or {}), fetches)
    return [result.numpy() for result in results]


def ops(program):
    return {node.op for node in program.graph_def.node}


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def inference_ops(program):
    """Returns the op types that the outputs need."""
    names = [port.tensor.partition(":")[0] for port in program.outputs]
    needed = tf.compat.v1.graph_util.extract_sub_graph(program.graph_def, names)
    return {node.op for node in needed.node}


def spec(*shape, dtype=tf.float32):
    return tf.TensorSpec([None, *shape], dtype)


def randomize(model):
    """Moves biases and statistics off their starting values, which would hide mistakes."""
    rng = np.random.default_rng(0)
    for weight in model.weights:
        if len(weight.shape) == 1 and tf.as_dtype(weight.dtype).is_floating:
            weight.assign(rng.uniform(0.5, 1.5, weight.shape))
    return model
