"""Puts a plan's quantizers and range variables into a script's graph."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from collections.abc import Container, Mapping

import tensorflow as tf

from quantize.input_to_ops import InputToOps, Slot
from quantize.ir.ops import Op, Tensor
from quantize.ir.plan import Plan
from quantize.kernels import KERNELS
from quantize.session import batch_norm_freezing
from quantize.session.inference import Inference
from quantize.session.naming import RangeNames
from quantize.session.network import Network
from quantize.session.ranges import Ranges
from quantize.session.records import Quantizer, Record, Site
from quantize.simulation import in_place, observing, quantizers
from quantize.simulation.in_place import Rewriter
from quantize.simulation.simulator import Simulator

Bounds = tuple[tf.Tensor, tf.Tensor]


@dataclasses.dataclass(frozen=True)
class Options:
    is_training: bool
    weight_bits: int = 8
    activation_bits: int = 8
    symmetric: bool = False
    quant_delay: int | None = None
    freeze_bn_delay: int | None = None


class Editor:
    """`done` has the names of the nodes that an earlier call quantized."""

    def __init__(
        self,
        consumers: InputToOps,
        form: Inference,
        network: Network,
        names: RangeNames,
        plan: Plan,
        options: Options,
        done: Container[str],
    ) -> None:
        self._form, self._network, self._plan, self._options = form, network, plan, options
        self._ops = [op for op in plan.ops if op.layer not in done]
        self._outputs = set(plan.outputs)
        self._places = {x: x for x in plan.inputs if x.is_real} | in_place.places(plan)
        self._places = {t: at for t, at in self._places.items() if form.is_live(at.name)}
        self._sites = self._planned_sites(names)
        self._all_sites = self._with_unplanned(names)
        self._spans = _spanned_sites(plan, self._sites)
        self._quantizers: list[Quantizer] = []
        self._graph = graph = consumers.graph
        view = consumers.view
        self._consumers, self._before = consumers, view.nodes
        with graph.name_scope("quantize"):
            self._ranges = Ranges(graph, self._all_sites, options.is_training)
            is_on = self._after(options.quant_delay) if options.quant_delay else None
            simulator = None if options.is_training else self._simulator()
            self._rewriter = Rewriter(consumers, view, plan, form.read, is_on, simulator)

    def _planned_sites(self, names: RangeNames) -> dict[str, Site]:
        """Returns the variables for each of the plan's tensors that needs a range and has some."""
        sites = {}
        for tensor, place in self._places.items():
            op = self._plan.producers.get(tensor)
            if op and (not in_place.has_own_range(op) or self._plan.range_of(tensor).fixed):
                continue
            if name := names.find(self._form.view.value(place.name)):
                bits = self._bits(self._plan.range_numbers[tensor.name])
                sites[tensor.name] = Site(
                    name.own,
                    self._live(tensor).name,
                    op.activation if op else None,
                    bits,
                    bool(self._options.symmetric) or bits > 8,
                    name.contrib,
                    name.is_optional,
                )
        return sites

    def _with_unplanned(self, names: RangeNames) -> list[Site]:
        """A range that this plan has no use for keeps its variables, for the checkpoint's sake."""
        planned = collections.defaultdict(list)
        for site in self._sites.values():
            planned[site.name].append(site)
        bits = self._options.activation_bits
        return [
            site
            for name in names.all
            for site in planned[name.own]
            or [Site(name.own, "", None, bits, False, name.contrib, True)]
        ]

    def _live(self, tensor: Tensor) -> tf.Tensor:
        return self._form.tensor(self._places[tensor].name)

    def _bits(self, number: int) -> int:
        """The plan may widen a range to 16 bits, and a kernel may dictate one."""
        planned, asked = self._plan.ranges[number], self._options.activation_bits
        is_as_asked = planned.bits == self._plan.settings.activation_bits and not planned.fixed
        return asked if is_as_asked else planned.bits

    def _after(self, delay: int) -> tf.Tensor:
        return observing.has_started(self._ranges.step, math.ceil(delay))

    def _bounds(self, number: int, fresh: dict[str, Bounds]) -> Bounds | None:
        """Returns the ends of a range. `fresh` has those of the site that was just updated."""
        planned, tensors = self._plan.ranges[number], self._spans[number]
        if planned.fixed:
            low, high = map(tf.constant, quantizers.fixed_bounds(planned))
            return low, high
        if not tensors:
            return None
        # Waiting for another site's update could close a cycle, so that one is a step behind.
        read = self._ranges.read_if_trained if fresh else self._ranges.read
        lows, highs = zip(*(fresh.get(t) or read(self._sites[t]) for t in tensors))
        return functools.reduce(tf.minimum, lows), functools.reduce(tf.maximum, highs)

    def _simulator(self) -> Simulator:
        ranges = [dataclasses.replace(r, limits=(-math.inf, math.inf)) for r in self._plan.ranges]
        # A range that is settled at export only sets the scale of a bias here, so it is small.
        bounds = [self._bounds(number, {}) or (-1e-3, 1e-3) for number in range(len(ranges))]
        grids = quantizers.Grids(ranges, tf.reshape(tf.convert_to_tensor(bounds), [-1, 2]))
        return Simulator(self._plan, grids, self._form.read)

    def apply(self) -> Record:
        options, rewriter = self._options, self._rewriter
        if options.freeze_bn_delay is not None:
            with self._graph.name_scope("quantize/freeze_batch_norm/"):
                is_frozen = self._after(options.freeze_bn_delay)
                batch_norm_freezing.freeze(self._form, self._network, rewriter, is_frozen)
        read = {x for planned in self._ops for x in planned.tensors}
        inside = {name for planned in self._ops for name in planned.nodes} | self._form.dropouts
        for x in self._plan.inputs:
            if x in read and x in self._places:
                # The loss of an autoencoder reads the input too, and must see it as it is.
                uses = rewriter.uses(self._live(x))
                self._round(x, [u for u in uses if u[0].name in inside or _branches(u[0])])
        for planned in self._ops:
            with self._graph.name_scope(f"{planned.layer.partition(':')[0]}/quantized/"):
                rewriter.round_operands(planned)
                self._requantize(planned)
            for y in filter(self._places.__contains__, planned.outputs):
                self._round(y, rewriter.uses(self._live(y)), KERNELS[planned.kernel].ties_outwards)
        return Record(
            options.is_training,
            options.weight_bits,
            options.activation_bits,
            [],
            [op.name for op in self._graph.get_operations() if op.name not in self._before],
            [(op.name, slot, tensor.name) for (op, slot), tensor in rewriter.edits],
            self._all_sites,
            self._quantizers,
            self._ranges.counts,
        )

    def _round(self, tensor: Tensor, uses: list[Slot], has_ties: bool = False) -> None:
        live, site = self._live(tensor), self._sites.get(tensor.name)
        x, number = self._rewriter.latest(live), self._plan.range_numbers[tensor.name]
        with self._graph.name_scope(f"{live.op.name}/quantized/"), self._graph.device(live.device):
            fresh = {tensor.name: self._observe(site, self._places[tensor], x)} if site else {}
            if bounds := self._bounds(number, fresh):
                bits, nudged = self._bits(number), x
                if has_ties:
                    nudged = quantizers.break_ties(x, quantizers.make_grid(*bounds, bits))
                rounded = observing.quantize_between(nudged, *bounds, bits)
                rounded = self._if_trained(
                    rounded, x, [tensor.name] if site else self._spans[number]
                )
                self._rewriter.insert(live, rounded, uses)
        planned, bits = self._plan.ranges[number], self._bits(number)
        if planned.fixed:
            self._quantizers.append(
                Quantizer(live.name, bits, [], quantizers.fixed_bounds(planned))
            )
        elif tensors := self._spans[number]:
            names = [self._sites[name].name for name in tensors]
            self._quantizers.append(Quantizer(live.name, bits, names))

    def _observe(self, site: Site, tensor: Tensor, x: tf.Tensor) -> Bounds:
        node = self._form.view.value(tensor.name).node
        is_last = self._options.is_training and tensor in self._outputs
        if not is_last or x.op.name != node.name or x.op.type != node.op or len(x.op.outputs) > 1:
            return self._ranges.observe(site, x, tensor.rank)
        # A loss that is built later reads the script's own handle, and no quantizer. So that op
        # waits for the range, which is observed on a copy of it.
        (copy,) = self._form.build(node, list(x.op.inputs)).outputs
        bounds = self._ranges.observe(site, copy, tensor.rank)
        self._consumers.make_wait(x.op, (end.op for end in bounds))
        return bounds

    def _requantize(self, op: Op) -> None:
        """Rounds a tensor again for the one layer that needs it on another range."""
        if op.kernel != "QUANTIZE" or op.tensors[0].is_internal:
            return
        name = op.tensors[0].name
        number = self._plan.range_numbers[op.outputs[0].name]
        if self._form.is_live(name) and (bounds := self._bounds(number, {})):
            live = self._form.tensor(name)
            x = self._rewriter.latest(live)
            uses = [use for use in self._rewriter.uses(live) if use[0].name in op.nodes]
            rounded = observing.quantize_between(x, *bounds, self._bits(number))
            self._rewriter.switch(uses, x, self._if_trained(rounded, x, self._spans[number]))

    def _if_trained(self, rounded: tf.Tensor, x: tf.Tensor, tensors: list[str] | None) -> tf.Tensor:
        """Leaves `x` as it is where the checkpoint had no range for one of the tensors."""
        for name in tensors or ():
            rounded = observing.switched(self._ranges.is_trained(self._sites[name]), rounded, x)
        return rounded


def _branches(op: tf.Operation) -> bool:
    return op.type in ("Switch", "If", "StatelessIf")


def _spanned_sites(plan: Plan, names: Mapping[str, object]) -> list[list[str] | None]:
    """Returns, for each range, the tensors with variables that it must hold.

    None marks a range that they do not settle, since it also holds a tensor inside an op.
    """
    members: list[list[str] | None] = [[] for _ in plan.ranges]
    owners = [
        *plan.inputs,
        *(y for s in plan.ops if in_place.has_own_range(s) for y in s.outputs),
    ]
    for tensor in (tensor for tensor in owners if tensor.is_real):
        number = plan.range_numbers[tensor.name]
        known = members[number]
        members[number] = (
            [*known, tensor.name] if known is not None and tensor.name in names else None
        )
    for op in (op for op in plan.ops if op.kernel == "QUANTIZE"):
        source, result = (plan.range_numbers[t.name] for t in (op.tensors[0], op.outputs[0]))
        first, second = members[result], members[source]
        members[result] = None if first is None or second is None else [*first, *second]
    return members
