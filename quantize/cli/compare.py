"""Measure a .tflite file against its float model, layer by layer."""

from __future__ import annotations

from absl import flags

from graph_transforms import commands, paths
from quantize.cli import options, running
from quantize.errors import QuantizeError

USAGE = """
usage: quantize compare --model=model.keras --tflite=model.tflite --data=test.npz

Prints accuracy, changed predictions, size, latency and memory, and ranks the layers by what each
costs. The file may come from any tool. Exits with 1 if it misses a limit.
"""


def define(values: flags.FlagValues) -> None:
    options.define_model(values)
    flags.DEFINE_string("tflite", None, "The file that was made from the model.", values)
    options.define_data(values, max_samples=5000)
    options.define_thresholds(values, "Fail past this limit on")
    flags.DEFINE_bool("layers", True, "Measure each layer; or --nolayers.", values)
    flags.DEFINE_bool("json", False, "Print JSON in place of the table.", values)
    flags.DEFINE_string("report", None, "An HTML page to write, on where accuracy went.", values)


def run(values: flags.FlagValues) -> None:
    commands.require(values, "model", "tflite", "data")
    keywords, limits = options.model_keywords(values), options.threshold_keywords(values)
    paths.check_paths(
        values.model, read=[values.tflite, *options.data_paths(values.data)], write=[values.report]
    )
    images = options.image_keywords(values, values.data)
    with running.working_on(values.model):
        from quantize.inspection import compare

        data = options.read_data(values.data, values.max_samples, images, is_even=True)
        comparison = compare(values.model, values.tflite, data, layers=values.layers, **keywords)
    print(comparison.to_json() if values.json else comparison)
    if values.report:
        comparison.save_html(values.report)
    if missed := comparison.misses(**limits):
        raise QuantizeError(f"{values.tflite}: {' '.join(missed)}")
