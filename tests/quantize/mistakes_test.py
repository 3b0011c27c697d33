"""What users get wrong, through Python and through the command."""

import errno
import functools
import io
import os
import pathlib
import pickle
import zipfile
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from google.protobuf import text_format
from PIL import Image

import quantize
from quantize import cli, storage
from tests import oracles
from tests.quantize.cli.cli_test import run
from tests.quantize.inspection_helpers import scratch

X = oracles.normal(16, 4)


def network():
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, [None, 4], "features")
        hidden = tf.matmul(x, tf.constant(oracles.normal(4, 4), name="kernel"), name="dense")
        tf.nn.relu(tf.add(hidden, x, name="sum"), name="scores")
    return graph.as_graph_def()


def edited(name, /, **fields):
    graph_def = network()
    node = next(node for node in graph_def.node if node.name == name)
    for field in fields:
        node.ClearField(field)
    node.MergeFrom(tf.compat.v1.NodeDef(**fields))
    return graph_def


def with_kernel(tensor):
    return edited("kernel", attr={"dtype": {"type": 1}, "value": {"tensor": tensor}})


def written(name, content):
    path = pathlib.Path(scratch(name))
    if isinstance(content, np.ndarray):
        np.save(path, content)
    else:
        path.write_bytes(content if isinstance(content, bytes) else content.SerializeToString())
    return path


def zipped(**members):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return content.getvalue()


def header(shape):
    fields = {"descr": "<f4", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(content := io.BytesIO(), fields)
    return content.getvalue()


def file_of(model, data, **options):
    return oracles.File.export(quantize.prepare(model, data, effort="fast", **options)).content


@functools.cache
def clean_file():
    return file_of(network(), X)


class MistakesTest(tf.test.TestCase, parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.output = written("old.tflite", b"old")
        self.flags = {"model": written("m.pb", network()), "data": written("x.npy", X)}

    def refusal(self, status=1, **flags):
        """Returns the message of a conversion that must fail and leave its folder as it was."""
        result = run("convert", **{**self.flags, "output": self.output, "effort": "fast", **flags})
        self.assertEqual(result[:2], (status, ""))
        self.assertEqual(list(self.output.parent.iterdir()), [self.output])
        self.assertEqual(self.output.read_bytes(), b"old")
        return result[2]

    def assert_refused(self, flag, path, pattern):
        message = self.refusal(**{flag: path}, outputs="scores")
        self.assertIn(str(path), message)
        self.assertRegex(message, pattern)
        self.assertLen(message.splitlines(), 1)
        with self.assertRaisesRegex(ValueError, pattern):
            quantize.prepare(**{**self.flags, flag: path}, outputs=["scores"])

    def test_keywords_that_a_source_would_ignore(self):
        self.assertRegex(self.refusal(signature="serve"), "m.pb: `signature` applies to a SavedM")
        dense = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
        for model in (self.flags["model"], network(), dense, tf.function(tf.nn.relu)):
            with self.assertRaisesRegex(quantize.ModelError, "`signature` applies to"):
                quantize.prepare(model, X, signature="serve")
        with self.assertRaisesRegex(quantize.ModelError, "`outputs` cannot apply"):
            quantize.compare(quantize.prepare(network(), X), clean_file(), X, outputs=["dense"])

    @parameterized.parameters("model", "data", "recipe", "output", "report")
    def test_paths_that_lead_nowhere(self, flag):
        loop = pathlib.Path(scratch("loop"))
        loop.symlink_to(loop.name)
        self.assertRegex(self.refusal(**{flag: loop}), "loop: Too many levels of symbolic links")
        self.assertIn("~no_such_user/x", self.refusal(**{flag: "~no_such_user/x"}))
        self.assertTrue(loop.is_symlink())

    def test_arguments_of_the_wrong_kind(self):
        with self.assertRaisesRegex(quantize.ModelError, "QuantizedModel is not a .tflite file"):
            quantize.compare(network(), quantize.prepare(network(), X), X)
        with self.assertRaisesRegex(TypeError, r"inspect\(\) .* 'output'. Did you mean 'outputs'"):
            quantize.inspect(network(), output=["dense"])
        with self.assertRaisesRegex(quantize.QuantizeError, "max_bytes is '9k'"):
            quantize.choose_widths(network(), X, max_bytes="9k")
        self.assertIn("records", self.refusal(data=written("x.npy", np.rec.fromarrays(X.T))))
        self.assertEqual(quantize.inspect(clean_file()).bytes, len(clean_file()))

    def test_unknown_user_from_python(self):
        for call in (quantize.inspect, quantize.load_recipe, lambda path: file_of(network(), path)):
            with self.assertRaises(FileNotFoundError):
                call("~no_such_user/x")

    @parameterized.parameters(
        (lambda: edited("dense", input=["scores", "kernel"]), "cycle through"),
        (lambda: edited("dense", input=["features", "gone"]), "'dense' reads 'gone'"),
        (lambda: edited("scores", op="Relu7"), "'scores' has the op 'Relu7'"),
        (lambda: edited("scores", name="score"), "Did you mean 'score'"),
        (lambda: with_kernel(tf.make_tensor_proto(np.inf, shape=[4, 4])), "'kernel' holds NaN"),
        (lambda: with_kernel({"dtype": 1, "tensor_content": b"abc"}), "'kernel'"),
        (lambda: network().SerializeToString()[:-30], "truncated"),
        (
            lambda: edited("features", attr={"dtype": {"type": 1}, "shape": {"s": b"4"}}),
            "shape '4'",
        ),
        (clean_file, "already quantized .tflite"),
        (lambda: b'node {name: "a" ' + b"attr {value {func {" * 3000, "not a GraphDef"),
    )
    def test_bad_graph(self, make, pattern):
        self.assert_refused("model", written("bad.pb", make()), pattern)

    @parameterized.named_parameters(
        ("shape", "x.npy", X[:, :3], r"\(None, 4\).*\(16, 3\)"),
        ("no_samples", "x.npy", X[:0], "no samples"),
        ("infinity", "x.npy", X + np.inf, "holds inf"),
        ("text", "x.npy", b"1,2,3,4\n", "not a complete .npy"),
        ("no_arrays", "x.npz", zipped(), "holds no arrays"),
        ("huge", "x.npz", zipped(**{"x.npy": header((10**17, 4))}), "not fit in memory"),
    )
    def test_bad_data(self, name, content, pattern):
        self.assert_refused("data", written(name, content), pattern)

    def test_a_pickle_never_runs(self):
        marker = scratch("ran")

        class Payload:
            def __reduce__(self):
                return os.mkdir, (marker,)

        self.assert_refused("data", written("x.npy", np.array([Payload()])), "pickled")
        self.assert_refused("data", written("x.npz", pickle.dumps(Payload())), "pickled")
        self.assert_refused("model", written("m.pb", pickle.dumps(Payload())), "not a GraphDef")
        self.assertFalse(os.path.exists(marker))

    def test_a_graph_over_the_limit_is_not_read(self):
        os.truncate(self.flags["model"], 2**31)
        with mock.patch.object(pathlib.Path, "read_bytes", side_effect=AssertionError):
            self.assertIn("2 GB", run("inspect", model=self.flags["model"])[2])
        os.remove(self.flags["model"])

    def test_an_unreadable_archive_is_no_quantized_model(self):
        self.assertIsNone(storage.load(written("m.keras", zipped(**{"config.json": "[" * 10**5}))))

    @parameterized.parameters(
        (OSError(errno.ENOSPC, "No space left"), 1, "old.tflite: No space left"),
        (KeyboardInterrupt(), 130, "interrupted"),
        (MemoryError(), 1, "not enough memory"),
    )
    def test_the_old_file_survives_a_failed_write(self, failure, status, message):
        with mock.patch("os.fsync", side_effect=failure):
            self.assertIn(message, self.refusal(status))

    @parameterized.parameters(
        ("min_sqnr", "nan"),
        ("input_shapes", "1,,4"),
        ("input_shapes", "9" * 30 + ",4"),
        ("export_shapes", "0,4"),
    )
    def test_bad_flag(self, flag, value):
        self.assertIn(f"--{flag}", self.refusal(2, **{flag: value}))

    @parameterized.parameters(
        ({"allow_float": "false"}, "allow_float is 'false', but must be one of True, False.$"),
        ({"per_channel": "no"}, "per_channel is 'no'"),
        ({"weight_bits": "8"}, "7, 8, 16.$"),
        ({"rules": 5}, "5 is not a rule"),
        ({"rules": {"a{99999999999999999999}": "float"}}, "not a regular expression"),
    )
    def test_bad_option(self, options, pattern):
        with self.assertRaisesRegex(quantize.QuantizeError, pattern):
            quantize.prepare(network(), X, **options)

    def test_a_missing_folder_of_images(self):
        message = self.refusal(data=scratch("photos"), image_size="2,2,1", image_range="0,1")
        self.assertIn("photos: No such file", message)

    def test_model_and_data_swapped(self):
        with self.assertRaisesRegex(quantize.DataError, "Sequential is not data"):
            quantize.prepare(X, keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)]))


class HabitsTest(tf.test.TestCase):
    """Other ways to say the same thing."""

    def test_text_graph_with_windows_line_ends(self):
        text = text_format.MessageToString(network()).replace("\n", "\r\n")
        self.assertEqual(file_of(written("é m.pbtxt", text.encode("utf-8-sig")), X), clean_file())

    def test_paths_from_the_home_folder(self):
        with mock.patch.dict(os.environ, HOME=str(written("x.npy", X).parent)):
            self.assertEqual(file_of(network(), "~/x.npy", rules=None), clean_file())

    def test_images_as_the_reference_reads_them(self):
        folder = pathlib.Path(scratch("")).resolve()
        for level in (0, 255):
            Image.new("L", (3, 3), level).save(folder / f"{level}.png")
        images = quantize.read_images(folder, (2, 2), 1, scale_to=(0, 1))
        model = keras.Sequential([keras.Input((2, 2, 1)), keras.layers.Conv2D(2, 1)])
        wanted = np.stack([np.zeros((2, 2, 1)), np.ones((2, 2, 1))])
        self.assertEqual(file_of(model, images), file_of(model, wanted))

    def test_a_name_that_the_terminal_cannot_show(self):
        model, data = written("m.pb", network()), written("x.npy", X)
        flags = [f"--model={model}", f"--data={data}", f"--output={scratch('é.tflite')}"]
        with (
            mock.patch("sys.stdout", io.TextIOWrapper(shown := io.BytesIO(), "ascii")),
            mock.patch.dict(os.environ, TF_CPP_MIN_LOG_LEVEL="2"),
        ):
            self.assertEqual(cli.main(["quantize", "convert", "--effort=fast", *flags]), 0)
            self.assertIn(rb"\xe9.tflite", shown.getvalue())

    def test_finetuning_takes_as_many_samples_as_distill_does(self):
        many = oracles.normal(1500, 4)
        flags = {"model": written("m.pb", network()), "data": written("x.npy", many)}
        output = pathlib.Path(scratch("m.tflite"))
        run("convert", output=output, weight_bits=2, effort="fast", finetune_steps=20, **flags)
        qmodel = quantize.prepare(network(), many, weight_bits=2, effort="fast")
        quantize.distill(qmodel, many, steps=20)
        self.assertEqual(output.read_bytes(), oracles.File.export(qmodel).content)

    def test_a_recipe_of_numpy_numbers(self):
        path = scratch("recipe.json")
        quantize.save_recipe([quantize.Rule("dense", weight_bits=np.int64(4))], path)
        self.assertEqual(quantize.load_recipe(path), (quantize.Rule("dense", weight_bits=4),))
