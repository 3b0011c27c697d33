"""Replaces ops by compositions that run faster on the target, as they stay in XNNPACK."""

from __future__ import annotations

import itertools
import math

import numpy as np

from quantize.analysis import latency
from quantize.ir.builder import Declined, Rewrite
from quantize.ir.expressions import call, literal
from quantize.ir.graph import LoweredGraph, Replacements
from quantize.ir.ops import Op
from quantize.kernels import KERNELS
from quantize.passes import gates
from quantize.passes.compilation import Compilation
from quantize.targets import TARGETS
from quantize.targets.costs import MAX_FAST_TAPS

# What a rectifier leaves unchanged: the results of these activations.
_ABSORBED = {"RELU": ("RELU", "RELU6"), "RELU6": ("RELU6",)}


def drop_redundant_activations(c: Compilation) -> LoweredGraph:
    def dropped(op: Op) -> list[Op] | None:
        source = op if op.kernel in _ABSORBED else None
        while source and (source is op or source.kernel == "IDENTITY"):
            if source is not op and not c.program.training.detours.keys().isdisjoint(source.nodes):
                raise Declined("training may put noise before it")
            source = c.graph.producers.get(source.tensors[0])
        is_redundant = source and (source.activation or source.kernel) in _ABSORBED[op.kernel]
        return [op.replace(kernel="IDENTITY", attrs={})] if is_redundant else None

    return c.rewritten(dropped)


def fuse_activations(c: Compilation) -> LoweredGraph:
    """Takes those that lowering recognised only as a whole, such as two rectifiers in a row."""

    needed = c.graph.expression_uses

    def fused(op: Op) -> Replacements | None:
        source = c.graph.producers.get(op.tensors[0]) if op.kernel in _ABSORBED else None
        if (
            not source
            or source.activation
            or not (KERNELS[source.kernel].fuses and op.outputs[0].is_real)
        ):
            return None
        is_read = c.graph.sole_reader(op.tensors[0]) is not op or op.tensors[0].name in needed
        if is_read or c.settings.rule_for(*op.nodes) != c.settings.rule_for(*source.nodes):
            raise Declined("its input is needed as it is")
        changes = {"outputs": op.outputs, "activation": op.kernel, "nodes": source.nodes + op.nodes}
        return {source: [], op: [source.replace(**changes)]}

    return c.rewritten(fused)


def _is_delegated(c: Compilation, op: Op) -> bool:
    is_real = all(tensor.is_real for tensor in op.tensors)
    return TARGETS[c.settings.target].has_xnnpack and is_real and c.activation_bits(op) == 8


def compose_slow_layers(c: Compilation) -> LoweredGraph:
    """These forms bring new weights or sums, so they come before the statistics."""

    def composed(op: Op) -> list[Op] | None:
        if op.kernel == "DEPTHWISE_CONV_2D" and _is_delegated(c, op):
            return _in_phases(op, c.evaluate(op.expressions[0]).shape[:2])
        if op.kernel in _ABSORBED and _is_delegated(c, op):
            return [
                op.replace(kernel="ADD", inputs=(*op.inputs, literal(0.0)), activation=op.kernel)
            ]
        return None

    return c.rewritten(composed)


def _in_phases(op: Op, window: tuple[int, int]) -> list[Op] | None:
    """A large window's even and odd taps are smaller windows, dilated, with the same centre."""
    if math.prod(window) <= MAX_FAST_TAPS:
        return None
    steps = [op.attrs[key] for key in op.attrs if key.startswith(("stride", "dilation"))]
    is_centred = op.attrs["padding"] == "SAME" and all(size % 2 for size in window)
    if set(steps) != {1} or not is_centred or math.prod(-(-n // 2) for n in window) > MAX_FAST_TAPS:
        raise Declined("its phases would not be centred, or not small enough")
    b, (x, weights, bias), total = Rewrite(op, "phase"), op.inputs, None
    attrs = {**op.attrs, "dilation_h_factor": 2, "dilation_w_factor": 2}
    for rows, columns in itertools.product(*([np.arange(i, n, 2) for i in (0, 1)] for n in window)):
        if rows.size and columns.size:
            taps = call("take", call("take", weights, rows, 0), columns, 1)
            shift = bias if total is None else call("Mul", bias, 0.0)
            part = b.emit(op.kernel, x, taps, shift, shape=op.outputs[0].shape, **attrs)
            total = part if total is None else b.emit("ADD", total, part)
    return b.finished()


def compose_hard_swishes(c: Compilation) -> LoweredGraph:
    """Takes those that equalization has left whole. The gate's statistics are known."""

    def composed(op: Op) -> list[Op] | None:
        if op.kernel != "HARD_SWISH" or not _is_delegated(c, op):
            return None
        if not op.tensors[0].shape or op.tensors[0].shape[-1] is None:
            raise Declined("its channels are not known")
        form = gates.gate_form(op)
        c.statistics.describe_gate(form, (0.0, 1.0))
        return form

    return c.rewritten(composed)


def compose_prelus(c: Compilation) -> LoweredGraph:
    """Comes after equalization, whose factors pass through the op while it is whole."""

    def composed(op: Op) -> list[Op] | None:
        if op.kernel != "PRELU" or len(op.tensors) != 1 or not _is_delegated(c, op):
            return None
        b, (x,), (slope,) = Rewrite(op, "sides"), op.tensors, op.expressions
        below = b.emit("MUL", b.emit("MINIMUM", x, 0.0), slope)
        b.emit("ADD", b.emit("MAXIMUM", x, 0.0), below)
        times = c.latency()
        saved = times.of(op) - times.of_all(b.ops, values=c.statistics.sizes[x.name])
        if saved < latency.CALL_NANOSECONDS:
            raise Declined("it is too small for its time to show")
        return b.finished()

    return c.rewritten(composed)
