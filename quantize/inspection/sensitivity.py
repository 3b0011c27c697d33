"""Splits the error at a model's outputs among its layers, in time linear in the model.

A layer's own error is what the file holds after it, less what the float layer makes of the file's
inputs to it. The float model with all of those errors added is the file. One backward pass through
it, with half of each added, carries the outputs' error back to every layer; its product with the
layer's own error is that layer's cost. The costs add up to the whole, and a layer that was tuned to
cancel earlier errors is not blamed for differing from float.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from quantize import progress
from quantize.analysis.error import decibels
from quantize.analysis.scores import capped, energy
from quantize.inspection import tflite
from quantize.inspection.gains import Gains
from quantize.inspection.layers import Neighbours, Site, find_sites
from quantize.inspection.paired_runs import Batch, PairedRun
from quantize.inspection.remedies import LayerScore, Spread, remedy
from quantize.ir.ops import Tensor

# In activation values: how many a batch holds, and how many are looked at in all.
_BATCH_VALUES, _TOTAL_VALUES = 2**24, 2**26
_SAMPLES = (16, 512)
_NOISE_SAMPLES = 16  # Enough to price rounding, which only tells one cause from another.
_PLOTTED_VALUES = 8192
_BINS = 48
# Gains are fitted in as few batches as possible, of which only the codes are held.
_GAIN_SAMPLES, _GAIN_VALUES = 64, 2**29


@functools.lru_cache(maxsize=64)
def _plotted_places(size: int, count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(size, size=min(count, size))


def _finite(x: np.ndarray, otherwise: Any) -> np.ndarray:
    return x if math.isfinite(energy(x)) else np.where(np.isfinite(x), x, otherwise)


class _Tally:
    """One site's sums over all batches."""

    def __init__(self, site: Site) -> None:
        self.site = site
        self.limits = (-math.inf, math.inf)
        if site.stored.is_quantized:
            codes = np.iinfo(site.stored.dtype)
            low, high = site.stored.decode(np.array([codes.min, codes.max])).tolist()
            self.limits = low, high
        self.signal = self.noise = self.cost = self._clipping_cost = self._rounding_cost = 0.0
        self._priced_cost = 0.0  # The cost on those samples that `_rounding_cost` is from.
        self._inner_noise = self._rounding_noise = 0.0
        self.own: Any = None  # The error that this site adds to the batch, if any.
        self._count = self._clipped = 0
        self.gains = Gains(self.limits)
        self._plotted: list[np.ndarray] = []

    def add(self, exact: np.ndarray, held: np.ndarray, reference: Any, plotted: int) -> np.ndarray:
        """Returns the file's values in the float model's units. `charge` then prices the error."""
        self.own = None
        scaled = actual = exact
        if not np.array_equal(exact, held):  # Most ops that only move values add no error.
            offsets = self.gains.offsets(exact)
            scaled, actual = self.gains.apply(exact - offsets), self.gains.undo(held) + offsets
            self.own = actual - exact
            self._parts = list(map(self.gains.undo, self._split(scaled, held)))
        self.signal += energy(reference)
        self.noise += energy(actual - reference)
        self._count += scaled.size
        if (flat := scaled.ravel()).size:
            chosen = flat[_plotted_places(flat.size, plotted)]
            self._plotted += [chosen, np.array([flat.min(), flat.max()])]
        return actual

    def _split(self, scaled: np.ndarray, held: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns what the file's range clips from values, and the error of rounding the rest."""
        stored = self.site.stored
        scale = float(stored.scale[0]) if stored.is_quantized else 0.0
        inside = np.clip(scaled, *self.limits)
        clipping = inside - scaled
        rounding = np.rint(inside / scale) * scale - inside if scale else inside * 0
        self._inner_noise += energy(held - inside)
        self._rounding_noise += energy(rounding)
        self._clipped += int(np.count_nonzero(np.abs(clipping) > scale))
        return clipping, rounding

    def charge(self, slope: np.ndarray, random_slope: np.ndarray | None = None) -> None:
        """Takes the gradient towards the outputs' error, and one in a random direction."""
        clipping, rounding = self._parts
        cost = float(np.vdot(slope, self.own))
        self.cost += cost
        self._clipping_cost += float(np.vdot(slope, clipping))
        if random_slope is not None:
            self._priced_cost += cost
            self._rounding_cost += energy(random_slope * rounding)  # Noise has no direction.

    @property
    def cause(self) -> str:
        if self._clipping_cost > self.cost / 2 > 0:
            return "clipping"
        is_beyond_rounding = (
            self._inner_noise > 1.1 * self._rounding_noise
            and self._priced_cost > 2 * self._rounding_cost
        )
        return "weights" if self.site.weights and is_beyond_rounding else "rounding"

    def spread(self) -> Spread | None:
        if not self.site.stored.is_quantized or not self._plotted:
            return None
        values = np.concatenate(self._plotted)
        values = values[np.isfinite(values)]
        ends = (
            min(values.min(initial=0), self.limits[0]),
            max(values.max(initial=0), self.limits[1]),
        )
        counts, _ = np.histogram(values.astype(np.float64), _BINS, ends)
        clipped = float(self._clipped / self._count)
        return Spread(self.limits, (float(ends[0]), float(ends[1])), (*counts.tolist(),), clipped)


class _Attribution:
    def __init__(self, pair: PairedRun) -> None:
        self.pair = pair
        self.sites = find_sites(pair)
        self.ends = self._find_ends()
        self.tallies = {s.tensor: _Tally(s) for s in self.sites}
        self._seen = 0
        self._random = np.random.default_rng(0)
        self._runner, self._execution = pair.executor(), pair.execution(keep_all=True)

    def _find_ends(self) -> list[Tensor]:
        """Returns the last site before each output, which may be a class number or a mask."""
        lowered, paired = self.pair.lowered, {site.tensor for site in self.sites}
        wanted = set(lowered.outputs[: len(self.pair.program.outputs)])
        for op in reversed(lowered.ops):
            if not (wanted.intersection(op.outputs) <= paired):
                wanted.update(op.tensors)
        return [site.tensor for site in self.sites if site.tensor in wanted]

    def _forward(
        self, batch: Batch, inputs: Mapping[Tensor, Any], alter: Callable[[Tensor, Any], Any]
    ) -> None:
        """Runs the float model, with each site's value replaced by what `alter` returns."""
        simulator = self._runner.simulator(batch.inputs)

        def keep(tensor: Tensor, value: Any) -> None:
            value = alter(tensor, value) if tensor in self.tallies else value
            simulator.values[tensor.name] = tf.convert_to_tensor(value)

        for tensor in self.pair.lowered.inputs:
            keep(tensor, inputs[tensor])
        for op in self.pair.lowered.ops:
            for tensor, value in zip(op.outputs, simulator.run(op)):
                keep(tensor, value)
        simulator.values.clear()

    def _held(self, batch: Batch) -> Callable[[Tensor, Sequence[int]], np.ndarray]:
        """Runs the file, and returns what gives a site's values in the float model's shape."""
        stored = [site.stored for site in self.sites]
        codes = dict(zip(self.tallies, self.pair.run_file(self._execution, batch, stored)))
        return lambda tensor, shape: self.tallies[tensor].site.stored.decode(
            self.pair.joined(tensor.name, codes[tensor], shape)
        )

    def fit_gains(self, batches: Iterable[Batch]) -> None:
        """Each layer's are fitted on its inputs from the file, with the earlier gains undone."""

        def visit(simulator: Any, held_at: Callable[..., Any], tensor: Tensor, value: Any) -> None:
            if tally := self.tallies.get(tensor):
                held = held_at(tensor, value.shape)
                exact = _finite(np.asarray(value), held)
                if tally.site.op and tensor not in self.ends and held.ndim > 1 and held.size:
                    tally.gains.fit(exact, held)
                simulator.admit(tensor, tally.gains.undo(held) + tally.gains.offsets(exact))

        for batch in batches:
            simulator = self._runner.simulator(batch.inputs)
            self._runner.run(batch.inputs, functools.partial(visit, simulator, self._held(batch)))
        self._runner, self._execution.state = self.pair.executor(), None

    def add(self, batch: Batch, plotted: int) -> None:
        floats: dict[Tensor, Any] = {}
        self._runner.run(batch.inputs, floats.__setitem__)
        held_at = self._held(batch)
        gaps, signs, halfway = {}, {}, {}

        def as_in_file(tensor: Tensor, value: Any) -> Any:
            tally, exact, reference = (
                self.tallies[tensor],
                *map(np.asarray, (value, floats[tensor])),
            )
            held = held_at(tensor, exact.shape)
            # A mask's infinities are no error of the file's.
            exact, reference = _finite(exact, held), _finite(reference, held)
            actual = tally.add(exact, held, reference, plotted)
            if tensor in self.ends:
                weight = len(batch.rows) / (energy(reference) or 1)  # Outputs count alike.
                gaps[tensor] = (actual - reference) * weight
                signs[tensor] = (
                    self._random.choice(np.array([-1, 1], np.float32), actual.shape) * weight**0.5
                )
            return actual

        def half_added(tensor: Tensor, value: Any) -> Any:
            own = self.tallies[tensor].own
            halfway[tensor] = value if own is None else tf.raw_ops.AddV2(x=value, y=own / 2)
            tape.watch(halfway[tensor])
            return halfway[tensor]

        self._forward(batch, floats, as_in_file)
        with tf.GradientTape(persistent=True) as tape:
            self._forward(batch, floats, half_added)
        erring = [tensor for tensor in halfway if self.tallies[tensor].own is not None]
        ends, sources = [halfway[y] for y in gaps], [halfway[x] for x in erring]
        slopes = [
            tape.gradient(ends, sources, list(map(tf.constant, seeds.values())))
            for seeds in ((gaps, signs) if self._seen < _NOISE_SAMPLES else (gaps,))
        ]
        self._seen += len(batch.rows)
        for tensor, *found in zip(erring, *slopes):
            if found[0] is not None:
                arrays = (np.asarray(tf.convert_to_tensor(slope)) for slope in found)
                self.tallies[tensor].charge(*(_finite(x, 0) for x in arrays))


def score_layers(pair: PairedRun) -> tuple[list[LayerScore], list[Site]]:
    """Returns the figures for each paired layer, and its site, in the order of execution."""
    attribution = _Attribution(pair)
    if not attribution.ends:
        return [], []
    values = max(1, sum(map(math.prod, pair.shapes.values())))
    total = len(pair.samples)
    count = min(total, int(np.clip(_TOTAL_VALUES * pair.call_size // values, *_SAMPLES)))
    # A stateful model's samples follow one another; other data may be sorted by class.
    rows = np.arange(count) if pair.program.states else np.arange(count) * total // count
    attribution.fit_gains(pair.batches(rows[:_GAIN_SAMPLES], _GAIN_VALUES // values))
    with progress.bar("Ranking layers", count) as advance:
        for batch in pair.batches(rows, _BATCH_VALUES // values):
            attribution.add(batch, math.ceil(_PLOTTED_VALUES * len(batch.rows) / count))
            advance(len(batch.rows))
    return _scores(list(attribution.tallies.values()), pair), attribution.sites


def _scores(tallies: Sequence[_Tally], pair: PairedRun) -> list[LayerScore]:
    whole = sum(max(tally.cost, 0) for tally in tallies) or 1.0
    numbers = {tally.site: i for i, tally in enumerate(tallies)}
    neighbours = Neighbours(pair.lowered.ops)
    scores = []
    for tally in tallies:
        site, weights = tally.site, tally.site.weights
        score = LayerScore(
            name=site.name,
            kernel=site.kernel,
            weight_bits=tflite.weight_bits(weights) if weights else None,
            activation_bits=tflite.bits_of(site.stored),
            share=max(tally.cost, 0) / whole,
            sqnr=capped(decibels(tally.noise / (tally.signal or 1e-30))),
            cause=tally.cause,
            sources=tuple(numbers[source] for source in site.sources),
            spread=tally.spread(),
        )
        rule, advice = remedy(score, site, neighbours.around(site))
        scores.append(dataclasses.replace(score, rule=rule, advice=advice))
    return scores
