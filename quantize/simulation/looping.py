"""Builds the steps of a long recurrence as one `tf.while_loop`, so that tracing does not grow."""

from __future__ import annotations

import dataclasses
import graphlib
from collections.abc import Callable, Collection, Sequence
from typing import Any

import tensorflow as tf

from graph_transforms.graph import reachable
from quantize.analysis.loops import Loop, Vertex, find_loops
from quantize.ir.ops import Op, Tensor
from quantize.ir.plan import Plan
from quantize.passes.recurrence import vertex_of

MIN_STEPS = 16  # Fewer trace about as fast when they are written out.


def schedule(plan: Plan, detours: Collection[str]) -> Sequence[Op | Loop]:
    """Returns the ops in an order to build them in, with a loop for all but its first step's."""

    def vertex(op: Op) -> Vertex:
        # Dropout and float islands use the graph's own ops, of which each step has a copy.
        is_apart = op.kernel == "FLOAT" or any(name in detours for name in op.nodes)
        ranges = tuple(plan.range_numbers.get(x.name) for x in (*op.tensors, *op.outputs))
        plain = vertex_of(op)
        return dataclasses.replace(plain, key=op if is_apart else (plain.key, ranges))

    loops = [loop for loop in find_loops(list(map(vertex, plan.ops))) if loop.length >= MIN_STEPS]
    if not loops:
        return plan.ops
    makers: dict[str, Op | Loop] = {y.name: op for y, op in plan.producers.items()}
    for loop in loops:
        makers.update((y.name, loop) for series in loop.results for y in series[1:])

    def before(item: Op | Loop) -> list[Op | Loop]:
        if isinstance(item, Loop):
            names = [x.name for x in item.series]
            names += [x.name for first in item.sequences for x in item.series[first]]
        else:
            names = [x.name for x in item.tensors]
            names += [name for expr in item.expressions for name in expr.tensors()]
        return [makers[name] for name in names if name in makers]

    needed = reachable((makers[y.name] for y in plan.outputs if y.name in makers), before)
    return list(graphlib.TopologicalSorter({item: before(item) for item in needed}).static_order())


def build_loop(
    loop: Loop, values: dict[str, tf.Tensor], build: Callable[[Op], None], read: Collection[Tensor]
) -> list[Tensor]:
    """Runs the steps after the first, and returns those of `read` that it adds to `values`.

    The first step is in `values`. Building it has also rounded the weights, outside the loop.
    """
    count, outside = loop.length - 1, dict(values)
    wanted = [series for series in loop.results if any(y in read for y in series[1:])]
    stacked = [series[0] for series in wanted if any(y in read for y in series[1:count])]
    kept = list(dict.fromkeys([*loop.carried.values(), *(series[0] for series in wanted)]))

    def array(like: Tensor) -> tf.TensorArray:
        return tf.TensorArray(like.dtype, count, element_shape=values[like.name].shape)

    sources = {
        x: array(x).unstack(tf.stack([values[later.name] for later in loop.series[x][1:]]))
        for x in loop.sequences
    }

    def step(i: tf.Tensor, previous: list[tf.Tensor], arrays: list[tf.TensorArray]) -> Any:
        values.update((x.name, previous[kept.index(y)]) for x, y in loop.carried.items())
        values.update((x.name, source.read(i)) for x, source in sources.items())
        for op in loop.body:
            build(op)
        arrays = [rows.write(i, values[y.name]) for rows, y in zip(arrays, stacked)]
        following = [tf.ensure_shape(values[y.name], outside[y.name].shape) for y in kept]
        return i + 1, following, arrays

    start = tf.constant(0), [values[y.name] for y in kept], list(map(array, stacked))
    _, lasts, arrays = tf.while_loop(lambda i, *_: i < count, step, start, maximum_iterations=count)
    values.update(outside)
    made = {end: last for y, last in zip(kept, lasts) for end in loop.series[y][count:]}
    for y, rows in zip(stacked, arrays):
        made.update(zip(loop.series[y][1:], tf.unstack(rows.stack(), count)))
    values.update((y.name, value) for y, value in made.items() if y in read)
    return [y for y in made if y in read]
