"""LiteRT runs in a process of its own, on the samples that take each op to its extremes."""

from unittest import mock

import numpy as np
import tensorflow as tf

import quantize
from quantize.litert import flatbuffer
from tests.oracles import File, normal
from tests.quantize.inspection_helpers import converted


def prepare(function, x):
    spec = tf.TensorSpec((None, *x.shape[1:]))
    return quantize.prepare(tf.function(function, input_signature=[spec]), x, effort="fast")


class RuntimeTest(tf.test.TestCase):
    def spoil(self, code, change):
        """Has every file changed at the operators with this code, as a fault of ours might."""
        encode = flatbuffer.encode

        def spoilt(graph, *rest):
            graph = graph.copy()
            for op in (op for op in graph.operators if op.code == code):
                change(op)
            return encode(graph, *rest)

        return mock.patch.object(flatbuffer, "encode", spoilt)

    def test_an_abort_is_an_error_that_names_the_layer(self):
        def coarsen(op):  # The kernel asserts that a scale is positive.
            op.inputs = [op.inputs[0], op.inputs[1].like("coarse", scale=np.float32([0]))]

        qmodel = prepare(lambda x: tf.greater(x, 0.5, name="over"), normal(20, 4))
        message = "(?s)cannot run the file at 'over'.*crashed"
        with self.spoil("GREATER", coarsen), self.assertRaisesRegex(quantize.ExportError, message):
            File.export(qmodel)
        self.assertGreater(File.export(converted()[1]).report.sqnr, 20)

    def test_a_fault_that_only_the_largest_sample_shows(self):
        def saturate(op):
            op.activation = "RELU6"

        x = np.abs(normal(300, 4))
        x[123] = 3
        qmodel = prepare(lambda x: tf.matmul(x, np.full((4, 1), 0.6, "f4"), name="sum"), x)
        message = "(?s)'sum' is .* levels from the simulation.*keep_float"
        spoilt = self.spoil(
            "FULLY_CONNECTED", lambda op: op.outputs[0].is_quantized and saturate(op)
        )
        with spoilt, self.assertRaisesRegex(quantize.ExportError, message):
            File.export(qmodel)

    def test_latency_is_given_beside_the_float_files(self):
        report = File.export(converted()[1]).report
        self.assertGreater(min(report.latency.ms, report.latency.float_ms), 0)
        self.assertRegex(str(report), r"latency .* ms, and .* ms for the float file")

    def test_a_slower_file_has_its_ops_named(self):
        report = File.export(converted()[1]).report
        with mock.patch.multiple("quantize.inspection.timing", _SLOWER=0, _LEAST_SECONDS=-1):
            self.assertEqual(report.latency.slowest[0][:2], ("int8 FULLY_CONNECTED", 4))
