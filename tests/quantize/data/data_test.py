"""Data as people have it."""

import itertools
import pathlib
import tempfile
import tracemalloc
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized
from PIL import Image

from quantize.data import collect, collected, read_images
from quantize.errors import DataError
from quantize.ir.program import Port

X = np.arange(10 * 4 * 3, dtype=np.float32).reshape(10, 4, 3, 1)
Z = np.arange(20, dtype=np.int32).reshape(10, 2)
Y = np.arange(10)
IMAGE = Port("image", "in:0", (None, 4, 3, 1), "float32")
TOKENS = Port("tokens", "in_1:0", (None, 2), "int32")
slices = tf.data.Dataset.from_tensor_slices


def fit(data, ports=(IMAGE,), batch_size=None, max_samples=100):
    return collect(data, max_samples).fit_to(ports, batch_size)


def batches(array):
    return [array[start : start + 4] for start in range(0, len(array), 4)]


def reusing_a_buffer():
    buffer = np.empty_like(X[:2])
    for start in range(0, 10, 2):
        buffer[...] = X[start : start + 2]
        yield buffer


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return batches(X)[index], batches(Y)[index]


class Endless(keras.utils.PyDataset):
    num_batches = None

    def __getitem__(self, index):
        return np.tile(X, (100, 1, 1, 1))


class FormsTest(tf.test.TestCase, parameterized.TestCase):
    @parameterized.named_parameters(
        ("array", lambda: X),
        ("float64", lambda: X.astype(np.float64)),
        ("uint8", lambda: X.astype(np.uint8)),
        ("big_endian", lambda: X.astype(">f4")),
        ("tensor", lambda: tf.constant(X)),
        ("python_lists", X.tolist),
        ("no_channel_axis", lambda: X[..., 0]),
        ("batch_axis_of_one", lambda: X[:, None]),
        ("list_of_one", lambda: [X]),
        ("tuple_of_one", lambda: (X,)),
        ("no_labels", lambda: (X, None)),
        ("dict", lambda: {"image": X, "other": X + 1}),
        ("dict_by_shape", lambda: {"pixels": X, "label": Y}),
        ("list_of_batches", lambda: batches(X)),
        ("list_of_samples", lambda: list(X)),
        ("empty_batch", lambda: [X[:0], X]),
        ("samples_without_channel", lambda: iter(X[..., 0])),
        ("representative_function", lambda: lambda: ([x[None]] for x in X)),
        ("reused_buffer", reusing_a_buffer),
        ("dataset", lambda: slices(X)),
        ("batched_dataset", lambda: slices(X).batch(4)),
        ("dataset_of_dicts", lambda: slices({"pixels": X, "label": Y})),
        ("ragged_labels", lambda: ((x, np.zeros((i, 4))) for i, x in enumerate(X))),
    )
    def test_unlabelled(self, make):
        samples = fit(make())
        self.assertAllEqual(samples.inputs[0], X)
        self.assertEqual(samples.inputs[0].dtype, np.float32)
        self.assertIsNone(samples.labels)

    @parameterized.named_parameters(
        ("pair", lambda: (X, Y)),
        ("weights", lambda: (X, Y, np.ones(10))),
        ("lists", lambda: (list(X), Y.tolist())),
        ("dict", lambda: {"x": X, "y": Y}),
        ("pairs", lambda: list(zip(X, Y))),
        ("generator", lambda: zip(batches(X), batches(Y))),
        ("batches_as_lists", lambda: map(list, zip(batches(X), batches(Y)))),
        ("dataset", lambda: slices((X, Y))),
        ("batched_dataset", lambda: slices(({"image": X}, Y)).batch(3)),
        ("py_dataset", Batches),
    )
    def test_labelled(self, make):
        samples = fit(make())
        self.assertAllEqual(samples.inputs[0], X)
        self.assertAllEqual(samples.labels, Y)

    @parameterized.named_parameters(
        ("list", lambda: [X, Z]),
        ("tuple", lambda: (X, Z)),
        ("dict", lambda: {"tokens": Z.astype(float), "image": X}),
        ("labelled", lambda: ([X, Z], {"a": Y, "b": Z})),
        ("batches", lambda: [list(pair) for pair in zip(batches(X), batches(Z))]),
        ("dataset", lambda: slices(((X, Z), Y))),
        ("zipped_dataset", lambda: slices((X, Z)).batch(4)),
    )
    def test_two_inputs(self, make):
        samples = fit(make(), [IMAGE, TOKENS])
        self.assertAllEqual(samples.inputs[0], X)
        self.assertAllEqual(samples.inputs[1], Z)
        self.assertEqual(samples.inputs[1].dtype, np.int32)
        self.assertEqual([len(z) for _, z in samples.batches(4)], [4, 4, 2])

    @parameterized.parameters(
        ((1, 4, 3, 1), 1), ((16, 4, 3, 1), 16), ((4, 3, 1), 0), ((None, None, None, 1), None)
    )
    def test_batch_axis(self, shape, batch_size):
        port = Port("image", "in:0", shape, "float32")
        for data in (X, X[:, None], iter(X), iter(X[:, None]), batches(X[..., 0])):
            self.assertAllEqual(fit(data, [port], batch_size).inputs[0], X)

    def test_tables(self):
        pandas = pytest.importorskip("pandas")
        table = pandas.DataFrame({"a": Y * 0.5, "b": Y > 4})
        samples = fit((table, pandas.Series(Y)), [Port("a", "a:0", (None, 2), "float32")])
        self.assertAllEqual(samples.inputs[0], np.stack([Y * 0.5, Y > 4], 1))
        self.assertAllEqual(samples.labels, Y)
        columns = [Port(name, f"{name}:0", (None, 1), "float32") for name in "ba"]
        self.assertAllEqual(fit((table, Y), columns).inputs[1], Y[:, None] * 0.5)

    @parameterized.named_parameters(
        ("array", lambda: X.astype(float)),
        ("labelled", lambda: (X, Y)),
        ("batches", lambda: batches(X)),
        ("generator", lambda: iter(batches(X))),
        ("labelled_samples", lambda: zip(X, Y)),
        ("dataset", lambda: slices(X).shuffle(1)),
        ("whole_batches", lambda: slices(X).batch(5, drop_remainder=True).prefetch(1)),
    )
    def test_guess_then_fit_twice(self, make):
        data = collect(make(), 100)
        self.assertEqual(data.guess_specs(), tf.TensorSpec(IMAGE.shape))
        for _ in range(2):
            self.assertAllEqual(data.fit_to([IMAGE], None).inputs[0], X)

    def test_guess_nests(self):
        image, tokens = tf.TensorSpec(IMAGE.shape), tf.TensorSpec(TOKENS.shape, tf.int32)
        self.assertEqual(collect([X, Z], 9).guess_specs(), [image, tokens])
        named = {
            "a": tf.TensorSpec.from_spec(image, "a"),
            "b": tf.TensorSpec.from_spec(tokens, "b"),
        }
        self.assertEqual(collect(({"a": X, "b": Z}, Y), 9).guess_specs(), named)

    @parameterized.named_parameters(
        ("shape", X[:, :2], IMAGE, r"\(None, 4, 3, 1\).*\(10, 2, 3, 1\)"),
        ("late_shape", [X, X[:, :2]], IMAGE, r"\(None, 4, 3, 1\).*\(10, 2, 3, 1\)"),
        ("one_sample", X[0], IMAGE, "That is one sample"),
        ("nan", np.where(X == 40, np.nan, X), IMAGE, "Sample 3 .* nan"),
        ("infinity", np.where(X == 40, np.inf, X), IMAGE, "Sample 3 .* inf"),
        ("masked", np.ma.masked_equal(X, 40), IMAGE, "masked array"),
        ("overflow", X.astype(float) * 1e60, IMAGE, "range of float32"),
        ("fractions", Z / 2, TOKENS, "no fractions"),
        ("wraps", Z.astype(np.int64) << 40, TOKENS, "range of int32"),
        ("text", Z.astype(str), TOKENS, "real numbers"),
        ("empty", X[:0], IMAGE, "no samples"),
        ("empty_list", [], IMAGE, "no samples"),
        ("endless_nothing", itertools.repeat(X[:0]), IMAGE, "no samples"),
        ("none", None, IMAGE, "not data"),
        ("labels", (X, Y[:5]), IMAGE, "10 samples, but the labels"),
        ("ambiguous", {"train": X, "test": X}, IMAGE, "each of .'train', 'test'. fits"),
        ("sizes", [Z, Z[:, :1]], Port("t", "t:0", (None, None), "int32"), "differ in shape"),
    )
    def test_mistakes(self, data, port, message):
        with self.assertRaisesRegex(DataError, message):
            fit(data, [port])

    @parameterized.parameters(
        (X, "2 inputs, but the data gives 1"),
        ([X, Z[:5]], "different numbers of samples"),
        ({"image": X, "token": Z}, "Did you mean 'token'"),
    )
    def test_mistakes_with_two_inputs(self, *data_and_message):
        data, message = data_and_message
        with self.assertRaisesRegex(DataError, message):
            fit(data, [IMAGE, TOKENS])


class ChoiceTest(tf.test.TestCase):
    def test_choice_is_spread_seeded_and_independent_of_batching(self):
        y = np.arange(5000)
        x = np.stack([y, y], 1)
        whole = fit((x, y), [TOKENS], max_samples=200)
        self.assertLen(np.unique(whole.labels), 200)
        self.assertAllEqual(whole.inputs[0][:, 0], whole.labels)
        even = collect((x, y), 200, keeps_extremes=False).fit_to([TOKENS], None)
        self.assertGreater(np.bincount(even.labels // 1000).min(), 25)
        streamed = fit(slices((x, y)).batch(77), [TOKENS], max_samples=200)
        self.assertAllEqual(streamed.labels, whole.labels)

    @mock.patch.multiple(
        collected, _UNKNOWN_SCAN=(500, 9000, 2**30), _ENDLESS_SCAN=(9, 9000, 2**30)
    )
    def test_endless_data(self):
        self.assertIn(
            "repeats for ever", fit(slices(X).repeat().batch(500), max_samples=32).notes[0]
        )
        for data in (itertools.cycle(batches(X)), Endless()):
            with self.assertWarnsRegex(UserWarning, "stopped after"):
                self.assertLen(fit(data, max_samples=32), 32)

    def test_a_sorted_stream_of_unknown_length_is_read_to_its_end(self):
        y = np.arange(90_000) // 30_000
        stream = ((np.zeros((1000, 2)), labels) for labels in y.reshape(-1, 1000))
        self.assertGreater(np.bincount(fit(stream, [TOKENS], max_samples=300).labels).min(), 70)

    def test_the_draw_is_independent_of_data_from_a_common_seed(self):
        x = np.random.default_rng(0).random((4000, 1))
        drawn = fit(x, [Port("x", "x:0", (None, 1), "float32")], max_samples=400).inputs[0]
        self.assertNear(drawn.mean(), 0.5, 0.05)

    def test_rare_rows_survive_the_draw(self):
        x, y = (
            np.random.default_rng(0).normal(size=(50_000, 3)) * [100, 1, 1],
            np.zeros(50_000, int),
        )
        x[777, 0], x[31_000, 1], y[::2], y[44_441] = -5000, 30, 2, 1
        for data in ((x, y), zip(np.split(x, 100), np.split(y, 100))):
            samples = fit(data, [Port("x", "x:0", (None, 3), "float32")])
            self.assertLen(samples, 100)
            self.assertEqual((samples.inputs[0].min(), samples.inputs[0][:, 1].max()), (-5000, 30))
            self.assertIn(1, samples.labels)

    def test_memory_is_bounded(self):
        batch = np.ones((64, 1000), np.float32)
        tracemalloc.start()
        self.addCleanup(tracemalloc.stop)
        fit((batch + 1 for _ in range(200)), [Port("x", "x:0", (None, 1000), "float32")])
        self.assertLess(tracemalloc.get_traced_memory()[1], 20 * batch.nbytes)


class FilesTest(tf.test.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(tempfile.mkdtemp("données à part", dir=self.get_temp_dir()))

    def npz(self, *arrays, **named):
        np.savez(self.folder / "data.npz", *arrays, **named)
        return self.folder / "data.npz"

    def test_npy(self):
        np.save(self.folder / "data.npy", np.asfortranarray(X))
        self.assertAllEqual(fit(str(self.folder / "data.npy")).inputs[0], X)

    def test_npz(self):
        notes = np.array([{"a": 1}])
        for named in ({"x": X, "x_train": X + 1}, {"image": X}, {"specs": X, "notes": notes}):
            samples = fit(self.npz(**named, y=Y))
            self.assertAllEqual(samples.inputs[0], X)
            self.assertAllEqual(samples.labels, Y)
        self.assertAllEqual(fit(self.npz(X, Y)).inputs[0], X)
        self.assertAllEqual(fit(self.npz(X, Z), [IMAGE, TOKENS]).inputs[1], Z)
        self.assertEqual(collect(self.npz(x=X, y=Y), 9).guess_specs(), tf.TensorSpec(IMAGE.shape))

    def test_bad_files_are_named(self):
        with self.assertRaisesRegex(FileNotFoundError, "absent.npy"):
            fit(self.folder / "absent.npy")
        with self.assertRaisesRegex(DataError, "read_images"):
            fit(self.folder)
        with self.assertRaisesRegex(DataError, r"data\.npz: .*data has shape \(10, 2\)"):
            fit(self.npz(x=Z))
        with self.assertRaisesRegex(DataError, r"data\.npz: .*pickles are never loaded"):
            fit(self.npz(x=np.array([{}])))
        path = self.folder / "data.npy"
        np.save(path, X)
        for content in (b"", b"a,b\n1,2\n", path.read_bytes()[:-9], self.npz(X).read_bytes()[:-9]):
            path.write_bytes(content)
            with self.assertRaisesRegex(DataError, r"data\.npy: This is not a complete"):
                fit(path)

    def save(self, name, pixels, **options):
        (self.folder / name).parent.mkdir(exist_ok=True)
        Image.fromarray(pixels).save(self.folder / name, **options)

    def test_images_with_labels(self):
        self.save("dog/a.PNG", np.full((9, 7, 4), 255, np.uint8))
        self.save("cat/b.bmp", np.zeros((3, 3), np.uint8))
        self.save("cat/c.png", np.full((5, 5), 65535 // 5, np.uint16))
        for stray in ("notes.txt", "cat/._b.png", "cat/Thumbs.db"):
            (self.folder / stray).write_text("stray")
        images, labels = read_images(f"{self.folder}/", (4, 6), 3, (-1, 1), 10)
        self.assertAllClose(images, np.ones((3, 4, 6, 3)) * np.reshape([-1, -0.6, 1], (3, 1, 1, 1)))
        self.assertAllEqual(labels, [0, 0, 1])
        self.assertLen(read_images(self.folder, (4, 6), 1, (0, 1), 2)[0], 2)

    def test_images_are_upright(self):
        pixels = np.arange(12, dtype=np.uint8).reshape(4, 3)
        exif = Image.Exif()
        exif[0x0112] = 6
        self.save("a.png", np.rot90(pixels), exif=exif)
        samples = fit(read_images(self.folder, (4, 3), 1, (0, 255), 10))
        self.assertAllEqual(samples.inputs[0][0, ..., 0], pixels)
        self.assertIsNone(samples.labels)

    def test_transparent_images(self):
        for name, colour in (("a.png", 0), ("b.png", 255)):
            self.save(name, np.uint8([[[colour] * 3 + [0], [colour] * 3 + [255]]]))
        self.assertAllEqual(
            read_images(self.folder, (1, 2), 1, (0, 1))[0][:, 0, :, 0], [[1, 0], [0, 1]]
        )

    def test_a_class_with_no_readable_image(self):
        for name in ("ash/a.png", "elm/a.png", "birch/a.ico"):
            self.save(name, np.zeros((16, 16), np.uint8))
        with self.assertRaisesRegex(DataError, "birch: This folder has no image"):
            read_images(self.folder, (4, 3), 1, (0, 1))

    def test_bad_images(self):
        with self.assertRaisesRegex(DataError, "not a folder with images"):
            read_images(self.folder, (4, 3), 1, (0, 1), 10)
        (self.folder / "broken.jpg").write_text("half")
        with self.assertRaisesRegex(DataError, r"broken\.jpg: This image cannot be read"):
            read_images(self.folder, (4, 3), 1, (0, 1), 10)
