"""Cross-layer equalization: gives each channel the scale at which its rounding costs the least.

The layers before a tensor multiply each channel by a factor, and those after it divide by it. This
also smooths a transformer's outlier channels into its weights. Where the factors meet an op that
cannot take them, such as a gate or a norm's statistics, a bridge undoes them for that op alone.
"""

from __future__ import annotations

import dataclasses

import numpy as np

from quantize.analysis import channel_scales, latency
from quantize.analysis.channel_scales import Term
from quantize.analysis.channels import Space, find_spaces, read_in_training
from quantize.analysis.saturation import Saturation
from quantize.analysis.sensitivity import rounding_variance, rounds
from quantize.analysis.structure import is_clustered
from quantize.analysis.summaries import Summary
from quantize.ir.builder import Rewrite
from quantize.ir.expressions import Expr, literal
from quantize.ir.graph import LoweredGraph
from quantize.ir.ops import Op, Tensor
from quantize.kernels import KERNELS
from quantize.passes import gates
from quantize.passes.compilation import Compilation
from quantize.passes.precision import priors
from quantize.targets import TARGETS

# A space must remove this share of its own error, which the estimate cannot tell from chance.
_LEAST_GAIN = 0.05
_BRIDGE_BYTES, _CHANNEL_BYTES = 400, 13  # As measured in the zoo's files.
_COLUMNS = 64  # Of a layer's weights, which stand for all. With 256, MiniLM gains under 0.1 dB.


@dataclasses.dataclass
class _Choice:
    space: Space
    factors: np.ndarray
    gain: float  # The error that it removes.
    nanoseconds: float = 0.0
    bytes: int = 0  # Of its bridges.


def equalize(c: Compilation) -> LoweredGraph:
    """Takes every free space that helps, and the bridges that are worth their time and bytes."""
    search = _Search(c)
    choices = search.choices()
    taken = [choice for choice in choices if not choice.bytes]
    priced = [choice for choice in choices if choice.bytes]
    priced.sort(key=lambda choice: choice.nanoseconds / choice.gain)
    error = c.estimated_error() - sum(choice.gain for choice in taken)
    time = search.latency.of_all(c.graph.ops)
    size = search.latency.bytes(c.graph.ops)
    totals = np.cumsum([(0, 0, 0), *((x.gain, x.nanoseconds, x.bytes) for x in priced)], 0)
    penalties = [
        latency.penalty(max(error - gain, 0), time + added) + np.log1p(bridges / size)
        for gain, added, bridges in totals
    ]
    return _Rescaling(c).applied(taken + priced[: np.argmin(penalties)])


def equalize_if_needed(c: Compilation) -> LoweredGraph:
    """Leaves a model alone whose error no user would notice."""
    return equalize(c) if c.estimated_error() > 3 * latency.UNNOTICED else c.graph


class _Search:
    def __init__(self, c: Compilation) -> None:
        self._c, self._summaries, self._sensitivity = c, c.statistics.summaries, c.sensitivity
        self.latency = latency.Latency(c.settings.target, c.statistics.sizes, c.evaluate)
        self._saturation = Saturation(c.graph, c.evaluate, c.statistics.extremes)
        self._unbridgeable = priors.recurrent(c.graph) | {
            op
            for op in c.graph.ops
            if not c.program.training.detours.keys().isdisjoint(op.nodes)
            or c.activation_bits(op) != 8
        }

    def choices(self) -> list[_Choice]:
        c = self._c
        pinned = read_in_training(c.program, c.graph)[1] | {y.name for y in c.results.tensors}
        gated = [
            name
            for name, (gate, _) in gates.GATES.items()
            if KERNELS[gate].widths(c.settings.target)
        ]
        return list(filter(None, map(self._choose, find_spaces(c.graph, pinned, gated))))

    def _choose(self, space: Space) -> _Choice | None:
        gated = [op for op in space.carriers if op.kernel in gates.GATES]
        bridged = [
            *space.entries.items(),
            *space.exits.items(),
            *((op.tensors[0], [op]) for op in gated),
        ]
        if any(not self._unbridgeable.isdisjoint(readers) for _, readers in bridged):
            return None
        if any(
            is_clustered(np.asarray(self._c.evaluate(op.expressions[0]))) for op in space.consumers
        ):
            return None
        for tensor in (*space.tensors, *space.entries):
            summary = self._summaries.get(tensor.name)
            if summary is None or tensor.shape[-1] != len(summary.lows):
                return None
        terms = [term for x in space.tensors for term in self._activation_terms(x, space)]
        weight_terms = [term for op in space.consumers for term in self._input_terms(op, space)]
        weight_terms += [term for op in space.producers for term in self._output_terms(op, space)]
        terms += weight_terms
        factors = channel_scales.best_factors(terms, *self._limits(space))
        before, after = (channel_scales.error(terms, f) for f in (np.ones_like(factors), factors))
        # The terms allow for larger values than the samples show, which the other estimates do not.
        rounded = (x for x in space.tensors if rounds(self._c.graph.producers[x]))
        known = sum(self._c.rounding_error(x, saturates=False) for x in rounded)
        known += channel_scales.error(weight_terms, np.ones_like(factors))
        before, after = known, known * after / (before + 1e-60)
        after += sum(self._bridge_error(x, readers) for x, readers in space.exits.items())
        after += sum(map(self._gate_error, gated))
        if not after < (1 - _LEAST_GAIN) * before:
            return None
        return _Choice(space, factors, before - after, *self._price(space, gated))

    def _price(self, space: Space, gated: list[Op]) -> tuple[float, int]:
        """Returns the time and the bytes of the bridges."""
        sizes, is_delegated = self._c.statistics.sizes, TARGETS[self._c.settings.target].has_xnnpack
        # XNNPACK gets every hard-swish in this form anyway.
        forms = [op for op in gated if not (is_delegated and op.kernel == "HARD_SWISH")]
        time = 0.0
        for op in forms:
            parts = self.latency.of_all(gates.gate_form(op), values=sizes[op.outputs[0].name])
            time += max(parts - self.latency.of(op), 1.0)
        for x, readers in (*space.entries.items(), *space.exits.items()):
            b = Rewrite(readers[0], "bridge")
            gates.scale_channels(b, x, literal(1.0))
            like = x if x in space.exits else readers[0].outputs[0]
            time += self.latency.of_all(b.ops, values=sizes[like.name])
        count = len(forms) + len(space.entries) + len(space.exits)
        return time, count * (_BRIDGE_BYTES + _CHANNEL_BYTES * space.channels)

    def _limits(self, space: Space) -> tuple[np.ndarray, np.ndarray]:
        """RELU6 commutes with a factor only for a channel that reaches 6 under neither scale."""
        least = np.full(space.channels, 1 / channel_scales.MAX_FACTOR)
        most = 1 / least
        for op in (*space.producers, *space.carriers):
            if "RELU6" in (op.kernel, op.activation):
                highs = _folded(
                    _foreseen(self._summaries[op.outputs[0].name])[1], space.channels
                ).max(0)
                least, most = (
                    np.ones_like(least),
                    np.minimum(most, np.maximum(6 / (highs + 1e-9), 1)),
                )
        return least, most

    def _activation_terms(self, x: Tensor, space: Space) -> list[Term]:
        op = self._c.graph.producers[x]
        if x not in self._sensitivity.channels or not rounds(op):
            return []
        ends = np.stack(
            [_folded(e, space.channels).max(0) for e in _foreseen(self._summaries[x.name])], 1
        )
        # The square of a two-sided range is near twice the sum of its sides' squares.
        sides = np.ptp(ends, 0) + ends.min(0)
        weight = (
            rounding_variance(1.0, self._c.activation_bits(op))
            * sides.sum() ** 2
            / (sides @ sides + 1e-60)
        )
        costs = _folded(self._sensitivity.channels[x], space.channels).sum(0)
        return [Term(ends, np.full(2, weight), costs, 1)]

    def _weights(self, op: Op) -> tuple[np.ndarray, float, bool]:
        """Returns the peaks by [input in a group, output], the variance of their rounding for a
        peak of 1 over a window, and whether each output has a scale of its own."""
        settings, rule = self._c.settings, self._c.settings.rule_for(*op.nodes)
        weights = np.asarray(self._c.evaluate(op.expressions[0]))
        taps = weights.reshape(-1, *weights.shape[-2:])
        variance = rounding_variance(2.0, rule.weight_bits or settings.weight_bits) * len(taps)
        per_channel = settings.per_channel if rule.per_channel is None else rule.per_channel
        # Error feedback cancels about half.
        return np.maximum(taps.max(0), -taps.min(0)), float(variance) / 2, per_channel

    def _input_terms(self, op: Op, space: Space) -> list[Term]:
        x, y = op.tensors[0], op.outputs[0]
        if y not in self._sensitivity.channels or x not in self._sensitivity.powers:
            return []
        peaks, variance, per_channel = self._weights(op)
        powers, costs = (
            self._sensitivity.powers[x],
            np.resize(self._sensitivity.channels[y], peaks.shape[1]),
        )
        if (groups := len(powers) // len(peaks)) > 1:
            if per_channel and len(peaks) == 1:
                return []  # Each channel's own scale takes its factor.
            peaks = peaks.reshape(len(peaks), groups, -1).max(2).T.reshape(-1, 1)
            powers = powers * np.repeat(costs.reshape(groups, -1).sum(1), len(powers) // groups)
            costs = np.ones(1)
        elif not per_channel:
            peaks, costs = peaks.max(1, keepdims=True), costs.sum(keepdims=True)
        chosen = slice(None, None, -(-len(costs) // _COLUMNS))
        weights = variance * costs[chosen] * costs.sum() / (costs[chosen].sum() + 1e-60)
        peaks = peaks[:, chosen].reshape(-1, space.channels, len(weights)).max(0)
        return [Term(peaks, weights, _folded(powers, space.channels).sum(0), -1)]

    def _output_terms(self, op: Op, space: Space) -> list[Term]:
        x, y = op.tensors[0], op.outputs[0]
        peaks, variance, per_channel = self._weights(op)
        if per_channel or y not in self._sensitivity.channels or x not in self._sensitivity.powers:
            return []
        powers = self._sensitivity.powers[x]
        powers = (
            np.repeat(powers, peaks.shape[1] // len(powers)) if len(peaks) == 1 else powers.mean()
        )
        costs = _folded(self._sensitivity.channels[y] * powers * len(peaks), space.channels).sum(0)
        return [
            Term(
                _folded(peaks.max(0), space.channels).max(0)[:, None],
                np.array([variance]),
                costs,
                1,
            )
        ]

    def _bridge_error(self, x: Tensor, readers: list[Op]) -> float:
        low, high = self._summaries[x.name].clipped(*self._saturation.for_readers(x, readers)).ends
        return float(rounding_variance(high - low)) * sum(
            self._sensitivity.of_use(op, x) for op in readers
        )

    def _gate_error(self, op: Op) -> float:
        """The gate's own rounding meets the value, where the gate is neither open nor shut."""
        (x,), (y,) = op.tensors, op.outputs
        rows, (low, high) = self._summaries[x.name].rows, gates.GATES[op.kernel][1]
        powers = np.mean(np.square(rows * ((low < rows) & (rows < high))), 0)
        return 2 * float(
            rounding_variance(1.0) * np.sum(powers * self._sensitivity.channels.get(y, 0))
        )


def _folded(per_channel: np.ndarray, channels: int) -> np.ndarray:
    return per_channel.reshape(-1, channels)


def _foreseen(summary: Summary) -> tuple[np.ndarray, np.ndarray]:
    """Returns how far each channel may go below and above zero on other samples."""
    # The fewer values a channel has shown, the further it may go: by a share of its own spread,
    # and by a smaller one of the widest channel's, in case a rectifier has hidden it so far.
    doubt = 2 * (summary.samples * summary.total_rows) ** -0.25
    spreads = summary.highs - summary.lows
    margins = doubt * spreads + doubt**2 * spreads.max()
    return tuple(side + margins * bool(side.any()) for side in (-summary.lows, summary.highs))  # type: ignore[return-value]


class _Rescaling:
    """Edits the graph, and keeps its statistics true."""

    def __init__(self, c: Compilation) -> None:
        self._c, self._statistics = c, c.statistics
        self._saturation = Saturation(c.graph, c.evaluate, c.statistics.extremes)
        self._ops = {op: op for op in c.graph.ops}  # As they are by now.
        self._before: dict[Op, list[Op]] = {op: [] for op in c.graph.ops}
        self._gates: dict[Op, Expr] = {}

    def applied(self, choices: list[_Choice]) -> LoweredGraph:
        # An exit of one space may feed an entry of another.
        for choice in choices:
            for x, readers in choice.space.exits.items():
                self._bridge(x, readers, 1 / choice.factors, is_exit=True)
        for choice in choices:
            for x, readers in choice.space.entries.items():
                self._bridge(x, readers, choice.factors, is_exit=False)
        for choice in choices:
            self._rescale(choice.space, choice.factors)
        forms = {old: [*self._before[old], *self._form(old)] for old in self._ops}
        return self._c.graph.replaced(forms if choices else {})

    def _form(self, old: Op) -> list[Op]:
        if old not in self._gates:
            return [self._ops[old]]
        form = gates.gate_form(self._ops[old], self._gates[old])
        self._statistics.describe_gate(
            form, (0.0, 1.0) if old.kernel == "HARD_SWISH" else gates.GATES[old.kernel][1]
        )
        return form

    def _vector(self, role: str, factors: np.ndarray, like: Tensor) -> Expr:
        return self._c.tuning.add(role, np.resize(factors, like.shape[-1] or 1))

    def _bridge(self, x: Tensor, readers: list[Op], factors: np.ndarray, is_exit: bool) -> None:
        summary, slot = self._statistics.summaries[x.name], readers[0].inputs.index(x)
        # An exit serves all its readers. Theirs may differ for an entry, if some have passed one.
        for group in [readers] if is_exit else [[op] for op in readers]:
            first, slot = group[0], group[0].inputs.index(x)
            b = Rewrite(first, f"{'exit' if is_exit else 'entry'}{slot}.")
            source, like = self._ops[first].inputs[slot], x if is_exit else first.outputs[0]
            assert isinstance(source, Tensor)
            scale = self._vector("bridge", factors, like)
            if source.shape[-1] == like.shape[-1]:
                y = gates.scale_channels(b, source, scale)
            else:
                y = b.emit("MUL", source, scale, shape=(*source.shape[:-1], like.shape[-1]))
            if is_exit:
                after = summary.clipped(*self._saturation.for_readers(x, readers))
            else:
                after = summary.scaled(np.resize(factors, like.shape[-1] or 1))
            size = self._statistics.sizes[x.name] * len(after.lows) / len(summary.lows)
            for op in b.ops:
                is_first = KERNELS[op.kernel].only_reshapes and op is b.ops[0]
                self._statistics.describe(op.outputs[0], (0.0, 0.0) if is_first else after, size)
            self._before[first] += b.ops
            self._ops.update((op, self._ops[op].renamed({source: y})) for op in group)

    def _rescale(self, space: Space, factors: np.ndarray) -> None:
        for old in space.producers:
            x, weights, bias, *rest = self._ops[old].inputs
            scale = self._vector("output_scale", factors, old.outputs[0])
            self._ops[old] = self._ops[old].replace(
                inputs=(x, scale * weights, scale * bias, *rest)
            )
        for old in space.consumers:
            x, weights, *rest = self._ops[old].inputs
            *_, group_size, outputs = self._c.evaluate(old.expressions[0]).shape
            columns = (
                np.resize(1 / factors, old.tensors[0].shape[-1] or 1).reshape(-1, group_size).T
            )
            groups = columns.shape[1]
            scale = self._c.tuning.add(
                "input_scale", columns if groups == 1 else np.repeat(columns, outputs // groups, 1)
            )
            self._ops[old] = self._ops[old].replace(inputs=(x, scale * weights, *rest))
        for old in space.carriers:
            op, y = self._ops[old], old.outputs[0]
            if op.kernel in gates.GATES:
                self._gates[old] = self._vector("bridge", 1 / factors, y)
            elif op.kernel in ("ADD", "SUB") and op.expressions:
                scale = self._vector("output_scale", factors, y)
                inputs = tuple(scale * x if isinstance(x, Expr) else x for x in op.inputs)
                self._ops[old] = op.replace(inputs=inputs)
        for x in space.tensors:
            scaled = self._statistics.summaries[x.name].scaled(np.resize(factors, x.shape[-1] or 1))
            self._statistics.describe(x, scaled, self._statistics.sizes[x.name])
