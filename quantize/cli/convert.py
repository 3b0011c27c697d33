"""Turn a model and some samples into a full-integer .tflite file."""

from __future__ import annotations

import dataclasses
import os
import re
from typing import Any

from absl import flags

from graph_transforms import commands, paths
from quantize import settings, storage
from quantize.cli import options, running
from quantize.errors import DataError, ExportError, ModelError, QuantizeError

USAGE = """
usage: quantize convert --model=model.keras --data=samples.npz --output=model.tflite

Calibrates a model on samples, writes it as a full-integer file, and says how close that is to the
float model. Given a size or an accuracy to reach, it chooses each layer's width.
"""
_AS_FLAGS = (
    "On the command line each argument is a flag of the same name, such as --allow_inaccurate. "
    "Rules go in a JSON file for --recipe."
)
_TYPES = ("float32", "int8", "uint8", "int16")
_PREPARING = (
    *("inputs", "outputs", "input_shapes", "feed", "signature", "effort", "allow_float"),
    *("weight_bits", "activation_bits", "block_size", "per_channel", "target", "recipe", "resume"),
)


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
    flags.DEFINE_string(
        "resume", None, "Saved weights or a checkpoint of the quantized model.", values
    )
    flags.DEFINE_integer(
        "finetune_steps", 0, "Steps of training towards the float model's outputs.", 0, None, values
    )
    options.define_thresholds(values, "Choose widths to meet this limit on")
    flags.DEFINE_string("save_recipe", None, "A JSON file to write the rules to.", values)
    flags.DEFINE_enum("input_type", None, _TYPES, "By default, the simulated integers.", values)
    flags.DEFINE_enum("output_type", None, _TYPES, "By default, the simulated integers.", values)
    flags.DEFINE_integer("batch_size", 1, "The file's batch size; -1 for any.", -1, None, values)
    flags.DEFINE_multi_string(
        "export_shapes",
        None,
        "An input's shape in the file, if not the samples', written as for --input_shapes",
        values,
    )
    flags.DEFINE_string("labels", None, "A text file with a class name on each line.", values)
    flags.DEFINE_list(
        "normalization",
        None,
        "mean,std of the pixels; or a mean for each channel, then their stds.",
        values,
    )
    flags.DEFINE_string(
        "max_arena", None, "The most bytes of tflite-micro's arena, or 'least'.", values
    )
    flags.DEFINE_integer(
        "stream_frames", None, "Frames of the sequence that each call takes.", 1, None, values
    )
    flags.DEFINE_string("c_array", None, "A .h or .c file to write the model to as well.", values)
    flags.DEFINE_bool(
        "allow_inaccurate", False, "Write a file that is far from the float model.", values
    )


def _export_keywords(values: flags.FlagValues) -> dict[str, Any]:
    if values.batch_size == 0:
        raise commands.UsageError("--batch_size must be positive, or -1 for any.")
    numbers = values.normalization
    half, is_odd = divmod(len(numbers or ()), 2)
    if is_odd:
        raise commands.UsageError("--normalization takes as many means as stds, as in 127.5,127.5.")
    if not re.fullmatch("least|[1-9][0-9]*", arena := values.max_arena or "least"):
        raise commands.UsageError(
            f"--max_arena must be a number of bytes or 'least', not {arena!r}."
        )
    return {
        "input_type": values.input_type,
        "output_type": values.output_type,
        "batch_size": None if values.batch_size < 0 else values.batch_size,
        "input_shapes": options.shapes(values, "export_shapes"),
        "labels": values.labels,
        "normalization": numbers and (numbers[:half], numbers[half:]),
        "max_arena": int(arena) if arena.isdigit() else values.max_arena,
    }


def run(values: flags.FlagValues) -> None:
    commands.require(values, "model", "output")
    # A graph with trained ranges, or a saved quantized model, converts without samples.
    if values.finetune_steps or values.report or options.threshold_keywords(values):
        commands.require(values, "data")
    loading, exporting = options.model_keywords(values), _export_keywords(values)
    paths.check_paths(
        values.model,
        read=[
            *options.data_paths(values.data, values.validation_data),
            values.recipe,
            values.labels,
        ],
        write=[values.output, values.c_array, values.report, values.save_recipe],
    )
    images = options.image_keywords(values, values.data, values.validation_data)
    keywords = loading | options.width_keywords(values)
    keywords |= options.given(values, "effort", "allow_float", "max_samples", "resume")
    with running.working_on(values.model):
        from quantize import inspection
        from quantize.data.examples import hold_out
        from quantize.litert.exporting import export
        from quantize.training.distillation import distill

        data = held_out = None
        if values.data:
            data = held_out = options.read_data(values.data, values.max_samples, images)
        if values.validation_data:
            held_out = options.read_data(
                values.validation_data, inspection.MAX_SAMPLES, images, is_even=True
            )
        qmodel = _saved(values) or _prepared(values, data, held_out, keywords)
        if held_out is not None:  # Before any writing.
            samples = held_out.fit_to(qmodel.program.inputs, qmodel.program.batch_size)
            if qmodel.examples is None:  # A saved model has none, and `export` measures on them.
                qmodel.examples = hold_out(samples, "best", bool(qmodel.program.states))
        if values.finetune_steps:
            # Training gains from more samples than calibration needs, so `distill` reads the file.
            is_file = os.path.isfile(os.path.expanduser(values.data))
            source = values.data if is_file and not values["max_samples"].present else data
            print(distill(qmodel, source, steps=values.finetune_steps))
        comparison = None if held_out is None else _compared(values, qmodel, held_out, exporting)
        writing = options.given(values, "c_array", "allow_inaccurate", "stream_frames")
        try:
            report = export(qmodel, values.output, **writing, **exporting)
        except ExportError as error:
            names_keywords = re.search("`prepare` (this|one)|allow_inaccurate", str(error))
            raise ExportError(f"{error}\n{_AS_FLAGS}" if names_keywords else str(error)) from None
        print(report)
        if values.save_recipe:
            settings.save_recipe(qmodel.plan.settings.rules, values.save_recipe)
        if comparison:
            _summarize(
                values, dataclasses.replace(comparison, path=values.output, bytes=report.bytes)
            )


def _saved(values: flags.FlagValues) -> Any:
    """Returns the model if it was saved after `prepare`, or None."""
    qmodel = storage.load(values.model)
    if qmodel and (present := [name for name in _PREPARING if values[name].present]):
        raise commands.UsageError(
            f"{values.model} is quantized already, so --{present[0]} cannot apply. Give the float "
            "model."
        )
    return qmodel


def _prepared(values: flags.FlagValues, data: Any, held_out: Any, keywords: dict[str, Any]) -> Any:
    from quantize.inspection import choose_widths
    from quantize.preparation import prepare

    if limits := options.threshold_keywords(values):
        validation = held_out if values.validation_data else None
        limits |= {"validation_data": validation, "export_options": _export_keywords(values)}
        keywords = keywords | {"rules": choose_widths(values.model, data, **limits, **keywords)}
    try:
        return prepare(values.model, data, **keywords)
    except DataError as error:
        if data is None:
            raise commands.UsageError(f"--data must be given. {error}") from None
        raise


def _compared(values: flags.FlagValues, qmodel: Any, data: Any, exporting: dict[str, Any]) -> Any:
    """Returns the figures for the summary. It comes before any writing, since it may fail."""
    from quantize.inspection import compare
    from quantize.litert.building import build

    limits = options.threshold_keywords(values)
    kept = ["input_type", "output_type"]  # Other shapes would not take the samples.
    kept += ["max_arena"] if values.report and not values.export_shapes else []
    try:
        content = build(qmodel, **{name: exporting[name] for name in kept}).content
        comparison = compare(qmodel, content, data, layers=bool(values.report))
    except (ExportError, ModelError) as error:
        if values.report or limits:
            raise
        if isinstance(error, ModelError):  # `export` meets the other too, and adds a remedy.
            print(f"Not compared with the float model: {error}")
        return None
    comparison.misses(**limits)  # It refuses a limit that the data cannot show.
    return comparison


def _summarize(values: flags.FlagValues, comparison: Any) -> None:
    kind = "validation" if values.validation_data else "calibration"
    print(f"On {comparison.samples:,} {kind} samples:", *comparison.figures(), sep="\n  ")
    if values.report:
        comparison.save_html(values.report)
    if missed := comparison.misses(**options.threshold_keywords(values)):
        raise QuantizeError(f"{values.output} was written, but misses a limit. {' '.join(missed)}")
