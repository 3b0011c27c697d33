"""The first phase of training from scratch: the graph's own ops run, and ranges follow them."""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping

import tensorflow as tf

from quantize.analysis import masks
from quantize.input_to_ops import InputToOps
from quantize.ir.expressions import Expr
from quantize.ir.ops import Op, Tensor
from quantize.ir.plan import Plan
from quantize.kernels import KERNELS
from quantize.kernels.linear import MASKED
from quantize.kernels.softmax import MASK_MARGIN
from quantize.simulation import in_place, observing, quantizers
from quantize.simulation.simulator import FloatSimulator


def round_in_place(
    graph: tf.Graph,
    plan: Plan,
    read: Callable[[str], tf.Tensor],
    bounds: tf.Tensor,
    is_on: tf.Tensor,
) -> tf.Tensor:
    """Rounds weights and layers' results where `is_on`. Returns the bounds of this batch alone."""
    consumers = InputToOps(graph)
    rewriter = in_place.Rewriter(consumers, consumers.view, plan, read, is_on)
    grids = quantizers.Grids(plan.ranges, tf.stop_gradient(bounds))
    # It computes the tensors within layers that have a range, but no place in the graph.
    inner = FloatSimulator(read)
    seen: dict[Tensor, tf.Tensor] = {}

    def take(tensor: Tensor, is_rounded: bool) -> None:
        live = graph.get_tensor_by_name(tensor.name)
        inner.admit(tensor, live)
        if is_rounded and tensor.is_real and live.dtype == tf.float32:
            seen[tensor] = live
            rounded = quantizers.quantize(live, grids[plan.range_numbers[tensor.name]])
            inner.admit(tensor, rewriter.insert(live, rounded))

    for tensor in plan.inputs:
        take(tensor, True)
    hidden: dict[Tensor, tf.Tensor] = {}
    for op in plan.ops:
        rewriter.round_operands(op)
        if any(y.is_internal for y in op.outputs):
            hidden.update((y, x) for y, x in zip(op.outputs, inner.run(op)) if y.is_real)
        for y in op.outputs:
            if not y.is_internal:
                take(y, not _only_moves(op))
        if KERNELS[op.kernel].gathers and isinstance(table := op.inputs[0], Expr):
            seen[op.outputs[0]] = inner.evaluate(table)  # A batch need not use every row.
    covered = {plan.range_numbers[tensor.name] for tensor in seen if tensor.is_real}
    seen.update((y, x) for y, x in hidden.items() if plan.range_numbers[y.name] not in covered)
    return _bounds_of(plan, {t: x for t, x in seen.items() if t.is_real}, bounds)


def _only_moves(op: Op) -> bool:
    """Says whether an op's results are values that the graph has rounded already."""
    is_fed = bool(op.tensors) and all(x.is_real and not x.is_internal for x in op.tensors)
    return KERNELS[op.kernel].keeps_range and is_fed and not in_place.needs_fake_quant(op)


def _bounds_of(plan: Plan, seen: Mapping[Tensor, tf.Tensor], otherwise: tf.Tensor) -> tf.Tensor:
    logits = masks.carriers(plan)

    def unmasked(tensor: Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        x = seen[tensor]
        x = tf.where(tf.abs(x) > -MASKED, 0.0, x) if tensor in logits else x
        return tf.reduce_min(x), tf.reduce_max(x)

    ends = {tensor: unmasked(tensor) for tensor in seen}
    members = collections.defaultdict(list)
    for tensor, (low, high) in ends.items():
        if tensor in logits:
            # As in calibration, a mask reaches just far enough to silence the highest logit.
            least, most = ends.get(logits[tensor], (low, high))
            depth = MASK_MARGIN + (0.0 if logits[tensor] == tensor else most - least)
            low -= tf.where(tf.reduce_min(seen[tensor]) < MASKED, depth, 0.0)
            high += tf.where(tf.reduce_max(seen[tensor]) > -MASKED, depth, 0.0)
        members[plan.range_numbers[tensor.name]].append((low, high))
    rows = tf.unstack(otherwise)
    for number, pairs in members.items():
        lows, highs = zip(*pairs)
        rows[number] = tf.stack([tf.reduce_min([*lows, 0.0]), tf.reduce_max([*highs, 0.0])])
    batch = tf.reshape(rows, otherwise.shape)
    return tf.stop_gradient(tf.where(tf.math.is_finite(batch), batch, otherwise))


def moved(bounds: tf.Tensor, batch: tf.Tensor, steps: tf.Tensor, decay: float) -> tf.Tensor:
    """Returns the moving average of the bounds, after `steps` earlier batches and this one."""
    return bounds - observing.excess(bounds, batch, observing.debiased_rate(steps + 1, decay))
