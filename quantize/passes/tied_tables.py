"""Stores an embedding table once where the output layer multiplies by it too."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from graph_transforms.evaluation import evaluate
from graph_transforms.graph import Graph, reachable
from quantize.ir.expressions import Evaluator, Expr, call, named
from quantize.ir.graph import LoweredGraph
from quantize.ir.ops import Op
from quantize.ir.tuning import CORRECTION
from quantize.passes.compilation import Compilation


def _weights_of_lookup(op: Op) -> Expr | None:
    """Returns a table as a dense layer holds it, with a channel for each row."""
    if op.kernel == "EMBEDDING_LOOKUP":
        return op.expressions[0]
    table, y = op.inputs[0], op.outputs[0]
    is_lookup = op.kernel == "GATHER" and not (op.attrs["axis"] or op.attrs["batch_dims"])
    if is_lookup and isinstance(table, Expr) and y.is_real and y.rank == op.tensors[0].rank + 1:
        return call("transpose", table)
    return None


def tie_tables(c: Compilation) -> LoweredGraph:
    """Gives a layer the very expression of the table that it reads, however the model spells it."""
    tables = list(dict.fromkeys(filter(None, map(_weights_of_lookup, c.graph.ops))))
    if not tables:
        return c.graph
    source = Graph(c.program.graph_def)

    def variables(weights: Expr) -> set[str]:
        nodes = (source.nodes.get(name.partition(":")[0]) for name in weights.tensors())
        found = reachable(filter(None, nodes), lambda node: node.producers)
        return {node.name for node in found if node.op == "Placeholder"}

    feeds = {source.value(variable.tensor): variable.value for variable in c.program.variables}

    def read(name: str) -> np.ndarray:
        """`c.evaluate` would keep the layer's own copy of the table for good."""
        value = source.value(name)
        if value in feeds:
            return feeds[value]
        own = {x: feeds[x] for x in map(source.value, variables(named(name)))}
        return evaluate(source, [value], own)[0]

    roots = {table: variables(table) for table in tables}

    def tie(op: Op) -> list[Op] | None:
        if op.kernel != "FULLY_CONNECTED" or (weights := op.expressions[0]) in tables:
            return None
        own = variables(weights)
        for table in (table for table in tables if own and roots[table] == own):
            if _are_equal(Evaluator(read)(table), Evaluator(read)(weights)):
                return [op.replace(inputs=(op.inputs[0], table, *op.inputs[2:]))]
        return None

    return c.rewritten(tie)


def _are_equal(first: tf.Tensor, second: tf.Tensor) -> bool:
    return first.shape == second.shape and bool(tf.reduce_all(first == second))


def look_up_in_weights(c: Compilation) -> LoweredGraph:
    """In an integer file, makes a lookup read the layer's codes, with their scale for each row.

    It comes last, since the other passes take every op with weights for a product.
    """
    layers = {
        _uncorrected(op.expressions[0]): op
        for op in c.graph.ops
        if op.kernel == "FULLY_CONNECTED" and op.weights.bits == 8
    }

    def look_up(op: Op) -> list[Op] | None:
        table = _weights_of_lookup(op) if op.kernel == "GATHER" else None
        if table is None or (layer := layers.get(table)) is None:
            return None
        lookup = op.replace(kernel="EMBEDDING_LOOKUP", inputs=(op.inputs[1], layer.inputs[1]))
        return [lookup.replace(attrs={}, weights=layer.weights, clip_ratio=layer.clip_ratio)]

    return c.rewritten(look_up)


def _uncorrected(weights: Expr) -> Expr:
    """Returns weights without the offsets by which GPTQ chose how they round."""
    first = weights.args[0] if weights.op == "AddV2" else weights
    return (
        weights.args[-1] if first.op == "tensor" and first.payload.endswith(CORRECTION) else weights
    )
