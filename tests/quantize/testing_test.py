import tensorflow as tf

import quantize
from quantize import testing
from tests.quantize.inspection_helpers import blobs, convert, converted, scratch


class AssertionsTest(tf.test.TestCase):
    def test_fully_integer(self):
        _, qmodel, path = converted()
        testing.assert_fully_integer(path)
        path = quantize.export(qmodel, scratch("io.tflite"), input_type="float32").path
        testing.assert_fully_integer(path, allow_float_io=True)
        with self.assertRaisesRegex(AssertionError, "1 float tensors: 'points'"):
            testing.assert_fully_integer(path)

    def test_a_float_layer_is_not_float_io(self):
        _, path = convert(converted()[0], rules={"second": "float"})
        with self.assertRaisesRegex(AssertionError, "FULLY_CONNECTED"):
            testing.assert_fully_integer(path, allow_float_io=True)

    def test_matches_simulation(self):
        _, qmodel, path = converted()
        testing.assert_matches_simulation(qmodel, path, blobs(seed=1))
        with self.assertRaisesRegex(AssertionError, "'logits' .* steps from the simulation"):
            testing.assert_matches_simulation(qmodel, converted(4)[2], blobs(seed=1))

    def test_matches_simulation_at_16_bits_with_float_outputs(self):
        options = {"output_type": "float32"}
        qmodel, path = convert(converted()[0], export=options, activation_bits=16)
        testing.assert_matches_simulation(qmodel, path, blobs(seed=1))
        with self.assertRaises(AssertionError):
            testing.assert_matches_simulation(converted(4)[1], path, blobs(seed=1))

    def test_close_to_float(self):
        model, _, path = converted()
        testing.assert_close_to_float(model, path, blobs())
        testing.assert_close_to_float(model, path, blobs(), max_changed=0.02, min_accuracy=0.5)
        with self.assertRaisesRegex(AssertionError, "Top-1 is"):
            testing.assert_close_to_float(model, path, blobs(), min_accuracy=1)

    def test_a_failure_names_the_worst_layer(self):
        model = converted()[0]
        _, path = convert(model, rules={"third": {"weight_bits": 2}})
        with self.assertRaisesRegex(AssertionError, "(?s)SQNR is.*third/MatMul costs most"):
            testing.assert_close_to_float(model, path, (x for x in [blobs()]))
