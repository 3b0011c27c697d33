"""Applies a plan to a live graph, in place."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import tensorflow as tf

from graph_transforms.affine import LINK_OPS, SHAPE_READERS
from graph_transforms.graph import reachable
from quantize.analysis.loops import Loop
from quantize.errors import ModelError
from quantize.input_to_ops import InputToOps
from quantize.ir.ops import Op, Tensor
from quantize.kernels import KERNELS
from quantize.kernels.table import compute
from quantize.simulation import looping
from quantize.simulation.quantizers import straight_through
from quantize.simulation.simulator import Simulator


def apply_plan(
    consumers: InputToOps, simulator: Simulator, detours: Mapping[str, str]
) -> list[tf.Tensor]:
    """Builds each op, and makes whatever read the float tensor read the op's result.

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
        self.producers = self.plan.producers
        read = [x for op in self.plan.ops for x in op.tensors]
        tensors = [*self.plan.inputs, *self.producers, *read, *self.plan.outputs]
        self.live = {t: self.graph.get_tensor_by_name(t.name) for t in tensors if not t.is_internal}
        self._undisturbed = {name: self.operation(name).inputs[0] for name in detours}
        for name, tensor in detours.items():
            take_detour(consumers, name, self.graph.get_tensor_by_name(tensor))
        # A loop's inputs may take a size from one of its results, which would then be a cycle.
        self._feeding: set[tf.Operation] = set()
        # Collected before anything is built, or new ops would be made to read themselves.
        self._uses = {
            tensor.name: consumers.uses(tensor)
            for tensor in (*self.live.values(), *self._undisturbed.values())
        }

    def operation(self, name: str) -> tf.Operation:
        return self.graph.get_operation_by_name(name)

    def run(self) -> list[tf.Tensor]:
        self._admit(self.plan.inputs)
        items = looping.schedule(self.plan, self.detours)
        for item in items:
            if isinstance(item, Loop):
                made = looping.build_loop(item, self.values, self.build, self._read_by(items))
                results = (self.values[y.name].op for y in made)
                self._feeding.update(reachable(results, lambda op: (x.op for x in op.inputs)))
            else:
                with tf.name_scope(f"{item.layer.partition(':')[0]}/quantized/"):
                    self._admit(item.tensors)
                    self.build(item)
                made = list(item.outputs)
            for y in made:
                self._publish(y)
        self._admit(self.plan.outputs)
        return [self.values[tensor.name] for tensor in self.plan.outputs]

    def _read_by(self, items: Sequence[Op | Loop]) -> set[Tensor]:
        """Returns the tensors that are needed outside a loop's steps, as by a loss or dropout."""
        planned = {name for op in self.plan.ops for name in op.nodes} - self.detours.keys()
        read = {*self.plan.outputs}
        for item in items:
            if isinstance(item, Loop):
                read.update(item.series, *(item.series[x] for x in item.sequences))
            else:
                read.update(item.tensors)
        for tensor, live in self.live.items():
            users = (op for op, _ in self._uses[live.name])
            if any(op.name not in planned and op.type not in SHAPE_READERS for op in users):
                read.add(tensor)
        return read

    def _admit(self, tensors: Sequence[Tensor]) -> None:
        """Takes in from the graph what no op makes."""
        for tensor in tensors:
            if tensor.name not in self.values:
                self.simulator.admit(tensor, self.live[tensor])
                self._publish(tensor)

    def _publish(self, tensor: Tensor) -> None:
        live, value = self.live.get(tensor), self.values[tensor.name]
        if live is not None and live is not value and live.dtype == value.dtype:
            uses = [use for use in self._uses[live.name] if use[0] not in self._feeding]
            self.consumers.reroute(uses, value)

    def build(self, op: Op) -> None:
        """Puts an op's results into the simulator's values."""
        self.simulator.run(op)
        if op.kernel == "FLOAT" and self._holds_detour(op):
            self.values.update((y.name, self.live[y]) for y in op.outputs)
            return
        y = op.outputs[0]
        if y not in self.live or self.live[y].dtype != self.values[y.name].dtype:
            return
        if not op.attrs.get("in_place"):
            if y.is_floating and not self.detours.keys().isdisjoint(op.nodes):
                self._disturb(op, y)
        elif op.layer in self.detours:
            self.values[y.name] = self.live[y]
        elif self.live[y].op.type == "StopGradient":
            self.values[y.name] = tf.stop_gradient(self.values[y.name])

    def _holds_detour(self, island: Op) -> bool:
        """Says whether an island's copy of the ops lacks dropout that the graph's own ops have."""
        read = [x.op.name for name in island.nodes for x in self.operation(name).inputs]
        made = [self.live[y].op.name for y in island.outputs]
        entries = {x.name.partition(":")[0] for x in island.tensors}
        return any(name in self.detours and name not in entries for name in (*read, *made))

    def _disturb(self, planned: Op, y: Tensor) -> None:
        """Lets dropout act between a linear op and the batch norm or ReLU that was folded into it.

        The op's result is taken back to that point, and the graph's own ops go on from there.
        """
        first = next(i for i, name in enumerate(planned.nodes) if name in self.detours)
        rest = [self.operation(name) for name in planned.nodes[first:]]
        links = [op for op in rest if op.type not in ("Identity", "Relu", "Relu6")]
        if all(op.type in LINK_OPS for op in links):
            inner = self._unfinished(y)
            if links:
                shift = _replay(links, rest, tf.zeros_like(inner))
                scale = _replay(links, rest, tf.ones_like(inner)) - shift
                inner = tf.math.divide_no_nan(inner - shift, scale)
            self.consumers.reroute(self._uses[self._undisturbed[planned.nodes[first]].name], inner)
        if not y.is_real:
            self.values[y.name] = self.live[y]
            return
        # Dropout scales values up past the range that inference needs, so none are clipped.
        result, scale = self.live[y], self.simulator.grid(y).scale
        self.values[y.name] = straight_through(result, tf.round(result / scale) * scale)

    def _unfinished(self, y: Tensor) -> tf.Tensor:
        """Returns a layer's result before its activation and its rounding."""
        op = self.producers[y]
        operands = self.simulator.operands(op)
        for slot, x in enumerate(op.inputs if KERNELS[op.kernel].keeps_range else ()):
            if isinstance(x, Tensor) and x not in self.live:
                operands[slot] = self._unfinished(x)
        return compute(op, operands, activate=False)[op.outputs.index(y)]


def _replay(
    links: Sequence[tf.Operation], chain: Sequence[tf.Operation], x: tf.Tensor
) -> tf.Tensor:
    """Repeats ops on `x`, which stands in for what each read from the chain."""
    for op in links:
        inputs = [x if tensor.op in chain else tensor for tensor in op.inputs]
        attrs = {key: attr for key, attr in op.node_def.attr.items() if not key.startswith("_")}
        x = op.graph.create_op(op.type, inputs, attrs=attrs).outputs[0]
    return x
