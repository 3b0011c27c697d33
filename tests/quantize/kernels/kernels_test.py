"""Each kernel against float TensorFlow, the LiteRT interpreter, tflite-micro and Vela."""

import functools

import keras
import pytest
import tensorflow as tf
import tf_keras
from absl.testing import parameterized
from ai_edge_litert.interpreter import OpResolverType

import quantize
from quantize.kernels import KERNELS
from tests import devices, runtimes
from tests.oracles import File, sqnr, steps_apart
from tests.quantize import layer_cases
from tests.quantize.kernel_cases import CASES

NAMED = [(name, name) for name in CASES]
# What a small target cannot compose either. `prepare` must refuse these, and no others.
LACKING = {
    "tflite-micro": {"top_k", "indices", "to_bytes"},
    "ethos-u": {
        *("mish", "signed_sqrt", "selu", "sine", "power", "local_response", "mask_from_input"),
        *("argmin", "top_k", "select", "logic", "any_and_all", "one_hot", "indices"),
        *("slice_backwards", "gather_table", "gather_nd", "space_to_batch"),
        *("cache_write", "resize_nearest_odd", "resize_odd"),
        *("buckets", "cast_back", "reverse_sequence", "to_bytes", "to_integers"),
    },
    "ethos-u85": {
        *("argmin", "top_k", "slice_backwards", "gather_nd", "resize_odd", "space_to_batch"),
        *("cache_write", "indices"),
    },
}


def exported(name, **options):
    case = CASES[name]
    qmodel = quantize.prepare(case.function, case.samples(), effort="fast", **options)
    return qmodel, File.export(qmodel)


@functools.cache
def default_file(name):
    qmodel, file = exported(name)
    return file, qmodel(CASES[name].samples())


class KernelTest(tf.test.TestCase, parameterized.TestCase):
    def assertCloseToFloat(self, name, file):
        case = CASES[name]
        wanted = case.function(*map(tf.constant, case.samples()))
        self.assertNotIn("FLOAT32", file.types)
        self.assertGreater(sqnr(wanted, file(*case.samples())), case.decibels)

    @parameterized.named_parameters(NAMED)
    def test_8_bits(self, name):
        file, simulated = default_file(name)
        ops, wanted = [op for op in file.ops if op != "RESHAPE"], CASES[name].ops.split()
        if "..." in wanted:
            # Older releases have no 16-bit RSQRT, so it is written as a table.
            self.assertContainsSubset(wanted[:-1], ops + ["RSQRT"] * ("FLOOR_MOD" in ops))
        else:
            self.assertCountEqual(ops, wanted)
        self.assertCloseToFloat(name, file)
        self.assertLess(steps_apart(file, file(*CASES[name].samples()), simulated), 0.5)

    @parameterized.named_parameters(NAMED)
    def test_16_bits(self, name):
        self.assertCloseToFloat(name, exported(name, activation_bits=16)[1])

    @parameterized.product(name=list(CASES), bits=[8, 16])
    @pytest.mark.slow
    def test_tflite_micro(self, name, bits):
        options = {"target": "tflite-micro", "activation_bits": bits}
        if name in LACKING["tflite-micro"]:
            with self.assertRaisesRegex(quantize.UnsupportedError, "tflite-micro"):
                exported(name, **options)
            return
        file, samples = exported(name, **options)[1], CASES[name].samples()
        self.assertCloseToFloat(name, file)
        wanted = file(*samples, experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
        builds = filter(runtimes.is_available, runtimes.BUILDS)
        on_builds = (runtimes.run_on(build, file, *samples) for build in builds)
        for actual in (devices.run_on_micro(file, *samples), *on_builds):
            if "RSQRT" in file.ops:  # It computes the root that LiteRT interpolates.
                self.assertGreater(sqnr(wanted, actual), 40)
            else:
                self.assertLess(steps_apart(file, actual, wanted), 0.25)

    @parameterized.product(name=list(CASES), bits=[8, 16])
    @pytest.mark.slow
    def test_older_litert(self, name, bits):
        file = default_file(name)[0] if bits == 8 else exported(name, activation_bits=16)[1]
        samples = CASES[name].samples()
        wanted = CASES[name].function(*map(tf.constant, samples))
        # Older releases place a bilinear resize's samples more coarsely.
        least = min(sqnr(wanted, file(*samples)) - (4 if name == "resize_odd" else 2), 45)
        is_new = (name, bits) == ("cache_write", 16)
        self.assertEqual(file.report.min_runtime_version, "2.20.0" if is_new else "2.14.0")
        for wheel in runtimes.available(self, runtimes.WHEELS[2 if is_new else 0 :]):
            self.assertGreater(sqnr(wanted, runtimes.run_on(wheel, file, *samples)), least, wheel)

    def assertRunsOnNpu(self, name, target):
        if name in LACKING[target]:
            with self.assertRaisesRegex(quantize.UnsupportedError, target):
                exported(name, target=target)
            return
        file = exported(name, target=target)[1]
        self.assertCloseToFloat(name, file)
        self.assertEmpty(devices.ops_left_on_cpu(file, target))

    @parameterized.named_parameters(NAMED)
    @pytest.mark.slow
    def test_ethos_u(self, name):
        self.assertRunsOnNpu(name, "ethos-u")

    @parameterized.named_parameters(NAMED)
    @pytest.mark.slow
    def test_ethos_u85(self, name):
        self.assertRunsOnNpu(name, "ethos-u85")

    def test_every_row_has_a_case(self):
        written = {op for name in CASES for op in default_file(name)[0].ops}
        for name in ("log", "hard_swish", "relu", "relu6"):  # LiteRT gets these in other forms.
            written.update(exported(name, target="ethos-u")[1].ops)
        # These write other operators, or none, and the float ones are tested with the islands.
        unwritten = {"IDENTITY", "FAKE_QUANT", "LOOKUP", "FROM_INTEGER", "SQUEEZE", "EXPAND_DIMS"}
        floating = {name for name in KERNELS if "FLOAT" in name or not KERNELS[name].bits} | {
            "DEQUANTIZE",
            "SHAPE",
        }
        self.assertEmpty(KERNELS.keys() - written - unwritten - floating)

    @parameterized.product(
        name=["conv", "conv_grouped", "depthwise", "transposed", "dense", "dense_3d"],
        bits=[8, 16],
        per_channel=[True, False],
        target=["litert", "tflite-micro"],
    )
    def test_4_bit_weights(self, name, bits, per_channel, target):
        options = {"activation_bits": bits, "per_channel": per_channel, "target": target}
        qmodel, file = exported(name, rules=[quantize.Rule(".", weight_bits=4)], **options)
        samples = CASES[name].samples()
        actual = file(*samples) if target == "litert" else devices.run_on_micro(file, *samples)
        self.assertLess(steps_apart(file, actual, qmodel(samples)), 0.5)
        if bits == 8 and name != "transposed":
            self.assertIn("INT4", file.types)


@pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")
class LayerTest(tf.test.TestCase, parameterized.TestCase):
    @parameterized.product(name=list(layer_cases.LAYERS), version=[2, 3])
    def test_layer(self, name, version):
        if version == 2 and name in layer_cases.KERAS_3_ONLY:
            self.skipTest("Keras 2 lacks this layer")
        model, inputs = layer_cases.build({2: tf_keras, 3: keras}[version], name)
        file = File.export(quantize.prepare(model, inputs, effort="fast"))
        self.assertNoCommonElements(["FLOAT32"], file.types)
        self.assertNoCommonElements(["WHILE", "SHAPE"], file.ops)
        try:
            wanted = model.predict_on_batch(inputs[0])
        except tf.errors.OpError:  # Without oneDNN, only XLA runs some layers on a CPU.
            wanted = tf.function(model, jit_compile=True)(inputs[0])
        self.assertGreater(sqnr(wanted, file(*inputs)), 22)
