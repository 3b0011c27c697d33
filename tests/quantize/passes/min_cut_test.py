import itertools

import numpy as np
import tensorflow as tf
from absl.testing import parameterized

from quantize.passes.precision.min_cut import Labelling


class MinCutTest(tf.test.TestCase, parameterized.TestCase):
    @parameterized.parameters(range(6))
    def test_no_other_choice_costs_less(self, seed):
        random, problem, units = np.random.default_rng(seed), Labelling(), range(7)
        for unit in units:
            problem.add(unit, *random.exponential([0.02, 1.0]))
        for first, second in random.choice(7, (9, 2)):
            problem.link(first, second, *random.exponential([0.01, 0.5]) * (first != second))
        problem.fix(0, bool(seed % 2))
        problem.imply(1, 2)

        def cost(wide):
            return np.dot(problem.value(wide), [60, 1])

        choices = (set(c) for n in range(8) for c in itertools.combinations(units, n))
        legal = [c for c in choices if (0 in c) == seed % 2 and (2 in c or 1 not in c)]
        self.assertIn(problem.solve(60, 1), legal)
        self.assertAllClose(cost(problem.solve(60, 1)), min(map(cost, legal)), rtol=1e-4)
