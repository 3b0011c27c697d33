"""List a model's layers, kernels and widths, and what would stay float."""

from __future__ import annotations

from absl import flags

from graph_transforms import commands
from quantize.cli import options, running

USAGE = """
usage: quantize inspect --model=model.keras
       quantize inspect --model=model.tflite

Prints the inputs and outputs, each layer's kernel and width, what would stay float and why, the
size of the file, its multiply-accumulates, and its arena in tflite-micro. It needs no data.
"""


def define(values: flags.FlagValues) -> None:
    options.define_model(values)
    options.define_widths(values)
    flags.DEFINE_bool("json", False, "Print JSON in place of the table.", values)


def run(values: flags.FlagValues) -> None:
    commands.require(values, "model")
    keywords = options.model_keywords(values) | options.width_keywords(values)
    with running.working_on(values.model):
        from quantize.inspection import inspect

        inspection = inspect(values.model, **keywords)
    print(inspection.to_json() if values.json else inspection)
