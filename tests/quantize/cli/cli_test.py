import contextlib
import functools
import io
import json
import os
import pathlib
import re
import subprocess
import sys
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from PIL import Image

import quantize
from quantize import cli
from tests import oracles
from tests.quantize.inspection_helpers import blobs, converted, scratch

ROOT = pathlib.Path(__file__).resolve().parents[3]


class Terminal(io.StringIO):
    def isatty(self):
        return True


def run(command, *arguments, stderr=None, **flags):
    """Returns the status, and what was written to standard output and to standard error."""
    out, err = io.StringIO(), stderr or io.StringIO()
    argv = ["quantize", command, *arguments, *(f"--{k}={v}" for k, v in flags.items())]
    with (
        mock.patch.dict(os.environ, TF_CPP_MIN_LOG_LEVEL="2"),  # Leaves the loggers as they are.
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        status = cli.main(argv)
    return status, out.getvalue(), err.getvalue()


def in_new_process(*arguments):
    environment = {k: v for k, v in os.environ.items() if k != "TF_CPP_MIN_LOG_LEVEL"}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


@functools.cache
def saved():
    model, data = scratch("my modèl.keras"), scratch("points.npz")
    converted()[0].save(model)
    x, y = blobs(200)
    np.savez(data, x=x, y=y)
    return {"model": model, "data": data}


def read(path):
    return oracles.File(pathlib.Path(path).read_bytes())


class CommandTest(tf.test.TestCase, parameterized.TestCase):
    def convert(self, *arguments, **flags):
        path = scratch("out.tflite")
        flags = {**saved(), "output": path, "effort": "fast", **flags}
        status, out, err = run("convert", *arguments, **flags)
        self.assertEqual((status, err), (0, ""))
        return path, out

    def test_help_and_usage_errors_do_not_import_tensorflow(self):
        script = """
import sys
from quantize.cli import main
lines = ["--help", "demo -h", "convert --help", "inspect --help", "compare --help", "", "convert",
         "convert --model=a --data=b --output=c --feed=x", "convert --model=a --data=b --output=c"]
print([main(["quantize", *line.split()]) for line in lines], "tensorflow" in sys.modules)
"""
        result = in_new_process("-c", script)
        self.assertEndsWith(result.stdout, "[0, 0, 0, 0, 0, 2, 2, 2, 1] False\n")

    def test_demo_is_quiet_and_accurate(self):
        path, report = scratch("digits.tflite"), scratch("digits.html")
        result = in_new_process("-m", "quantize", "demo", f"--output={path}", f"--report={report}")
        self.assertEqual((result.returncode, result.stderr), (0, ""))
        rows = re.findall(r"(?m)^.{18} +([\d.]+)% .* ([\d,]+)$", result.stdout)
        self.assertLen(rows, 4)
        self.assertGreater(min(float(accuracy) for accuracy, _ in rows), 95)
        self.assertEqual(rows[-1][1], f"{os.path.getsize(path):,}")
        self.assertNotIn("FLOAT32", read(path).types)
        self.assertTrue(os.path.exists(report))

    def test_convert_writes_what_the_library_does(self):
        report = scratch("report.html")
        path, out = self.convert("--noper_channel", weight_bits=4, target="litert", report=report)
        qmodel = quantize.prepare(
            *saved().values(), weight_bits=4, per_channel=False, effort="fast"
        )
        self.assertEqual(read(path).content, oracles.File.export(qmodel).content)
        x, y = blobs(200)
        self.assertIn(f"top-1 {np.mean(read(path)(x)[0].argmax(1) == y):.2%}", out)
        self.assertIn("second/MatMul", pathlib.Path(report).read_text())

    def test_an_output_with_no_batch_axis_and_samples_from_a_table(self):
        with tf.Graph().as_default() as graph:
            x = tf.compat.v1.placeholder(tf.float32, (None, 3), "x")
            tf.identity(tf.boolean_mask(x, x > 0), "y")
        model, data, output = scratch("mask.pb"), scratch("x.csv"), scratch("mask.tflite")
        pathlib.Path(model).write_bytes(graph.as_graph_def().SerializeToString())
        np.savetxt(data, oracles.normal(20, 3), delimiter=";", header="a;b;c", comments="")
        status, out, _ = run("convert", "--allow_float", model=model, data=data, output=output)
        self.assertEqual(status, 0)
        self.assertRegex(out, "On 20 calibration samples:\n.*entries changed")

    def test_a_limit_that_cannot_be_measured_writes_nothing(self):
        model, data, output = scratch("q.keras"), scratch("x.npy"), scratch("q.tflite")
        converted()[1].save(model)
        np.save(data, blobs(40)[0])
        status, _, err = run("convert", model=model, data=data, output=output, min_accuracy=0.5)
        self.assertEqual((status, os.path.exists(output)), (1, False))
        self.assertIn("needs class labels", err)

    def test_interface_flags(self):
        path, _ = self.convert(input_type="uint8", output_type="float32", batch_size=3)
        interpreter = read(path).interpreter()
        (x,), (y,) = interpreter.get_input_details(), interpreter.get_output_details()
        self.assertEqual(
            (x["dtype"], list(x["shape"]), y["dtype"]), (np.uint8, [3, 24], np.float32)
        )

    def test_any_batch_size_and_c_arrays(self):
        header, source = scratch("model.h"), scratch("model.c")
        path, _ = self.convert(batch_size=-1, c_array=header)
        self.assertEqual(quantize.inspect(path).inputs[0].shape, (None, 24))
        self.assertIn("top-1", self.convert(batch_size=-1, output=source)[1])
        for text in (pathlib.Path(file).read_text() for file in (header, source)):
            codes = bytes.fromhex("".join(re.findall("0x(..)", text)))
            self.assertEqual(codes, read(path).content)

    def test_another_size_than_the_samples(self):
        model, data = scratch("any_length.keras"), scratch("clips.npy")
        keras.Sequential([keras.Input((None, 2)), keras.layers.Conv1D(3, 3)]).save(model)
        np.save(data, oracles.normal(8, 10, 2))
        path, out = self.convert(model=model, data=data, export_shapes="1,50,2", min_sqnr=25)
        self.assertEqual(quantize.inspect(path).outputs[0].shape, (1, 48, 3))
        self.assertIn("SQNR", out)

    def test_a_saved_quantized_model(self):
        _, qmodel, tflite = converted(4)
        flags = {"model": scratch("quantized.keras"), "data": saved()["data"]}
        qmodel.save(flags["model"])
        output = scratch("out.tflite")
        self.assertEqual(run("convert", output=output, **flags)[0], 0)
        self.assertEqual(read(output).content, read(tflite).content)
        self.assertIn("W4A8", run("inspect", model=flags["model"])[1])
        self.assertIn("costs most", run("compare", tflite=tflite, **flags)[1])
        self.assertIn("quantized already", run("convert", output=output, weight_bits=8, **flags)[2])
        self.assertIn("quantized already", run("inspect", model=tflite, weight_bits=4)[2])

    def test_frozen_graph_with_a_cut_a_shape_and_feeds(self):
        with tf.Graph().as_default() as graph:
            x = tf.identity(tf.compat.v1.placeholder(tf.float32), "features")
            gain = tf.compat.v1.placeholder(tf.float32, [], "gain")
            is_training = tf.compat.v1.placeholder(tf.bool, [], "is_training")
            y = tf.matmul(x, oracles.normal(24, 6)) * tf.where(is_training, 0.0, gain)
            tf.nn.softmax(tf.identity(y, "logits"))
        model = pathlib.Path(scratch("graph.pb"))
        model.write_bytes(graph.as_graph_def().SerializeToString())
        flags = {"inputs": "features", "outputs": "logits", "input_shapes": "features=-1,24"}
        path, _ = self.convert("--feed=gain=2", "--feed=is_training=False", model=model, **flags)
        x = blobs(200)[0]
        self.assertGreater(oracles.sqnr(2 * x @ oracles.normal(24, 6), read(path)(x)), 30)

    def test_image_folder(self):
        folder, model = pathlib.Path(scratch("images")), scratch("grey.keras")
        for name, levels in (("dark", (0, 40)), ("light", (200, 255))):
            (folder / name).mkdir(parents=True)
            for level in levels:
                Image.new("L", (9, 7), level).save(folder / name / f"{level}.png")
        dense = keras.layers.Dense(2, use_bias=False)
        network = keras.Sequential([keras.Input((2, 2, 1)), keras.layers.Flatten(), dense])
        dense.set_weights([np.tile([-1, 1], (4, 1))])
        network.save(model)
        path, out = self.convert(model=model, data=folder, image_size="2,2,1", image_range="-1,1")
        self.assertIn("top-1 100.00%", out)
        self.assertNear(quantize.inspect(path).inputs[0].scale, 2 / 255, 1e-4)
        status, _, err = run("convert", model=model, data=folder, output=path)
        self.assertEqual(status, 2)
        self.assertIn("--image_range", err)

    def test_finetuning_helps(self):
        x = blobs(200)[0]
        wanted = converted()[0](x)
        before, after = (
            oracles.sqnr(wanted, read(self.convert(weight_bits=3, finetune_steps=steps)[0])(x))
            for steps in (0, 100)
        )
        self.assertGreater(after, before + 1)

    def test_a_saved_recipe_gives_the_same_file(self):
        recipe, budget = scratch("recipe.json"), os.path.getsize(converted()[2]) - 2000
        chosen, _ = self.convert(max_bytes=budget, save_recipe=recipe)
        self.assertBetween(os.path.getsize(chosen), budget - 2000, budget)
        self.assertEqual(read(self.convert(recipe=recipe)[0]).content, read(chosen).content)

    def test_bars_on_a_terminal(self):
        flags = {**saved(), "output": scratch("out.tflite"), "effort": "fast"}
        self.assertIn("Calibrating", run("convert", stderr=Terminal(), **flags)[2])

    def test_inspect(self):
        status, out, _ = run("inspect", model=saved()["model"], weight_bits=4)
        self.assertEqual(status, 0)
        self.assertRegex(out, r"FULLY_CONNECTED\+RELU +W4A8 .* second/MatMul")
        out = run("inspect", "--json", model=converted()[2])[1]
        self.assertEqual(json.loads(out)["bytes"], os.path.getsize(converted()[2]))

    def test_compare_fails_past_a_threshold(self):
        flags = {**saved(), "tflite": converted(4)[2]}
        status, out, _ = run("compare", "--json", max_changed=0.5, **flags)
        figures = json.loads(out)
        self.assertEqual((status, len(figures["layers"])), (0, 5))
        status, out, err = run("compare", max_changed=figures["changed"] / 2, **flags)
        self.assertEqual(status, 1)
        self.assertIn("costs most", out)
        self.assertRegex(err, "model.tflite: .* of predictions changed, over the limit")

    @parameterized.parameters(
        ("convrt", [], "Did you mean 'convert'"),
        ("convert", ["--model=a"], "--output must be given"),
        ("convert", ["model.keras"], "Unexpected argument 'model.keras'"),
        ("convert", ["--weight_bits=9"], "weight_bits"),
        ("convert", ["--min_accuracy=90"], "min_accuracy"),
        ("convert", ["--wieght_bits=4"], "weight_bits"),
        ("inspect", ["--model=a", "--input_shapes=1x2"], "Write --input_shapes as"),
    )
    def test_usage_errors(self, command, arguments, message):
        status, out, err = run(command, *arguments)
        self.assertEqual((status, out), (2, ""))
        self.assertIn(message, err)

    @parameterized.parameters(
        ("model", "missing.keras", None),
        ("model", "junk.pb", b"\x00junk"),
        ("model", "junk.keras", b"PK\x03\x04"),
        ("data", "missing.npy", None),
        ("data", "junk.npz", b"PK\x03\x04"),
        ("data", "wide.npy", np.zeros((4, 25))),
        ("validation_data", "nan.npy", np.full((4, 24), np.nan)),
        ("recipe", "junk.json", b"[{"),
        ("report", "no/folder.html", None),
    )
    def test_a_bad_file_is_named_and_the_output_survives(self, flag, name, content):
        path, output = pathlib.Path(scratch(name)), pathlib.Path(scratch("old.tflite"))
        output.write_bytes(b"old")
        if isinstance(content, bytes):
            path.write_bytes(content)
        elif content is not None:
            np.save(path, content)
        status, out, err = run("convert", **{**saved(), "output": output, flag: path})
        self.assertEqual((status, out, output.read_bytes()), (1, "", b"old"))
        self.assertIn(str(path), err)
        self.assertLen(err.splitlines(), 1)

    def test_an_error_about_the_model_names_it(self):
        recipe = scratch("recipe.json")
        quantize.save_recipe({"secnod": "float"}, recipe)
        status, _, err = run("inspect", model=saved()["model"], recipe=recipe)
        self.assertEqual(status, 1)
        self.assertRegex(err, "modèl.keras: .*Did you mean 'second'")

    @parameterized.parameters(
        ("m.pb", "m.pb"),
        ("m.pb", "link"),
        ("m.pb", "x.npy"),
        ("saved/", "saved/saved_model.pb"),
        ("saved/saved_model.pb", "saved/variables/variables.index"),
        ("m.ckpt", "m.ckpt.index"),
        ("m.ckpt.meta", "m.ckpt.index"),
    )
    def test_an_input_is_never_the_output(self, model, output):
        folder = pathlib.Path(scratch("files"))
        (folder / "saved/variables").mkdir(parents=True)
        for name in ("m.pb", "x.npy", "saved/saved_model.pb", "saved/variables/variables.index"):
            (folder / name).touch()
        (folder / "m.ckpt.index").touch()
        (folder / "link").symlink_to("m.pb")
        flags = {"model": model, "data": "x.npy", "output": output}
        status, _, err = run("convert", **{k: f"{folder}/{v}" for k, v in flags.items()})
        self.assertEqual(status, 1)
        self.assertIn("is an input", err)
