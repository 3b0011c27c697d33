"""Damaged input to a parser of this project is read, or refused with the project's own error."""

import io
import json
import pathlib
import random
import re
import types
import zipfile

import numpy as np
import pytest
from google.protobuf import text_format

import graph_transforms as gt
import quantize
from graph_transforms import commands, pipeline
from graph_transforms.transforms import range_logs
from quantize.cli import options
from quantize.data import files
from quantize.storage import encoding
from tests.graph_transforms.support import build, conv

pytestmark = pytest.mark.filterwarnings("ignore")  # Libraries warn of odd escapes and headers.

FIXTURE = pathlib.Path(__file__).parents[1] / "quantize" / "fixtures" / "format_1.keras"
TOKENS = [
    *(bytes([c]) for c in b"\"'()[]{},:=.\\-0e \n\0\xff"),
    *b"null true -1 1e999 nan 1.2.3 [] {} 99999999999999999999999".split(),
    *("²".encode(), "٣".encode(), b"[" * 2000),
]


def damaged(clean, count):
    """Yields copies with up to three tokens dropped, replaced, moved or added."""
    choose = random.Random(0)
    tokens = re.findall(rb"(?s)\w+|.", clean)
    for _ in range(count):
        parts = list(tokens)
        for _ in range(choose.randint(1, 3)):
            at = choose.randrange(len(parts) + 1)
            new = choose.choice([b"", choose.choice(TOKENS), choose.choice(tokens)])
            parts[at : at + choose.randint(0, 1)] = [new]
        yield b"".join(parts)


def fuzz(parse, clean, error, count=400):
    parse(clean)
    refused = 0
    for content in damaged(clean, count):
        try:
            parse(content)
        except error:
            refused += 1
    assert refused


def on_text(parse):
    return lambda content: parse(content.decode(errors="surrogateescape"))


@pytest.fixture
def on_file(tmp_path):
    def wrap(parse):
        def read(content):
            (tmp_path / "file").write_bytes(content)
            return parse(tmp_path / "file")

        return read

    return wrap


def test_transforms():
    recipe = b"""strip_unused_nodes(type=float, shape="1,-1,3") round_weights(num_steps=16)
        quantize_nodes(input_min=-1.5, ignore_errors=true)"""
    fuzz(on_text(pipeline.plan), recipe, gt.GraphError, 2000)


def test_shape_flags():
    def parse(text):
        options.shapes({"flag": types.SimpleNamespace(value=text.split(";"))}, "flag")

    fuzz(on_text(parse), b"x=(None, 49, 10);y=[-1,?,3];z=(4,)", commands.UsageError, 2000)


def test_feeds():
    fuzz(on_text(options._feed), b"mask=[[1.5, -2], [True, 0]]", commands.UsageError, 2000)


def test_recipes(on_file):
    rules = [{"pattern": "^a{2}(b)", "weight_bits": 4}, ["head", "float"]]
    recipe = json.dumps({"version": 1, "rules": rules}).encode()
    fuzz(on_file(quantize.load_recipe), recipe, quantize.QuantizeError)


def test_range_logs(on_file):
    log = b";conv/range__print__;__requant_min_max:[-2.5e-3][24.1]\r\n"
    fuzz(on_file(range_logs._read_ranges), log, gt.GraphError)


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_arrays(on_file, save):
    save(content := io.BytesIO(), np.ones((2, 3)))
    fuzz(on_file(files.read_arrays), content.getvalue(), quantize.DataError)


@pytest.mark.parametrize("encode", [text_format.MessageToBytes, lambda g: g.SerializeToString()])
def test_graph_files(on_file, encode):
    def parse(path):
        gt.TransformGraph(gt.read_graph(path), [], ["y"], ["optimize_for_inference"])

    fuzz(on_file(parse), encode(build(lambda x: conv(x, name="y"))), gt.GraphError, 300)


def test_saved_model_config():
    with zipfile.ZipFile(FIXTURE) as archive:
        config = json.loads(archive.read("config.json"))["config"]
    parse = on_text(lambda text: encoding.from_config({**config, "content": text}))
    fuzz(parse, config["content"].encode(), quantize.ModelError, 300)
