"""The zoo on tflite-micro's three builds and on older LiteRT, against today's LiteRT."""

import keras
import pytest
import tensorflow as tf
from absl.testing import parameterized
from ai_edge_litert.interpreter import OpResolverType

import quantize
from tests import runtimes, zoo
from tests.oracles import File, sqnr


@pytest.mark.slow
class ZooTest(tf.test.TestCase, parameterized.TestCase):
    @parameterized.product(name=list(zoo.ZOO), target=["tflite-micro", "litert"])
    def test_other_runtimes_agree(self, name, target):
        others = runtimes.available(
            self, runtimes.WHEELS if target == "litert" else runtimes.BUILDS
        )
        keras.utils.set_random_seed(0)
        model, shapes, dtypes = zoo.ZOO[name](keras)
        inputs = zoo.samples(shapes, dtypes, 8, seed=0)
        zoo.settle(model, inputs)
        file = File.export(quantize.prepare(model, inputs, target=target, effort="fast"))

        # Deep networks with random weights amplify a rounding, so LiteRT's two kernel sets differ
        # from float, and from each other, as much as any right runtime does.
        wanted = model(inputs if len(inputs) > 1 else inputs[0])
        kernels = OpResolverType.AUTO, OpResolverType.BUILTIN_REF
        least = min(sqnr(wanted, file(*inputs, experimental_op_resolver_type=k)) for k in kernels)
        for runtime in others:
            actual = runtimes.run_on(runtime, file, *inputs)
            self.assertGreater(sqnr(wanted, actual), min(least - 3, 35), runtime)
