"""Turn a model and some samples into a full-integer .tflite file."""

from __future__ import annotations

from typing import Any

from absl import flags

from graph_transforms import commands
from quantize import settings
from quantize.cli import options, running
from quantize.errors import QuantizeError

USAGE = """
usage: quantize convert --model=model.keras --data=samples.npz --output=model.tflite

Calibrates a model on samples, writes it as a full-integer file, and says how close that is to the
float model. Given a size or an accuracy to reach, it chooses each layer's width.
"""
_TYPES = ("float32", "int8", "uint8", "int16")


def define(values: flags.FlagValues) -> None:
    options.define_model(values)
    options.define_data(values, max_samples=1024)
    flags.DEFINE_string(
        "validation_data", None, "Other samples to measure the file on, in place of --data.", values
    )
    flags.DEFINE_string("output", None, "The .tflite file to write.", values)
    flags.DEFINE_string("report", None, "An HTML page to write, on where accuracy went.", values)
    options.define_widths(values)
    flags.DEFINE_enum(
        "effort", "best", ["best", "fast"], "Tune the weights too, or set ranges only.", values
    )
    flags.DEFINE_bool("allow_float", False, "Let ops with no integer kernel stay float.", values)
    flags.DEFINE_integer(
        "finetune_steps", 0, "Steps of training towards the float model's outputs.", 0, None, values
    )
    options.define_thresholds(values, "Choose widths to meet this limit on")
    flags.DEFINE_string("save_recipe", None, "A JSON file to write the rules to.", values)
    flags.DEFINE_enum("input_type", None, _TYPES, "By default, the simulated integers.", values)
    flags.DEFINE_enum("output_type", None, _TYPES, "By default, the simulated integers.", values)
    flags.DEFINE_integer("batch_size", 1, "The file's batch size.", 1, None, values)
    flags.DEFINE_multi_string(
        "export_shapes", None, "An input's shape in the file, if not the samples'", values
    )


def _export_keywords(values: flags.FlagValues) -> dict[str, Any]:
    keywords = options.given(values, "input_type", "output_type", "batch_size")
    return {**keywords, "input_shapes": options.shapes(values, "export_shapes")}


def run(values: flags.FlagValues) -> None:
    commands.require(values, "model", "data", "output")
    loading, exporting = options.model_keywords(values), _export_keywords(values)
    images = options.image_keywords(values, values.data, values.validation_data)
    running.check_paths(
        values.model,
        read=[values.data, values.validation_data, values.recipe],
        write=[values.output, values.report, values.save_recipe],
    )
    keywords = loading | options.width_keywords(values)
    keywords |= options.given(values, "effort", "allow_float", "max_samples")
    limits = options.threshold_keywords(values)
    with running.working_on(values.model):
        from quantize import inspection
        from quantize.litert.exporting import export
        from quantize.preparation import prepare

        data = held_out = options.read_data(values.data, values.max_samples, images)
        if values.validation_data:
            held_out = options.read_data(values.validation_data, inspection.MAX_SAMPLES, images)
        if limits:
            keywords["rules"] = inspection.choose_widths(
                values.model,
                data,
                validation_data=held_out,
                export_options=exporting,
                **limits,
                **keywords,
            )
        qmodel = prepare(values.model, data, **keywords)
        held_out.fit_to(qmodel.program.inputs, qmodel.program.batch_size)  # Before any writing.
        if values.finetune_steps:
            from quantize.training.distillation import distill

            distill(qmodel, data, steps=values.finetune_steps)
        print(export(qmodel, values.output, **exporting))
        if values.save_recipe:
            settings.save_recipe(keywords["rules"], values.save_recipe)
        if exporting["input_shapes"] and not values.validation_data and not values.report:
            return  # The samples need not have the file's size.
        comparison = inspection.compare(qmodel, values.output, held_out, layers=bool(values.report))
        kind = "validation" if values.validation_data else "calibration"
        print(f"On {comparison.samples:,} {kind} samples:", *comparison.figures(), sep="\n  ")
        if values.report:
            comparison.save_html(values.report)
        if missed := comparison.misses(**limits):
            raise QuantizeError(f"After fine-tuning, {values.output} misses: {' '.join(missed)}")
