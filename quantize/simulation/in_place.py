"""Applies a plan around a live graph's own ops, which go on computing.

Rounded weights go into each linear op's slot, and a quantizer after each layer. Batch norm stays
where it is, live or frozen: with a symmetric grid for each channel, `FQ(W * s) / s == FQ(W)`.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from graph_transforms import affine
from graph_transforms.graph import Graph
from quantize.input_to_ops import InputToOps, Slot
from quantize.ir.expressions import Evaluator, Expr
from quantize.ir.ops import Op, Tensor
from quantize.ir.plan import Plan
from quantize.kernels import KERNELS, RangeRule, kernels_where
from quantize.simulation import observing, quantizers
from quantize.simulation.simulator import Simulator

_CONVOLUTIONS = frozenset({"Conv2D", "Conv3D", "Conv2DBackpropInput", "DepthwiseConv2dNative"})
_MOVES = kernels_where(lambda kernel: kernel.only_reshapes) | {"TRANSPOSE"}


def unfolded(op: Op) -> tuple[Expr, Expr | None] | None:
    """Returns an op's own weights, channels last, and the scale that is folded into them.

    An op with no weights gives None, as does one whose weights are only such a scale.
    """
    weights = op.inputs[1] if KERNELS[op.kernel].weights else None
    if not isinstance(weights, Expr) or weights.op == "broadcast":
        return None
    return (weights.args[0], weights.args[1]) if weights.op == "Mul" else (weights, None)


def stored_weights(op: Op) -> tuple[Expr, Expr | None] | None:
    """Is `unfolded`, but not for weights that lowering made up, as it does for a Cumsum."""
    parts = unfolded(op)
    return parts if parts and any(parts[0].tensors()) else None


def source_of(weights: Expr) -> str:
    """Returns the name of the tensor that reshapes and transposes made these weights from."""
    return next(weights.tensors())


def as_stored(values: tf.Tensor, weights: Expr, evaluate: Evaluator) -> tf.Tensor:
    """Takes values that are laid out like `weights` back to the layout of their source."""
    while weights.op != "tensor":
        inner, *order = weights.args
        if weights.op == "reshape":
            values = tf.reshape(values, evaluate(inner).shape)
        else:
            values = tf.transpose(values, np.argsort(order[0].payload[2]) if order else None)
        weights = inner
    return values


def has_own_range(op: Op) -> bool:
    """Says whether an op's outputs take values that its inputs' ranges may not hold."""
    kernel = KERNELS[op.kernel]
    if not kernel.keeps_range or not any(x.is_real for x in op.tensors):
        return op.kernel != "QUANTIZE"
    has_constants = bool(op.expressions) and not KERNELS[op.kernel].gathers
    return kernel.rule is RangeRule.SHARED and has_constants


def needs_fake_quant(op: Op) -> bool:
    """Says whether an op's results may fall between the levels that its inputs lie on."""
    return KERNELS[op.kernel].rounds or has_own_range(op)


def places(plan: Plan) -> dict[Tensor, Tensor]:
    """Maps each result that needs a quantizer to the graph's tensor that has its values.

    That is the result itself, or what the layer's last reshapes and transposes make of it. A
    result that stays inside an op has no place.
    """
    moved: dict[Tensor, Tensor] = {}
    found = {}
    for op in reversed(plan.ops):
        for y in op.outputs:
            place = moved.get(y) if y.is_internal else y
            if place is None or not y.is_real:
                continue
            if needs_fake_quant(op):
                found[y] = place
            elif op.kernel in _MOVES:
                moved[op.tensors[0]] = place
    return found


class Rewriter:
    """Edits one live graph. `edits` lists each slot that it changed, with what that read before.

    `view` is `consumers.view` from before any op was added; asking for it again would be slow.
    `read` gives the tensors that the plan's expressions name. `is_on` is the delay's switch. With
    a `simulator`, the weights, biases and constants are exactly those of the file, which takes
    frozen batch norm; without one, only the weights are rounded.
    """

    def __init__(
        self,
        consumers: InputToOps,
        view: Graph,
        plan: Plan,
        read: Callable[[str], tf.Tensor],
        is_on: tf.Tensor | None = None,
        simulator: Simulator | None = None,
    ) -> None:
        self.edits: list[tuple[Slot, tf.Tensor]] = []
        self._consumers = consumers
        self._graph = consumers.graph
        self._plan = plan
        self._is_on = is_on
        self._simulator = simulator
        self._evaluate = simulator.evaluate if simulator else Evaluator(read)
        self._rounded: dict[tuple[Expr, int], tf.Tensor] = {}
        self._latest: dict[str, tf.Tensor] = {}
        self._twins: dict[tf.Operation, tf.Operation] = {}
        self._view = view
        self._least_scale = tf.constant(quantizers.MIN_SPAN / 256, name="least_scale")

    def uses(self, tensor: tf.Tensor) -> list[Slot]:
        """Returns the slots that read a tensor before any edit."""
        value = self._view.nodes[tensor.op.name].output(tensor.value_index)
        uses = [(self._graph.get_operation_by_name(node.name), slot) for node, slot in value.uses]
        return uses + [(self._twins[op], slot) for op, slot in uses if op in self._twins]

    def follow(self, twin: tf.Operation, op: tf.Operation) -> None:
        """Makes later edits of an op's inputs apply to a new op too."""
        self._twins[op] = twin

    def reroute(self, uses: list[Slot], old: tf.Tensor, new: tf.Tensor) -> None:
        self.edits += [(use, old) for use in uses]
        self._consumers.reroute(uses, new)

    def latest(self, live: tf.Tensor) -> tf.Tensor:
        """Returns what stands for one of the graph's own tensors after the edits so far."""
        return self._latest.get(live.name, live)

    def replace(self, live: tf.Tensor, new: tf.Tensor, uses: list[Slot] | None = None) -> tf.Tensor:
        """Makes a tensor's readers, or some of them, read `new`, on which later edits build."""
        self.reroute(self.uses(live) if uses is None else uses, self.latest(live), new)
        self._latest[live.name] = new
        return new

    def insert(
        self, live: tf.Tensor, rounded: tf.Tensor, uses: list[Slot] | None = None
    ) -> tf.Tensor:
        """Puts a fake-quant op's result in a tensor's place, once the delay is over."""
        return self.replace(live, observing.switched(self._is_on, rounded, self.latest(live)), uses)

    def switch(self, uses: list[Slot], plain: tf.Tensor, quantized: tf.Tensor) -> None:
        """Is `insert` for an operand that is rounded for these slots alone."""
        self.reroute(uses, plain, observing.switched(self._is_on, quantized, plain))

    def round_operands(self, op: Op) -> None:
        """Puts an op's stored operands on their grids."""
        if parts := stored_weights(op):
            self._round_weights(op, *parts)
        elif self._simulator and op.expressions and not KERNELS[op.kernel].weights:
            for slot, operand in enumerate(op.inputs):
                is_plain = isinstance(operand, Expr) and operand.op == "tensor"
                uses = self._own_uses(op, operand.payload) if is_plain else []  # type: ignore[union-attr]
                if uses and (rounded := self._simulator.constants(op).get(slot)):
                    self.switch(uses, uses[0][0].inputs[uses[0][1]], rounded.values)

    def _own_uses(self, op: Op, name: str) -> list[Slot]:
        """Returns the slots of an op's own ops that read a tensor, and so no regularizer's."""
        nodes = self._view.nodes
        return [
            (self._graph.get_operation_by_name(node), slot)
            for node in op.nodes
            for slot, value in enumerate(nodes[node].inputs if node in nodes else ())
            if value.name == name
        ]

    def _round_weights(self, op: Op, weights: Expr, scale: Expr | None) -> None:
        uses = self._own_uses(op, source_of(weights))
        plain = self._graph.get_tensor_by_name(source_of(weights))
        if self._simulator:
            constants = self._simulator.constants(op)
            values, bias = constants[1].values, op.inputs[2]
            assert isinstance(bias, Expr)
            error = constants[2].values - self._evaluate(bias)
            if scale is not None:
                values, error = (
                    tf.math.divide_no_nan(x, self._evaluate(scale)) for x in (values, error)
                )
            self.switch(uses, plain, as_stored(values, weights, self._evaluate))
            self._add_bias_error(*uses[0], error)
            return
        key = weights, op.weights.bits
        if key not in self._rounded:
            values = quantizers.quantize_weights(
                self._evaluate(weights), op.weights.bits, True, None, self._least_scale
            ).values
            stored = as_stored(values, weights, self._evaluate)
            self._rounded[key] = observing.switched(self._is_on, stored, plain)
        self.reroute(uses, plain, self._rounded[key])

    def _add_bias_error(self, op: tf.Operation, slot: int, error: tf.Tensor) -> None:
        """Adds what rounding changes in the bias to the linear op's result."""
        (y,) = op.outputs
        if op.type in _CONVOLUTIONS:
            axis = affine.channel_axis(self._view.nodes[op.name], y.shape.rank)
        elif "MatMul" in op.type:
            axis = -1 if slot else -2
        else:
            return
        # A bare linear op has no bias, and its quantizer reads it.
        if y.name not in self._plan.range_numbers:
            self.switch(self.uses(y), y, y + tf.reshape(error, [-1] + [1] * (-axis - 1)))
