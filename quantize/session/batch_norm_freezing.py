"""Freezes live batch norm in place, from the step at which a switch comes on."""

from __future__ import annotations

import tensorflow as tf

from quantize.session.inference import Inference
from quantize.session.network import Network
from quantize.simulation import observing
from quantize.simulation.in_place import Rewriter


def freeze(form: Inference, network: Network, rewriter: Rewriter, is_frozen: tf.Tensor) -> None:
    """Makes the moving statistics stand in for the batch's, which also stops their updates."""

    def replace(live: tf.Tensor, frozen: tf.Tensor) -> None:
        rewriter.replace(live, observing.switched(is_frozen, frozen, live))

    for statistic in form.statistics:
        replace(statistic.batch, form.read(statistic.moving.name))
    for node in form.fused_norms:
        moving = [form.read(value.name) for value in node.inputs[3:]]
        op = node.operation
        twin = form.build(node, [*op.inputs[:3], *moving])
        rewriter.follow(twin, op)
        replace(op.outputs[0], twin.outputs[0])
    for cond in form.conds:
        if cond.holds_statistics(network.after):
            predicate = cond.predicate
            flag = tf.reshape(tf.cast(predicate, tf.bool), [])
            frozen = flag & ~is_frozen if cond.trains_when else flag | is_frozen
            rewriter.reroute(cond.slots, predicate, tf.cast(frozen, predicate.dtype))
