"""Gives each op its widths, and converts tensors where neighbours differ."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

from quantize.analysis.waveforms import is_transform
from quantize.ir.expressions import Expr
from quantize.ir.graph import LoweredGraph
from quantize.ir.ops import Op, Tensor
from quantize.kernels import KERNELS, RangeRule
from quantize.kernels.softmax import LEAST_POWER
from quantize.kernels.table import as_builtin
from quantize.settings import Rule, Settings
from quantize.targets import TARGETS


def requantize(tensor: Tensor, suffix: str, bits: int, nodes: tuple[str, ...]) -> Op:
    output = tensor.derived(f"{suffix}")
    return Op("QUANTIZE", (tensor,), (output,), nodes=nodes).with_bits(bits)


def assign_widths(
    lowered: LoweredGraph,
    settings: Settings,
    wide: Collection[Op | Tensor],
    narrow: Collection[Op],
) -> tuple[LoweredGraph, dict[Tensor, int]]:
    """Returns the ops with their widths, and each real tensor's.

    The ops, inputs and outputs in `wide` have 16 bits, and the `narrow` ops 8, unless a rule says
    otherwise. Other outputs go back to the model's width, but for those of an op that a rule names.
    """
    readers = lowered.readers
    ops: list[Op] = []
    widths: dict[Tensor, int] = {}
    pinned: set[Tensor] = set()

    def asked(op: Op) -> int | None:
        return settings.rule_for(*op.nodes).activation_bits or (8 if op in narrow else None)

    def usual(port: Tensor) -> int:
        return 16 if port in wide else settings.activation_bits

    def converted(tensor: Tensor, bits: int, nodes: tuple[str, ...]) -> Tensor:
        if widths.get(tensor, bits) == bits:
            return tensor
        op = requantize(tensor, f"int{bits}", bits, nodes)
        if op.outputs[0] not in widths:
            ops.append(op)
            widths[op.outputs[0]] = bits
        return op.outputs[0]

    for i, tensor in enumerate(lowered.inputs):
        wishes = {asked(op) for op in readers.get(tensor, ())}
        wish = 16 if i >= len(lowered.inputs) - lowered.states else None
        if tensor.is_real:
            widths[tensor] = wish or (len(wishes) == 1 and wishes.pop()) or usual(tensor)

    for op in lowered.ops:
        kernel = KERNELS[op.kernel]
        given = {widths[x] for x in op.tensors if x.is_real}
        bits = asked(op) or (16 if op in wide else settings.activation_bits)
        is_free = kernel.rule is RangeRule.FOLLOWS or (
            kernel.keeps_range and not asked(op) and op not in wide
        )
        if is_free and len(given) == 1:
            bits = given.pop()
        bits = kernel.only_width(op) or bits
        if bits not in (available := kernel.widths(settings.target)):
            bits = available[0]
        is_exact = op.kernel == "FROM_INTEGER"  # Such as a detector's classes, given as floats.
        if asked(op) or is_exact or (kernel.keeps_range and not pinned.isdisjoint(op.tensors)):
            pinned.update(op.outputs)
        op = op.renamed({x: converted(x, bits, op.nodes) for x in op.tensors})
        ops.append(_with_widths(op, bits, settings, settings.rule_for(*op.nodes)))
        widths.update((y, bits) for y in op.outputs if y.is_real)

    outputs = []
    for i, tensor in enumerate(lowered.outputs):
        is_state = i >= len(lowered.outputs) - lowered.states
        wish = 16 if is_state else widths.get(tensor) if tensor in pinned else None
        outputs.append(converted(tensor, wish or usual(tensor), (tensor.name,)))
    return dataclasses.replace(lowered, ops=tuple(ops), outputs=tuple(outputs)), widths


def _with_widths(op: Op, bits: int, settings: Settings, rule: Rule) -> Op:
    weights, target = KERNELS[op.kernel].weights, TARGETS[settings.target]
    if bits == 16 or not target.has_xnnpack:  # Beyond XNNPACK's reach.
        op = as_builtin(op)
    if op.kernel == "SOFTMAX" and bits == 16:
        op = op.replace(attrs={**op.attrs, "least_power": LEAST_POWER})
    if weights is None:
        return op.with_bits(bits)
    weight_bits = rule.weight_bits or settings.weight_bits
    # Where 4 bits would be stored in 8, they cost accuracy and save nothing; Vela compresses them.
    is_stored_wide = not target.packs(op.kernel, bits)
    # A norm's scales, and filters that a rule made, are few and have no slack to give.
    operand = op.inputs[1]
    is_exact = isinstance(operand, Expr) and (
        operand.op == "broadcast" or not any(operand.tensors())
    )
    if (
        is_exact
        or op.is_exact
        or is_transform(op)
        or (weight_bits <= 4 and is_stored_wide and not target.compresses_weights)
    ):
        weight_bits = 8
    per_channel = settings.per_channel if rule.per_channel is None else rule.per_channel
    per_channel = op.weights.per_channel if op.is_exact else per_channel
    if weight_bits <= 4 and op.kernel in target.packs_per_tensor:
        per_channel = False
    return op.with_bits(bits).with_weights(bits=weight_bits, per_channel=per_channel)
