"""Applies a plan to a live graph, in place."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import tensorflow as tf

from graph_transforms.affine import LINK_OPS
from quantize.errors import ModelError
from quantize.input_to_ops import InputToOps
from quantize.kernels import KERNELS
from quantize.kernels.steps import Step, Tensor
from quantize.kernels.table import compute
from quantize.planning.cover import producers_of
from quantize.simulation.quantizers import straight_through
from quantize.simulation.simulator import Simulator


def apply_plan(
    consumers: InputToOps, simulator: Simulator, detours: Mapping[str, str]
) -> list[tf.Tensor]:
    """Builds each step, and makes whatever read the float tensor read the step's result.

    The float ops stay in the graph, unread. `detours` gives Identity ops another tensor to read,
    which is how dropout comes in. Returns the plan's outputs.
    """
    return Rewiring(consumers, simulator, detours).run()


def take_detour(consumers: InputToOps, name: str, tensor: tf.Tensor) -> None:
    """Makes an Identity op read `tensor`."""
    identity = consumers.graph.get_operation_by_name(name)
    if not tensor.shape.is_compatible_with(usual := identity.inputs[0].shape):
        raise ModelError(
            f"{tensor.op.name!r} gives the shape {tensor.shape} in training, where inference has "
            f"{usual}. Move that layer into the data pipeline, so that the model sees one size."
        )
    consumers.reroute([(identity, 0)], tensor)


class Rewiring:
    def __init__(
        self, consumers: InputToOps, simulator: Simulator, detours: Mapping[str, str]
    ) -> None:
        self.consumers, self.simulator, self.detours = consumers, simulator, detours
        self.graph, self.plan, self.values = consumers.graph, simulator.plan, simulator.values
        self.producers = producers_of(self.plan.steps)
        read = [x for step in self.plan.steps for x in step.tensors]
        tensors = [*self.plan.inputs, *self.producers, *read, *self.plan.outputs]
        # Tensors that a rule made have a "#" in their names, and no place in the graph.
        self.live = {t: self.graph.get_tensor_by_name(t.name) for t in tensors if "#" not in t.name}
        self._undisturbed = {name: self.operation(name).inputs[0] for name in detours}
        for name, tensor in detours.items():
            take_detour(consumers, name, self.graph.get_tensor_by_name(tensor))
        # Collected before anything is built, or new ops would be made to read themselves.
        self._uses = {
            tensor.name: consumers.uses(tensor)
            for tensor in (*self.live.values(), *self._undisturbed.values())
        }

    def operation(self, name: str) -> tf.Operation:
        return self.graph.get_operation_by_name(name)

    def run(self) -> list[tf.Tensor]:
        self._admit(self.plan.inputs)
        for step in self.plan.steps:
            with tf.name_scope(f"{step.layer.partition(':')[0]}/quantized/"):
                self._admit(step.tensors)
                self.build(step)
            for y in step.outputs:
                self._publish(y)
        self._admit(self.plan.outputs)
        return [self.values[tensor.name] for tensor in self.plan.outputs]

    def _admit(self, tensors: Sequence[Tensor]) -> None:
        """Takes in from the graph what no step makes."""
        for tensor in tensors:
            if tensor.name not in self.values:
                self.simulator.admit(tensor, self.live[tensor])
                self._publish(tensor)

    def _publish(self, tensor: Tensor) -> None:
        live, value = self.live.get(tensor), self.values[tensor.name]
        if live is not None and live is not value and live.dtype == value.dtype:
            self.consumers.reroute(self._uses[live.name], value)

    def build(self, step: Step) -> None:
        """Puts a step's results into the simulator's values."""
        self.simulator.run(step)
        if step.kernel == "FLOAT" and self._holds_detour(step):
            self.values.update((y.name, self.live[y]) for y in step.outputs)
            return
        y = step.outputs[0]
        if y not in self.live or self.live[y].dtype != self.values[y.name].dtype:
            return
        if not step.attrs.get("in_place"):
            if y.is_real and not self.detours.keys().isdisjoint(step.nodes):
                self._disturb(step, y)
        elif step.layer in self.detours:
            self.values[y.name] = self.live[y]
        elif self.live[y].op.type == "StopGradient":
            self.values[y.name] = tf.stop_gradient(self.values[y.name])

    def _holds_detour(self, island: Step) -> bool:
        """Says whether an island's copy of the ops lacks dropout that the graph's own ops have."""
        read = [x.op.name for name in island.nodes for x in self.operation(name).inputs]
        made = [self.live[y].op.name for y in island.outputs]
        entries = {x.name.partition(":")[0] for x in island.tensors}
        return any(name in self.detours and name not in entries for name in (*read, *made))

    def _disturb(self, step: Step, y: Tensor) -> None:
        """Lets dropout act between a linear op and the batch norm or ReLU that was folded into it.

        The step's result is taken back to that point, and the graph's own ops go on from there.
        """
        first = next(i for i, name in enumerate(step.nodes) if name in self.detours)
        rest = [self.operation(name) for name in step.nodes[first:]]
        links = [op for op in rest if op.type not in ("Identity", "Relu", "Relu6")]
        if all(op.type in LINK_OPS for op in links):
            inner = self._unfinished(y)
            if links:
                shift = _replay(links, rest, tf.zeros_like(inner))
                scale = _replay(links, rest, tf.ones_like(inner)) - shift
                inner = tf.math.divide_no_nan(inner - shift, scale)
            self.consumers.reroute(self._uses[self._undisturbed[step.nodes[first]].name], inner)
        # Dropout scales values up past the range that inference needs, so none are clipped.
        result, scale = self.live[y], self.simulator.grid(y).scale
        self.values[y.name] = straight_through(result, tf.round(result / scale) * scale)

    def _unfinished(self, y: Tensor) -> tf.Tensor:
        """Returns a layer's result before its activation and its rounding."""
        step = self.producers[y]
        operands = self.simulator.operands(step)
        for slot, x in enumerate(step.inputs if KERNELS[step.kernel].keeps_range else ()):
            if isinstance(x, Tensor) and x not in self.live:
                operands[slot] = self._unfinished(x)
        return compute(step, operands, activate=False)[step.outputs.index(y)]


def _replay(
    links: Sequence[tf.Operation], chain: Sequence[tf.Operation], x: tf.Tensor
) -> tf.Tensor:
    """Repeats ops on `x`, which stands in for what each read from the chain."""
    for op in links:
        inputs = [x if tensor.op in chain else tensor for tensor in op.inputs]
        attrs = {key: attr for key, attr in op.node_def.attr.items() if not key.startswith("_")}
        x = op.graph.create_op(op.type, inputs, attrs=attrs).outputs[0]
    return x
