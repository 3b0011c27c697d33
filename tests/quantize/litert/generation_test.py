"""The parts of a text generator: a cache, positions that come at run time, and a tied table."""

import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized
from keras import ops

import quantize
from tests import runtimes
from tests.oracles import File, decode, normal, sqnr
from tests.quantize import decoders

TABLE = normal(12, 6)
AT_AN_INDEX = {
    "slice": lambda x, i: tf.slice(x, [0, i, 1], [1, 3, 4]),
    "slice_of_a_table": lambda x, i: x[:, :2] + tf.slice(TABLE, [i, 0], [2, 6]),
    "range": lambda x, i: x[..., i : i + 2, 1:],
    "entry": lambda x, i: x[:, None, i],
    "entry_from_the_end": lambda x, i: x[:, -1 - i],
    "int64": lambda x, i: x[:, tf.cast(i, tf.int64)],
    "mask_of_int64": lambda x, i: tf.where(
        tf.cast(tf.cast(i, tf.int64), tf.float32) + 300 > tf.range(300.0, 306.0), x, 0.0
    ),
    "write_that_sticks_out": lambda x, i: ops.slice_update(x, [0, i, 0], -x[:, :8]),
    "write_into_zeros": lambda x, i: ops.slice_update(tf.zeros((1, 20, 6)), [0, i, 0], x),
}


def quantization(details, name):
    return details[name]["dtype"], details[name]["quantization"]


class GenerationTest(tf.test.TestCase, parameterized.TestCase):
    @parameterized.named_parameters(AT_AN_INDEX.items())
    def test_a_position_that_comes_at_run_time(self, function):
        specs = [tf.TensorSpec((1, 12, 6)), tf.TensorSpec((), tf.int32)]
        x, index = normal(9, 1, 12, 6), np.arange(9, dtype=np.int32)
        model = tf.function(function, input_signature=specs)
        file = File.export(quantize.prepare(model, [x, index], effort="fast"))
        self.assertNotIn("FLOAT32", file.types)
        self.assertGreater(sqnr(list(map(model, x, index)), file(x, index)), 33)

    @parameterized.parameters((False, 8, 18), (True, 16, 28), (True, "dynamic", 25))
    def test_the_cache_is_fed_back_untouched(self, rotary, activation_bits, decibels):
        # Positions past 256 would not survive 8 bits.
        model = decoders.Decoder(300, rotary)
        options = {"activation_bits": activation_bits, "effort": "fast"}
        qmodel = quantize.prepare(model, model.samples(), signature=decoders.SIGNATURES, **options)
        file = File.export(qmodel)
        self.assertEqual("FLOAT32" in file.types, activation_bits == "dynamic")
        sizes = [len(buffer.data) for buffer in file.model.buffers[1:]]
        self.assertEqual(sizes.count(decoders.VOCABULARY * decoders.WIDTH), 1)
        self.assertEqual(sizes.count(decoders.WIDTH**2), 4 * decoders.LAYERS)

        interpreter = file.interpreter()
        prefill, step = map(interpreter.get_signature_runner, decoders.SIGNATURES)
        ports = prefill.get_output_details(), step.get_input_details(), step.get_output_details()
        self.assertLen({quantization(details, "cache") for details in ports}, 1)
        ids = model.samples(1, seed=1)["prefill"][0]
        cache, logits = prefill(ids=np.where(np.arange(300) < 280, ids, 0))["cache"], []
        for i in range(280, 300):
            after = step(ids=ids[:, i : i + 1], cache=cache, index=np.array(i, np.int32))
            self.assertAllEqual(np.delete(after["cache"], i, 3), np.delete(cache, i, 3))
            cache = after["cache"]
            logits.append(decode(ports[2]["logits"], after["logits"]))
        self.assertGreater(sqnr(model.logits(ids)[:, 280:], logits), decibels)

    @parameterized.parameters((False, 8, 40, 15), (True, "dynamic", 2048, 25))
    @pytest.mark.slow
    def test_the_length_stays_open(self, rotary, activation_bits, limit, decibels):
        model, specs = decoders.Decoder(40, rotary), [tf.TensorSpec((None, None), tf.int32)]
        ids = np.random.default_rng(0).integers(64, size=(32, 40), dtype=np.int32)
        function = tf.function(lambda ids: model.logits(ids), input_signature=specs)
        options = {"activation_bits": activation_bits, "effort": "fast"}
        qmodel = quantize.prepare(function, ids[:, :24], **options)
        file = File.export(qmodel, input_shapes=(None, None))
        self.assertIn(f"a length of {limit:,}", str(file.report))
        self.assertLess(len(file.content), 400_000)  # A whole mask would take 4 MB.
        runner = file.interpreter().get_signature_runner()
        (port,) = runner.get_output_details().values()
        for part in (ids[:1, :1], ids[:3, :7], ids[:2]):
            (codes,) = runner(ids=part).values()
            self.assertGreater(sqnr(function(part), decode(port, codes)), decibels)

    @pytest.mark.slow
    def test_a_prompt_of_any_length_starts_a_cache(self):
        model = decoders.Decoder(40)
        data = model.samples()
        data["prefill"] = data["prefill"][..., :20]
        specs = [tf.TensorSpec((1, None), tf.int32)]
        model.prefill = tf.function(model.prefill.python_function, input_signature=specs)
        qmodel = quantize.prepare(model, data, signature=decoders.SIGNATURES, effort="fast")
        file = File.export(qmodel, input_shapes={"prefill/ids": (1, None)})
        runner = file.interpreter().get_signature_runner("prefill")
        for ids in (data["prefill"][0, :, :3], np.tile(data["prefill"][1], 2)):
            cache = decode(runner.get_output_details()["cache"], runner(ids=ids)["cache"])
            self.assertGreater(sqnr(model.prefill(ids), cache), 20)

    def test_dynamic_range_needs_no_samples(self):
        model = decoders.Decoder(6)
        qmodel = quantize.prepare(model, signature=decoders.SIGNATURES, activation_bits="dynamic")
        prefill = File.export(qmodel).interpreter().get_signature_runner("prefill")
        ids = np.arange(6, dtype=np.int32)[None]
        self.assertGreater(sqnr(model.prefill(ids), prefill(ids=ids)), 30)

    def test_grouped_queries_read_no_copies_of_their_keys(self):
        def attend(queries, keys):
            keys = ops.repeat(keys, 3, axis=2)
            scores = tf.einsum("bkhd,bqhd->bhqk", keys, queries)
            return ops.einsum("bhqk,bkhd->bqhd", scores, keys)

        data = [normal(16, 2, 6, 4), normal(16, 5, 2, 4, seed=1)]
        file = File.export(quantize.prepare(attend, data, effort="fast"))
        self.assertContainsSubset(file.ops, {"RESHAPE", "TRANSPOSE", "QUANTIZE", "BATCH_MATMUL"})
        self.assertGreater(sqnr(attend(*data), file(*data)), 25)

    @pytest.mark.slow
    def test_a_method_takes_its_scalar_position_from_the_data(self):
        model = decoders.Decoder(12)
        data = list(model.samples()["decode"].values())
        file = File.export(quantize.prepare(model.call_with_cache, data, effort="fast"))
        wanted = [model.decode(*sample)["logits"] for sample in zip(*data)]
        self.assertGreater(sqnr(wanted, file(*data)[0]), 18)

    @parameterized.parameters(("litert", runtimes.WHEELS), ("tflite-micro", runtimes.BUILDS))
    @pytest.mark.slow
    def test_a_step_runs_on_every_runtime(self, target, names):
        model = decoders.Decoder(12, rotary=True)
        data = list(model.samples()["decode"].values())
        file = File.export(quantize.prepare(model.decode, data, effort="fast", target=target))
        for name in runtimes.available(self, names):
            self.assertGreater(sqnr(file(*data), runtimes.run_on(name, file, *data)), 25)

    @pytest.mark.slow
    def test_training_reaches_the_cache_and_the_tied_table(self):
        model = decoders.Decoder(6, rotary=True)
        data = model.samples(4)
        qmodel = quantize.prepare(model, data, signature=decoders.SIGNATURES, effort="fast")
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(qmodel(data, training=True)["decode"]["logits"] ** 2)
        for gradient in tape.gradient(loss, qmodel.parameters[: len(qmodel.program.variables)]):
            self.assertGreater(np.abs(tf.convert_to_tensor(gradient)).max(), 0)

    @parameterized.named_parameters(
        ("transpose_b", lambda x, table: tf.matmul(x, table, transpose_b=True), {}),
        ("einsum", lambda x, table: tf.einsum("bd,vd->bv", x, table), {"per_channel": False}),
        ("bias", lambda x, table: x @ tf.transpose(table) + table[:, 0], {}),
        ("int16", lambda x, table: x @ tf.transpose(table), {"activation_bits": 16}),
    )
    def test_a_tied_table_is_stored_once(self, head, options):
        table = tf.Variable(normal(200, 128) * np.geomspace(0.02, 0.1, 200, dtype="f4")[:, None])
        ids = np.arange(200, dtype=np.int32)[:, None]

        def model(ids):
            return head(tf.tanh(tf.gather(table, ids[:, 0])), table)

        file = File.export(quantize.prepare(model, ids, **options))
        self.assertNotIn("FLOAT32", file.types)
        self.assertLess(len(file.content), 1.4 * 200 * 128)
        self.assertGreater(sqnr(model(ids), file(ids)), 25)
