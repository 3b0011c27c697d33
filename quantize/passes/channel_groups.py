"""Splits a layer's channels into groups of like size, so that each group gets scales of its own.

Equalization cannot pass a swish, a GELU or a tanh without ops that undo it on the way. Groups pass
any activation, and cost only the op that joins them again.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from quantize.analysis import latency
from quantize.analysis.channel_order import ChannelOrder
from quantize.analysis.channels import read_in_training, sole_users
from quantize.analysis.sensitivity import rounding_variance, rounds
from quantize.ir.builder import Declined, Rewrite
from quantize.ir.expressions import Expr, call, vector
from quantize.ir.graph import LoweredGraph, Replacements
from quantize.ir.ops import Op, Tensor
from quantize.kernels import KERNELS
from quantize.passes.compilation import Compilation
from quantize.passes.precision import priors
from quantize.targets import TARGETS, costs

# XNNPACK's depthwise kernels take this many channels at once. In groups of 16, the first block of
# EfficientNet-B0 took twice as long.
_LANES = 32
_MOST_GROUPS = 4  # The fourth gave that network about 0.1 dB.
_MOST_CUTS = 5  # From each end of a group. It only bounds the search.


def split_channel_groups(c: Compilation) -> LoweredGraph:
    splitter = _Splitter(c)
    graph = c.rewritten(splitter.changes_for)
    if splitter.has_new_values:
        c.invalidate(["statistics"])
    return graph


class _Splitter:
    def __init__(self, c: Compilation) -> None:
        self._c, graph = c, c.graph
        self._pinned = set[str]().union(*read_in_training(c.program, graph))
        self._pinned.update(graph.expression_uses)
        self._pinned |= {y.name for y in (*graph.outputs, *c.results.tensors)}
        detours = c.program.training.detours.keys()
        adjustable = {
            op
            for op in sole_users(graph) - priors.recurrent(graph)
            if c.activation_bits(op) == 8 and detours.isdisjoint(op.nodes) and op.tensors[0].is_real
        }
        self._order = ChannelOrder(graph, c.evaluate, adjustable, self._pinned)
        self._latency = c.latency()
        self.has_new_values = False  # Otherwise the statistics are kept true.

    def changes_for(self, first: Op) -> Replacements | None:
        run = self._order.run_after(first) if self._order.mixes(first) else []
        if not any(map(self._stops_factors, run[1:-1])):
            return None
        last, reordered = run[-1], []
        if self._order.keeps_apart(last):
            reordered = self._order.sharing_order(last.outputs[0])
            if not reordered or first.tensors[0] in reordered:
                raise Declined("the ops after its depthwise layer need their order of channels")
        elif not self._order.mixes(last):
            raise Declined(f"the weights of {last.layer!r} cannot be parted")
        groups = self._best_groups(run)
        if len(groups) == 1:
            raise Declined("its channels are too much alike")
        return (
            self._concatenated(run, groups, reordered) if reordered else self._summed(run, groups)
        )

    def _stops_factors(self, op: Op) -> bool:
        """XNNPACK gets every hard-swish in a form that passes them."""
        if op.kernel == "HARD_SWISH":
            return not TARGETS[self._c.settings.target].has_xnnpack
        return KERNELS[op.kernel].elementwise and not KERNELS[op.kernel].commutes_with_scale

    @functools.cached_property
    def _whole(self) -> tuple[float, int]:
        return self._latency.of_all(self._c.graph.ops), self._latency.bytes(self._c.graph.ops)

    def _best_groups(self, run: Sequence[Op]) -> list[np.ndarray]:
        c, (y,), (time, size) = self._c, run[-1].outputs, self._whole
        rounded = [op.outputs[0] for op in run[:-1] if rounds(op) and not KERNELS[op.kernel].fixed]
        summaries, sensitivities = c.statistics.summaries, c.sensitivity.channels
        if not all(x.name in summaries and x in sensitivities for x in rounded):
            raise Declined("its channels were not measured")
        ends = np.array([summaries[x.name].foreseen() for x in rounded])
        slopes = np.array([sensitivities[x] for x in rounded])

        def error(group: np.ndarray) -> float:
            return float(
                rounding_variance(ends[..., group].max(2).sum(1)) @ slopes[:, group].sum(1)
            )

        # The estimate for a group's ranges allows for larger values than the samples show.
        whole = sum(c.rounding_error(x, saturates=False) for x in rounded)
        share = whole / (error(np.arange(ends.shape[2])) + 1e-60)
        is_summed = self._order.mixes(run[-1])
        kernel, values = "ADD" if is_summed else "CONCATENATION", c.statistics.sizes[y.name]
        join = costs.nanoseconds(c.settings.target, kernel, 8, values, only_moves=not is_summed)
        join += self._latency.of_all(run, values=0)
        added = self._equalized_error(y) if is_summed else 0.0  # The terms are rounded too.

        def penalty(groups: list[np.ndarray]) -> float:
            joins = len(groups) - 1
            # The rest of the model will be mended as far as a user notices.
            total = 3 * latency.UNNOTICED + share * sum(map(error, groups)) + added * joins
            more = math.log1p(joins * len(run) * latency.OP_BYTES / size)
            return c.penalty(total, time + joins * join) + more

        # Each step parts the one group, by the channels' sizes in the one tensor, that pays most.
        groups = [np.arange(ends.shape[2])]
        while len(groups) < _MOST_GROUPS:
            options = (
                [*groups[:i], *halves, *groups[i + 1 :]]
                for i, group in enumerate(groups)
                for spans in ends.sum(1)
                for halves in _partings(group, spans)
            )
            if (best := min([groups, *options], key=penalty)) is groups:
                break
            groups = best
        return groups

    def _equalized_error(self, x: Tensor) -> float:
        """Returns about what rounding a tensor will cost once each channel has its own factor."""
        summary, slopes = self._c.statistics.summaries.get(x.name), self._c.sensitivity.channels
        if summary is None or x not in slopes:
            return self._c.rounding_error(x)
        return float(rounding_variance(summary.foreseen().sum(0)) @ slopes[x])

    def _copy(self, run: Sequence[Op], group: np.ndarray, number: int, whole: int = 0) -> list[Op]:
        """Returns a run for one group. Its last `whole` ops keep all their output channels."""
        tensors = {
            y: y.derived(f"group{number}", shape=(*y.shape[:-1], len(group)))
            for op in run[: len(run) - whole]
            for y in op.outputs
        }
        self._describe(tensors, group)
        return [self._taken(op, group, tensors) for op in run]

    def _describe(self, tensors: Mapping[Tensor, Tensor], channels: np.ndarray) -> None:
        statistics = self._c.statistics
        for old, new in tensors.items():
            summary = statistics.summaries.get(old.name)
            if summary and len(summary.lows) == old.shape[-1]:
                size = statistics.sizes[old.name] * len(channels) / len(summary.lows)
                statistics.describe(new, summary.taken(channels), size)
            else:
                self.has_new_values = True

    def _summed(self, run: Sequence[Op], groups: Sequence[np.ndarray]) -> Replacements:
        b, bias, terms = Rewrite(run[-1], "join"), run[-1].expressions[1], []
        for number, group in enumerate(groups):
            *parts, layer = self._copy(run, group, number, whole=1)
            b.ops += parts
            terms.append(b.emit_like(layer.replace(activation=None), *layer.inputs[:2], bias))
            bias = call("Mul", bias, 0.0)
        functools.reduce(functools.partial(b.emit, "ADD"), terms)
        self.has_new_values = True
        return {**dict.fromkeys(run, ()), run[-1]: b.finished()}

    def _concatenated(
        self, run: Sequence[Op], groups: Sequence[np.ndarray], reordered: Collection[Tensor]
    ) -> Replacements:
        """The `reordered` tensors take on the groups' order, until layers undo it for free."""
        graph, (y,) = self._c.graph, run[-1].outputs
        tensors = {x: x.derived("reordered") for x in reordered}
        self._describe(tensors, order := np.concatenate(groups))
        copies = [self._copy(run, group, number) for number, group in enumerate(groups)]
        b = Rewrite(run[-1], "join")
        b.emit("CONCATENATION", *(ops[-1].outputs[0] for ops in copies), axis=y.rank - 1)
        joined = [*itertools.chain(*copies), b.ops[0].replace(outputs=(tensors[y],))]
        around = (op for x in reordered for op in (graph.producers[x], *graph.readers[x]))
        changes = {op: [self._taken(op, order, tensors)] for op in around}
        return {**changes, **dict.fromkeys(run, ()), run[-1]: joined}

    def _taken(self, op: Op, channels: np.ndarray, tensors: Mapping[Tensor, Tensor]) -> Op:
        """Returns an op that reads or gives only these `channels` of the `tensors`."""

        def taken(x: Expr, axis: int) -> Expr:
            shape = self._c.evaluate(x).shape
            is_alike = len(shape) < -axis or shape[axis] == 1
            return x if is_alike else call("take", x, channels, len(shape) + axis)

        inputs = list(op.inputs)
        if self._order.mixes(op) and inputs[0] in tensors:
            inputs[1] = taken(op.expressions[0], -2)
        kernel = KERNELS[op.kernel]
        if op.outputs[0] in tensors and (kernel.weights or kernel.elementwise):
            inputs = [taken(x, -1) if isinstance(x, Expr) else x for x in inputs]
        elif op.kernel == "RESHAPE" and len(channels) != op.outputs[0].shape[-1]:
            inputs[1] = vector([size or -1 for size in tensors[op.outputs[0]].shape])
        return op.replace(inputs=tuple(inputs)).renamed(tensors)


def _partings(group: np.ndarray, spans: np.ndarray) -> Iterator[list[np.ndarray]]:
    """Yields ways to part narrow channels from wide ones. Either kind may be few."""
    order, lanes = group[np.argsort(spans[group], kind="stable")], len(group) // _LANES
    counts = np.geomspace(1, max(lanes / 2, 1), _MOST_CUTS).round().astype(int) * _LANES
    for cut in sorted({*counts, *(len(group) - counts)}) if lanes > 1 else ():
        yield [np.sort(order[:cut]), np.sort(order[cut:])]
