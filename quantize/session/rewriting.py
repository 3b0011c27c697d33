"""`create_training_graph` and its kin: plan on a view of the caller's graph, then edit it."""

from __future__ import annotations

import dataclasses
import math
import re
import warnings
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from graph_transforms.graph import Node
from quantize import pipeline
from quantize.errors import ModelError, QuantizeError
from quantize.input_to_ops import InputToOps
from quantize.ir.graph import FloatNode
from quantize.ir.plan import Plan
from quantize.passes.compilation import Compilation
from quantize.passes.lowering.lower import lower
from quantize.session import restoring
from quantize.session.branches import obstacle_to_editing
from quantize.session.editing import Editor, Options
from quantize.session.inference import Inference, without_edits
from quantize.session.naming import RangeNames
from quantize.session.network import Network
from quantize.session.records import read_records
from quantize.settings import Settings, check_choice

_TRAINING_OP = re.compile(
    r"(Resource)?(Sparse)?Apply[A-Z].*|.*Grad(V\d)?|.*BackpropFilter.*|BroadcastGradientArgs"
)
# The gradient of a product is only more products, but `tf.gradients` always starts from this.
_GRADIENT_SEED = re.compile(r"/grad_ys_\d+$")
_MAX_LISTED = 5


def create_training_graph(input_graph: tf.Graph | None = None, quant_delay: int = 0) -> None:
    """Makes a graph train as the integer model will run. Call it before adding the optimizer.

    Args:
      input_graph: The graph to edit in place; by default, the default graph.
      quant_delay: The number of steps to train in float first. Ranges are tracked meanwhile.
    """
    _rewrite(input_graph, Options(True, quant_delay=quant_delay))


def create_eval_graph(input_graph: tf.Graph | None = None) -> None:
    """Makes a graph compute what the integer model does, with the ranges of a checkpoint."""
    _rewrite(input_graph, Options(False))


def experimental_create_training_graph(
    input_graph: tf.Graph | None = None,
    weight_bits: int = 8,
    activation_bits: int = 8,
    symmetric: bool = False,
    quant_delay: int | None = 0,
    freeze_bn_delay: int | None = None,
    scope: str | None = None,
) -> None:
    """Is `create_training_graph` with more choices.

    Args:
      input_graph: The graph to edit in place; by default, the default graph.
      weight_bits: From 2 to 8.
      activation_bits: From 2 to 16. A file stores up to 8 in 8 bits, and more in 16.
      symmetric: Whether activation ranges have zero in their middle.
      quant_delay: The number of steps to train in float first.
      freeze_bn_delay: The step from which batch norm uses its moving statistics. None is never.
      scope: A name scope. The ops outside it are left as they are.
    """
    options = Options(True, weight_bits, activation_bits, symmetric, quant_delay, freeze_bn_delay)
    _rewrite(input_graph, options, scope)


def experimental_create_eval_graph(
    input_graph: tf.Graph | None = None,
    weight_bits: int = 8,
    activation_bits: int = 8,
    symmetric: bool = False,
    quant_delay: int | None = None,
    scope: str | None = None,
) -> None:
    """Is `create_eval_graph` with the choices of `experimental_create_training_graph`."""
    options = Options(False, weight_bits, activation_bits, symmetric, quant_delay)
    _rewrite(input_graph, options, scope)


def storage_bits(activation_bits: int) -> int:
    return 8 if activation_bits <= 8 else 16


def _rewrite(graph: tf.Graph | None, options: Options, scope: str | None = None) -> None:
    graph = _editable(graph)
    _check(options)
    settings = Settings(options.weight_bits, storage_bits(options.activation_bits), in_place=True)
    records = read_records(graph)
    form = Inference(graph, without_edits(graph, records))
    network = Network(form.view, {name for record in records for name in record.added})
    network.give_ranks()
    prefix = f"{scope.rstrip('/')}/" if scope else ""
    nodes = [node for node in network.nodes if node.name.startswith(prefix)]
    done = {name for record in records for name in record.nodes}
    if not any(node in network.layers for node in nodes):
        where = f"under the scope {scope!r}" if scope else "outside loops and `tf.function`s"
        _warn(f"Nothing was quantized: no layer with variable weights lies {where}.")
    elif any(node.name not in done for node in nodes):
        names = RangeNames(form, network, nodes)
        plan, floats = _plan(form, network, nodes, settings)
        if floats:
            _warn(_float_warning(floats))
        with graph.as_default(), graph.name_scope(None), graph.control_dependencies(None):
            record = Editor(InputToOps(graph), form, network, names, plan, options, done).apply()
        dataclasses.replace(record, nodes=[node.name for node in nodes]).add_to(graph)
        restoring.extend_saver()


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=4)


def _editable(graph: tf.Graph | None) -> tf.Graph:
    if graph is None and tf.executing_eagerly():
        raise ModelError(
            "There is no graph to rewrite while TensorFlow runs eagerly. Build the model under "
            "`with tf.Graph().as_default():`, or use `quantize.prepare` on a Keras model."
        )
    graph = tf.compat.v1.get_default_graph() if graph is None else graph
    if not isinstance(graph, tf.Graph) or graph.building_function:
        raise ModelError(
            f"`input_graph` must be a session's tf.Graph, not a {type(graph).__name__}. "
            "`quantize.prepare` takes Keras models, functions and GraphDefs."
        )
    if graph.finalized:
        raise ModelError("The graph is finalized. Quantize it before the session is made.")
    operations = graph.get_operations()
    found = set(filter(_TRAINING_OP.fullmatch, {op.type for op in operations}))
    found = found or {op.name for op in operations if _GRADIENT_SEED.search(op.name)}
    if found:
        raise ModelError(
            f"Training op found in graph: {sorted(found)}. Gradients that exist already would "
            "miss the quantizers, so quantize the graph before `minimize` or `tf.gradients`."
        )
    return graph


def _check(options: Options) -> None:
    check_choice("activation_bits", options.activation_bits, range(2, 17))
    for name in ("quant_delay", "freeze_bn_delay"):
        delay = getattr(options, name)
        is_number = isinstance(delay, int | float | np.number) and 0 <= delay < math.inf
        if delay is not None and not is_number:
            raise QuantizeError(f"{name} is {delay!r}, but must be a number of steps, or None.")


def _plan(
    form: Inference, network: Network, nodes: list[Node], settings: Settings
) -> tuple[Plan, list[FloatNode]]:
    """Plans the nodes that have kernels. The others are cut out, and stay as they are."""
    floats = [
        FloatNode(node.name, node.op, reason)
        for node in nodes
        if (reason := obstacle_to_editing(node, network.layers))
    ]
    while True:
        left_out = {node.name for node in floats}
        kept = dict.fromkeys(node for node in nodes if node.name not in left_out)
        inputs, outputs = ([value.name for value in ends] for ends in network.ends(kept))
        ops = lower(form.view, inputs, outputs, settings)
        if not (found := [node for node in ops.floats if node.name not in left_out]):
            return Compilation(ops, settings).run(pipeline.SESSION).plan, floats
        floats += found


def _float_warning(floats: Sequence[FloatNode]) -> str:
    lines = [f"  {node.op} at {node.name}: {node.reason}." for node in floats[:_MAX_LISTED]]
    if len(floats) > _MAX_LISTED:
        lines.append(f"  And {len(floats) - _MAX_LISTED} more.")
    ending = "`export_session` needs `data` for those that it can make integer, and refuses others."
    return "\n".join(["These ops stay float in this graph:", *lines, ending])
