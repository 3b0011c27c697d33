"""Applies a plan to a live graph, in place."""

from __future__ import annotations

from collections.abc import Mapping

import tensorflow as tf

from quantize.input_to_ops import InputToOps
from quantize.kernels.steps import Tensor
from quantize.simulation.simulator import Simulator


def apply_plan(
    consumers: InputToOps, simulator: Simulator, detours: Mapping[str, str]
) -> list[tf.Tensor]:
    """Builds each step, and makes whatever read the float tensor read the step's result.

    The float ops stay in the graph, unread. `detours` gives Identity ops another tensor to read,
    which is how dropout comes in. Returns the plan's outputs.
    """
    graph, plan, values = consumers.graph, simulator.plan, simulator.values
    # Tensors that a rule made have a "#" in their names, and no place in the graph.
    tensors = [*plan.inputs, *(y for step in plan.steps for y in step.outputs)]
    live = {t: graph.get_tensor_by_name(t.name) for t in tensors if "#" not in t.name}
    sources = {name: graph.get_operation_by_name(name).inputs[0] for name in detours}
    for name, tensor in detours.items():
        consumers.reroute(
            [(graph.get_operation_by_name(name), 0)], graph.get_tensor_by_name(tensor)
        )
    uses = {tensor: consumers.uses(value) for tensor, value in live.items()}
    source_uses = {name: consumers.uses(value) for name, value in sources.items()}

    def publish(tensor: Tensor) -> None:
        if tensor in live and live[tensor].dtype == tensor.dtype:
            consumers.reroute(uses[tensor], values[tensor.name])

    for tensor in plan.inputs:
        simulator.admit(tensor, live[tensor])
        publish(tensor)
    for step in plan.steps:
        if step.attrs.get("in_place"):
            (y,) = step.outputs
            values[y.name] = live[y] if live[y].dtype == y.dtype else values[step.tensors[0].name]
            continue
        with tf.name_scope(f"{step.layer.partition(':')[0]}/quantized/"):
            simulator.run(step)
        for y in step.outputs:
            # Dropout between a linear op and what was folded into it acts on their joint result.
            for name in step.nodes if y in live else ():
                if name in detours:
                    consumers.reroute(source_uses[name], values[y.name])
                    values[y.name] = graph.get_operation_by_name(name).outputs[0]
            publish(y)
    return [values[tensor.name] for tensor in plan.outputs]
