"""Tells a model that its 8-bit grids wreck from a sound one, and from a chaotic one."""

from __future__ import annotations

import numpy as np

from quantize.analysis import observation
from quantize.analysis.observation import Observation
from quantize.data import Samples
from quantize.ir.tuning import Calibration
from quantize.passes.precision.probing import Probe
from quantize.passes.precision.wide_forms import delicate_layers
from quantize.simulation.lockstep import effort_per_sample

WRECKED = 0.01  # Of a result's variance: 20 dB.
# Grids are the cause where the error is this many times what rounding the weights alone gives.
# In a chaotic network any rounding does about as much harm, and no width would help.
BLAME = 30
OFFSET_DOUBT = 2
# Estimated seconds for a run, and the least and most samples: at a glance, and for a closer look.
LOOKS = (0.005, 3, 64), (0.1, 16, 256)


class Damage:
    """Says which results are wrecked, on `count` samples that take `seconds` each."""

    def __init__(
        self, seen: Observation, samples: Samples, plain: Calibration, count: int, seconds: float
    ) -> None:
        self.seen, self.samples, self.count, self.seconds = seen, samples, count, seconds
        self.probe = Probe(seen, samples, count)
        self.errors, noise, overall = self.probe.errors(plain.plan, plain.bounds)
        self.is_wrecked = self.errors > WRECKED
        if self.is_wrecked.any():
            self.delicate = delicate_layers(seen.lowered, seen.extremes)
            floors = self.probe.weight_errors(self.delicate)
            # Other causes are likelier with few samples, where the weights alone are wrecking, and
            # where the results hardly vary about their offsets, as an untrained network's do.
            blame = BLAME * (1 + 4 / len(samples)) * np.maximum(floors.harm / WRECKED, 1)
            blame *= np.where(overall < WRECKED, OFFSET_DOUBT, 1)
            self.is_wrecked &= noise > blame * floors.noise

    def is_left_in(self, tuned: Calibration) -> bool:
        """Says whether tuning leaves one of the results wrecked."""
        self.probe.use_tuning(tuned.tuning.values)
        errors = self.probe.errors(tuned.plan, tuned.bounds).harm
        self.probe.use_tuning({})
        return bool((self.is_wrecked & (errors > WRECKED)).any())


def find_damage(seen: Observation, samples: Samples, plain: Calibration) -> Damage | None:
    """Glances at a few samples, and at more only if those look bad."""
    evaluate = observation.evaluator(seen.executor, samples)
    seconds = effort_per_sample(seen.executor.program, seen.lowered, seen.sizes, evaluate)
    damage = None
    for budget, least, most in LOOKS:
        count = min(int(np.clip(budget / (seconds + 1e-9), least, most)), len(samples))
        if damage is None or count > damage.count:
            damage = Damage(seen, samples, plain, count, seconds)
        if not damage.is_wrecked.any():
            return None
    return damage
