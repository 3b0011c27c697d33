"""Samples from CSV files as spreadsheets save them, and from DataFrames."""

import pathlib

import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

from quantize.data import collect
from quantize.errors import DataError
from quantize.ir.program import Port

VALUES = [[1250.5, -0.25], [3, 0.5], [-7.125, 1]]


def port(name, *shape, dtype="float32"):
    return Port(name, f"{name}:0", (None, *shape), dtype)


class TablesTest(tf.test.TestCase, parameterized.TestCase):
    def read(self, text, ports=None, encoding="utf-8"):
        path = pathlib.Path(self.get_temp_dir(), "samples.CSV")
        path.write_bytes(text.encode(encoding))
        return collect(path, 100).fit_to(ports or [port("x", 2)], None)

    @parameterized.named_parameters(
        ("plain", "a,b\n1250.5,-0.25\n3,0.5\n-7.125,1\n"),
        ("no header", "1250.5,-0.25\n3,.5\n-7.125,1e0"),
        ("german", "Größe;b\r\n1.250,5;-0,25\r\n3;0,5\r\n-7,125;1\r\n", "cp1252"),
        ("unicode text", "a\tb\r\n1250.5\t-0.25\r\n3\t0.5\r\n-7.125\t1\r\n", "utf-16"),
        ("formatted", 'a,b\n"$1,250.50",-25%\n $3 ,50%\n($7.125),TRUE\n', "utf-8-sig"),
        ("index", ",a,b\n0,1250.5,-0.25\n1,3,0.5\n2,-7.125,1\n"),
        ("remarks", 'a,note,b\n1250.5,"x,\ny",-0.25\n3,,0.5\n-7.125,fine,1\n'),
        ("title", "sep=;\nRun 7;;\n;;\na;b;\n1250.5;-0.25;\n;;\n3;0.5;\n-7.125;1;\nTotal;1.25;\n"),
    )
    def test_spellings(self, text, encoding="utf-8"):
        self.assertAllEqual(self.read(text, encoding=encoding).inputs[0], VALUES)

    def test_columns_go_to_inputs_by_name(self):
        ports = [port("wave", 2), port("room_count", 1, dtype="int32")]
        samples = self.read(
            "Room Count,wave 1,Label,city,wave 0\n3,.5,1,Oslo,.25\n4,1,0,Rome,2", ports
        )
        self.assertAllEqual(samples.inputs[0], [[0.25, 0.5], [2, 1]])
        self.assertAllEqual(samples.inputs[1], [[3], [4]])
        self.assertAllEqual(samples.labels, [1, 0])
        self.assertEqual(samples.notes, ("columns that no input takes: city",))

    def test_pixels_take_the_inputs_shape(self):
        samples = self.read("label,p1,p2,p3,p4\n7,1,2,3,4\n", [port("image", 2, 2, 1)])
        self.assertAllEqual(samples.inputs[0][0, ..., 0], [[1, 2], [3, 4]])

    @parameterized.parameters(
        ("a,b\n1,2\n3,\n5,6\n", "Line 3 has '' in the column 'b'"),
        ("a,b\n1,2\n3,#N/A\n5,6\n", "Line 3 has '#N/A'"),
        ("a;b\n1,234;2\n3;4\n", "decimals or for thousands"),
        ("a,b,c\n1,2,3\n", "no columns fit"),
        ("a,label\n1,0\n", "no columns fit"),
        ("a,b\n1,2\n1,2\n1,2,3\n", "Line 4 has 3 cells"),
        ("a,b\n", "no samples"),
    )
    def test_mistakes(self, text, message):
        with self.assertRaisesRegex(DataError, f"samples.CSV: .*{message}"):
            self.read(text)

    def test_data_frames(self):
        pandas = pytest.importorskip("pandas")
        frame = pandas.DataFrame({"name": ["u", "v"], "wave": list(np.eye(2)), "Age": [3, None]})
        self.assertAllEqual(collect(frame, 9).fit_to([port("wave", 2)], None).inputs[0], np.eye(2))
        with self.assertRaisesRegex(DataError, "'Age' .* row 1 has no value"):
            collect(frame, 9).fit_to([port("wave", 2), port("age")], None)
