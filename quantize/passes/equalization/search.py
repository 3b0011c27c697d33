"""Finds each space's factors, the error that they remove, and what their bridges cost."""

from __future__ import annotations

import collections
import dataclasses

import numpy as np

from graph_transforms.graph import reachable
from quantize.analysis import channel_scales
from quantize.analysis.channel_scales import Term
from quantize.analysis.channels import Space, excitation, find_spaces, read_in_training
from quantize.analysis.saturation import Saturation
from quantize.analysis.sensitivity import rounding_variance, rounds
from quantize.analysis.structure import is_clustered
from quantize.ir.builder import Rewrite
from quantize.ir.expressions import literal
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
class Choice:
    """Spaces that are scaled together or not at all, each with its factors."""

    spaces: list[tuple[Space, np.ndarray]] = dataclasses.field(default_factory=list)
    gain: float = 0.0  # The error that it removes.
    nanoseconds: float = 0.0
    bytes: int = 0  # Of its bridges.


class Search:
    def __init__(self, c: Compilation) -> None:
        self._c, self._summaries, self._sensitivity = c, c.statistics.summaries, c.sensitivity
        self.latency = c.latency()
        self._saturation = Saturation(c.graph, c.evaluate, c.statistics.extremes)
        self._unbridgeable = priors.recurrent(c.graph) | {
            op
            for op in c.graph.ops
            if not c.program.training.detours.keys().isdisjoint(op.nodes)
            or c.activation_bits(op) != 8
        }

        self._factors: dict[Tensor, np.ndarray] = {}

    def choices(self) -> list[Choice]:
        c = self._c
        pinned = read_in_training(c.program, c.graph)[1] | {y.name for y in c.results.tensors}
        gated = [
            k for k, (gate, _) in gates.GATES.items() if KERNELS[gate].widths(c.settings.target)
        ]
        excited = {op for op in c.graph.ops if self._is_excitation(op)}
        spaces = find_spaces(c.graph, pinned, gated, excited)
        # The spaces on all sides of an excitation share its bridge.
        around: dict[Op, list[Space]] = collections.defaultdict(list)
        for space in spaces:
            for op in excited.intersection((*space.producers, *space.consumers)):
                around[op].append(space)

        def neighbours(space: Space) -> list[Space]:
            return [
                other for op in (*space.producers, *space.consumers) for other in around.get(op, ())
            ]

        groups: dict[Space, list[Space]] = {}
        for space in spaces:
            if space not in groups:
                group: list[Space] = []
                groups.update((other, group) for other in reachable([space], neighbours))
            groups[space].append(space)
        return list(
            filter(
                None, (self._choose(group) for space, group in groups.items() if space is group[0])
            )
        )

    def _is_excitation(self, op: Op) -> bool:
        operands = excitation(op)
        is_known = operands is not None and operands[1].name in self._summaries
        return is_known and op not in self._unbridgeable

    def _choose(self, group: list[Space]) -> Choice | None:
        choice, before = Choice(), 0.0
        for space in filter(self._is_open, group):
            factors, error, gain = self._optimum(space)
            if gain > _LEAST_GAIN * error:
                self._factors.update(dict.fromkeys(space.tensors, factors))
                choice.spaces.append((space, factors))
                choice.gain, before = choice.gain + gain, before + error
                self._add_price(choice, space)
        ends = (op for space, _ in choice.spaces for op in (*space.producers, *space.consumers))
        for op in dict.fromkeys(op for op in ends if not KERNELS[op.kernel].weights):
            choice.gain -= channel_scales.error(
                self._excitation_terms(op), self._factors_of(op.outputs[0])
            )
            choice.bytes += _BRIDGE_BYTES + _CHANNEL_BYTES * (op.outputs[0].shape[-1] or 1)
        return choice if choice.gain > _LEAST_GAIN * before else None

    def _factors_of(self, x: Tensor) -> np.ndarray:
        return np.resize(self._factors.get(x, 1.0), x.shape[-1] or 1)

    def _is_open(self, space: Space) -> bool:
        bridged = [op for ops in (*space.entries.values(), *space.exits.values()) for op in ops]
        layers = (op for op in space.consumers if KERNELS[op.kernel].weights)
        tensors = (*space.tensors, *space.entries, *(op.outputs[0] for op in space.parts))
        summaries = ((x, self._summaries.get(x.name)) for x in tensors)
        return (
            self._unbridgeable.isdisjoint([*bridged, *_gated(space)])
            and all(summary and x.shape[-1] == len(summary.lows) for x, summary in summaries)
            # A factor for each input would turn a layer's few distinct weights into many.
            and not any(
                is_clustered(np.asarray(self._c.evaluate(op.expressions[0]))) for op in layers
            )
        )

    def _optimum(self, space: Space) -> tuple[np.ndarray, float, float]:
        """Returns the best factors, the space's error without them, and how much they remove."""
        terms = [term for x in space.tensors for term in self._activation_terms(x, space)]
        weighted = [op for op in (*space.consumers, *space.producers) if KERNELS[op.kernel].weights]
        weight_terms = [
            t for op in space.consumers if op in weighted for t in self._input_terms(op, space)
        ]
        weight_terms += [
            t for op in space.producers if op in weighted for t in self._output_terms(op, space)
        ]
        terms += weight_terms
        excited = (
            op
            for op in space.producers
            if op not in weighted and op.outputs[0].shape[-1] == space.channels
        )
        gate_terms = [term for op in excited for term in self._excitation_terms(op)]
        factors = channel_scales.best_factors(terms + gate_terms, *self._limits(space))
        ones = np.ones_like(factors)
        # The terms allow for larger values than the samples show, which the other estimates do not.
        left = channel_scales.error(terms, factors) / (channel_scales.error(terms, ones) + 1e-60)
        rounded = (x for x in space.tensors if rounds(self._c.graph.producers[x]))
        error = sum(self._c.rounding_error(x, saturates=False) for x in rounded)
        error += channel_scales.error(weight_terms, ones)
        added = sum(self._bridge_error(x, readers) for x, readers in space.exits.items())
        return (
            factors,
            error,
            error * (1 - left) - added - sum(map(self._gate_error, _gated(space))),
        )

    def _excitation_terms(self, op: Op) -> list[Term]:
        """The gate is rounded again, with the product's factors over the value's."""
        operands = excitation(op)
        assert operands
        x, gate = operands
        if gate not in self._sensitivity.channels:
            return []
        ends, factors = self._summaries[gate.name].foreseen().T, self._factors_of(x)
        costs = self._sensitivity.channels[gate] * factors**2
        return [Term(ends / factors[:, None], np.full(2, rounding_variance(1.0)), costs, 1)]

    def _add_price(self, choice: Choice, space: Space) -> None:
        sizes, is_delegated = self._c.statistics.sizes, TARGETS[self._c.settings.target].has_xnnpack
        # XNNPACK gets every hard-swish in this form anyway.
        forms = [op for op in _gated(space) if not (is_delegated and op.kernel == "HARD_SWISH")]
        for op in forms:
            parts = self.latency.of_all(gates.gate_form(op), values=sizes[op.outputs[0].name])
            choice.nanoseconds += max(parts - self.latency.of(op), 0)
        for x, readers in (*space.entries.items(), *space.exits.items()):
            b = Rewrite(readers[0], "bridge")
            gates.scale_channels(b, x, literal(1.0))
            like = x if x in space.exits else readers[0].outputs[0]
            choice.nanoseconds += self.latency.of_all(b.ops, values=sizes[like.name])
            # XNNPACK runs `x * f(x)` as one table, until a bridge gives `f` another input.
            products = (op for f in readers for op in self._c.graph.after(f) if x in op.tensors)
            choice.nanoseconds += is_delegated * self.latency.of_all(products, values=sizes[x.name])
        count = len(forms) + len(space.entries) + len(space.exits)
        choice.bytes += count * (_BRIDGE_BYTES + _CHANNEL_BYTES * space.channels)

    def _limits(self, space: Space) -> tuple[np.ndarray, np.ndarray]:
        """RELU6 commutes with a factor only for a channel that reaches 6 under neither scale."""
        least = np.full(space.channels, 1 / channel_scales.MAX_FACTOR)
        most = 1 / least
        for op in (*space.producers, *space.carriers):
            if "RELU6" in (op.kernel, op.activation):
                highs = _folded(
                    self._summaries[op.outputs[0].name].foreseen()[1], space.channels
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
            [_folded(e, space.channels).max(0) for e in self._summaries[x.name].foreseen()], 1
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
        # Factors that favoured narrower weights, which GPTQ mends, would cost 16-bit activations.
        variance = rounding_variance(2.0) * len(taps)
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
        whole, channels = space.parts.get(op, (y, slice(None)))
        tops, costs = np.zeros((2, whole.shape[-1] or 1))
        tops[channels] = peaks.max(0)
        costs[channels] = self._sensitivity.channels[y] * powers * len(peaks)
        tops, costs = _folded(tops, space.channels).max(0), _folded(costs, space.channels).sum(0)
        return [Term(tops[:, None], np.array([variance]), costs, 1)]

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


def _gated(space: Space) -> list[Op]:
    return [op for op in space.carriers if op.kernel in gates.GATES]
