"""Gives each step its widths, and converts tensors where neighbours differ."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping

from quantize.kernels import KERNELS, RangeRule
from quantize.kernels.expressions import Expr
from quantize.kernels.softmax import LEAST_POWER
from quantize.kernels.steps import Step, Tensor
from quantize.kernels.table import as_builtin
from quantize.planning.cover import Cover, readers_of
from quantize.settings import Rule, Settings


def requantize(tensor: Tensor, suffix: str, bits: int, nodes: tuple[str, ...]) -> Step:
    output = dataclasses.replace(tensor, name=f"{tensor.name}#{suffix}")
    return Step("QUANTIZE", (tensor,), (output,), nodes=nodes, bits=bits)


def assign_widths(
    cover: Cover,
    settings: Settings,
    sensitive: Collection[Step],
    forced: Mapping[Step, int],
    wide_ports: Collection[Tensor] = (),
) -> tuple[Cover, dict[Tensor, int]]:
    """Returns the steps with their widths, and each real tensor's.

    `sensitive` steps work in 16 bits, but their results go back to the model's width at an output.
    The results of those with a `forced` width, or that a rule names, stay as they are.
    Inputs and outputs in `wide_ports` have 16 bits, unless a rule says otherwise.
    """
    readers = readers_of(cover.steps)
    steps: list[Step] = []
    widths: dict[Tensor, int] = {}
    pinned: set[Tensor] = set()

    def asked(step: Step) -> int | None:
        return settings.rule_for(*step.nodes).activation_bits or forced.get(step)

    def usual(port: Tensor) -> int:
        return 16 if port in wide_ports else settings.activation_bits

    def converted(tensor: Tensor, bits: int, nodes: tuple[str, ...]) -> Tensor:
        if widths.get(tensor, bits) == bits:
            return tensor
        step = requantize(tensor, f"int{bits}", bits, nodes)
        if step.outputs[0] not in widths:
            steps.append(step)
            widths[step.outputs[0]] = bits
        return step.outputs[0]

    for i, tensor in enumerate(cover.inputs):
        wishes = {asked(step) for step in readers.get(tensor, ())}
        wish = 16 if i >= len(cover.inputs) - cover.states else None
        if tensor.is_real:
            widths[tensor] = wish or (len(wishes) == 1 and wishes.pop()) or usual(tensor)

    for step in cover.steps:
        kernel = KERNELS[step.kernel]
        given = {widths[x] for x in step.tensors if x.is_real}
        bits = asked(step) or (16 if step in sensitive else settings.activation_bits)
        is_free = kernel.rule is RangeRule.FOLLOWS or (kernel.keeps_range and not asked(step))
        if is_free and len(given) == 1:
            bits = given.pop()
        bits = kernel.only_width(step) or bits
        if bits not in (available := kernel.widths(settings.target)):
            bits = available[0]
        if asked(step) or (kernel.keeps_range and not pinned.isdisjoint(step.tensors)):
            pinned.update(step.outputs)
        step = step.renamed({x: converted(x, bits, step.nodes) for x in step.tensors})
        steps.append(_with_widths(step, bits, settings, settings.rule_for(*step.nodes)))
        widths.update((y, bits) for y in step.outputs if y.is_real)

    outputs = []
    for i, tensor in enumerate(cover.outputs):
        is_state = i >= len(cover.outputs) - cover.states
        wish = 16 if is_state else widths.get(tensor) if tensor in pinned else None
        outputs.append(converted(tensor, wish or usual(tensor), (tensor.name,)))
    return dataclasses.replace(cover, steps=tuple(steps), outputs=tuple(outputs)), widths


def _with_widths(step: Step, bits: int, settings: Settings, rule: Rule) -> Step:
    weights = KERNELS[step.kernel].weights
    if bits == 16 or settings.target != "litert":  # Beyond XNNPACK's reach.
        step = as_builtin(step)
    if step.kernel == "SOFTMAX" and bits == 16:
        step = step.replace(attrs={**step.attrs, "least_power": LEAST_POWER})
    if weights is None:
        return step.replace(bits=bits)
    weight_bits = rule.weight_bits or settings.weight_bits
    # Where 4 bits would be stored in 8, they cost accuracy and save nothing; Vela compresses them.
    is_stored_wide = bits not in weights.packed.get(settings.target, ())
    # A norm's scales, and filters that a rule made, are few and have no slack to give.
    operand = step.inputs[1]
    is_exact = isinstance(operand, Expr) and (
        operand.op == "broadcast" or not any(operand.tensors())
    )
    if is_exact or (weight_bits <= 4 and is_stored_wide and settings.target != "ethos-u"):
        weight_bits = 8
    per_channel = settings.per_channel if rule.per_channel is None else rule.per_channel
    if weight_bits <= 4 and settings.target in weights.packs_per_tensor:
        per_channel = False
    return step.replace(bits=bits, weight_bits=weight_bits, per_channel=per_channel)
