"""The manual says what the code does."""

import contextlib
import inspect
import io
import os
import pathlib
import re

import tensorflow as tf
from absl import flags

import graph_transforms as gt
import quantize
from graph_transforms import pipeline, registry
from quantize import cli, testing
from quantize.kernels import listing
from tests.quantize.inspection_helpers import scratch

ROOT = pathlib.Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def read(name):
    return (ROOT / name).read_text(encoding="utf-8")


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", read(page))


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", read(page))


def anchors(page):
    titles = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


class DocsTest(tf.test.TestCase):
    def test_quick_start_runs(self):
        self.addCleanup(os.chdir, os.getcwd())
        os.chdir(scratch(""))
        with contextlib.redirect_stdout(io.StringIO()):
            exec(blocks("README.md", "python")[0], {})
        testing.assert_fully_integer("model.tflite")

    def test_links_resolve(self):
        for page in PAGES:
            for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
                target = page.parent / name if name else page
                with self.subTest(page=page.name, link=f"{name}#{anchor}"):
                    self.assertTrue(target.exists())
                    if anchor:
                        self.assertIn(anchor, anchors(target))

    def test_table_of_ops_is_current(self):
        self.assertEqual(read("docs/ops.md"), listing.markdown())

    def test_called_names_exist(self):
        for page in PAGES:
            for prefix, module in (("quantize", quantize), ("gt", gt), ("testing", testing)):
                for name in re.findall(rf"(?<![\w.]){prefix}\.(\w+)\(", read(page)):
                    self.assertIn(name, dir(module), page.name)

    def test_every_argument_is_described(self):
        described = re.findall(r"`(\w+)`", read("docs/reference.md"))
        for function in (quantize.prepare, quantize.export):
            names = inspect.signature(function).parameters.keys() - {"qmodel"}
            self.assertContainsSubset(names, described)

    def test_every_flag_is_described_and_exists(self):
        values = [flags.FlagValues() for _ in cli._COMMANDS]
        for command, own in zip(cli._COMMANDS.values(), values):
            command.define(own)
        described = set(re.findall(r"--(?:no(?!rm))?([a-z]\w+)", read("docs/commands.md"))) - {
            "help"
        }
        self.assertEqual(described, {name for own in values for name in own})

    def test_every_transform_is_described(self):
        pipeline.plan("")
        for name, transform in registry.TRANSFORMS.items():
            if transform.function.__module__.startswith("graph_transforms"):
                rows = re.findall(rf"(?m)^\|[^|]*`{name}`.*", read("docs/graph-transforms.md"))
                self.assertNotEmpty(rows, name)
                for parameter in transform.parameters:
                    self.assertIn(f"`{parameter.name}", rows[0], name)
