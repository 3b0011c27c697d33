"""The zoo on older LiteRT. `models_test.py` runs it on tflite-micro's three builds."""

import keras
import pytest
import tensorflow as tf
from absl.testing import parameterized
from ai_edge_litert.interpreter import OpResolverType

import quantize
from tests import runtimes, zoo
from tests.oracles import File, sqnr


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The file is far from float")
class ZooTest(tf.test.TestCase, parameterized.TestCase):
    @parameterized.parameters(list(zoo.ZOO))
    def test_older_releases_agree(self, name):
        others = runtimes.available(self, runtimes.WHEELS)
        keras.utils.set_random_seed(0)
        model, shapes, dtypes = zoo.ZOO[name](keras)
        inputs = zoo.samples(shapes, dtypes, 8, seed=0)
        zoo.settle(model, inputs)
        file = File.export(quantize.prepare(model, inputs, effort="fast"))

        # Deep networks with random weights amplify a rounding, so LiteRT's two kernel sets differ
        # from float, and from each other, as much as any right runtime does.
        wanted = model(inputs if len(inputs) > 1 else inputs[0])
        kernels = OpResolverType.AUTO, OpResolverType.BUILTIN_REF
        least = min(sqnr(wanted, file(*inputs, experimental_op_resolver_type=k)) for k in kernels)
        for runtime in others:
            actual = runtimes.run_on(runtime, file, *inputs)
            self.assertGreater(sqnr(wanted, actual), min(least - 3, 35), runtime)
