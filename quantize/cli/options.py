"""The flags that commands share, and the keywords that they stand for."""

from __future__ import annotations

import json
import math
import os
from typing import Any

from absl import flags

from graph_transforms.commands import UsageError
from graph_transforms.files import user_path
from graph_transforms.recipes import parse_shape
from quantize import settings


def define_model(values: flags.FlagValues) -> None:
    flags.DEFINE_string(
        "model",
        None,
        "A .keras or .h5 file, a SavedModel, a binary or text GraphDef, or a TF1 checkpoint.",
        values,
    )
    flags.DEFINE_list("inputs", None, "The nodes, tensors or layers to start at.", values)
    flags.DEFINE_list("outputs", None, "The nodes, tensors or layers to end at.", values)
    flags.DEFINE_multi_string(
        "input_shapes",
        None,
        "An input's full shape, as 1,49,10 or NAME=1,49,10, with -1 for a size that varies",
        values,
    )
    flags.DEFINE_multi_string(
        "feed", None, "A placeholder's fixed value, as keep_prob=1 or is_training=false", values
    )
    flags.DEFINE_list("signature", None, "The SavedModel's signature, or several.", values)


def model_keywords(values: flags.FlagValues) -> dict[str, Any]:
    return {
        "inputs": values.inputs,
        "outputs": values.outputs,
        "input_shapes": shapes(values, "input_shapes"),
        "feeds": dict(map(_feed, values.feed or ())),
        "signature": values.signature[0] if len(values.signature or ()) == 1 else values.signature,
    }


def define_widths(values: flags.FlagValues) -> None:
    flags.DEFINE_integer("weight_bits", 8, "From 2 to 8, or 16 for float16.", flag_values=values)
    widths = (*settings.WEIGHT_BITS, settings.FLOAT16_WEIGHTS)
    flags.register_validator("weight_bits", widths.__contains__, "Give 2 to 8, or 16.", values)
    choices = list(map(str, (*settings.ACTIVATION_BITS, *settings.FLOAT_ACTIVATIONS)))
    text = "The width of activations; dynamic scales them at run time, and float is weight-only."
    flags.DEFINE_enum("activation_bits", "8", choices, text, values)
    text = "Give 4-bit weights a scale for each block of this many inputs."
    flags.DEFINE_integer("block_size", None, text, flag_values=values)
    flags.DEFINE_bool(
        "per_channel", True, "Give each channel of weights a scale; or --noper_channel.", values
    )
    flags.DEFINE_enum("target", "litert", list(settings.TARGETS), "What will run the file.", values)
    flags.DEFINE_string("recipe", None, "A JSON file with rules for single layers.", values)


def width_keywords(values: flags.FlagValues) -> dict[str, Any]:
    bits = values.activation_bits
    return {
        "weight_bits": values.weight_bits,
        "activation_bits": int(bits) if bits.isdigit() else bits,
        "block_size": values.block_size,
        "per_channel": values.per_channel,
        "target": values.target,
        "rules": settings.load_recipe(values.recipe) if values.recipe else (),
    }


def define_data(values: flags.FlagValues, max_samples: int) -> None:
    flags.DEFINE_string(
        "data",
        None,
        "An .npy file; an .npz file with `x` (or each input's name) and perhaps the labels `y`; "
        "a .csv file; or a folder of images, perhaps with a subfolder for each class. For several "
        "signatures, NAME=PATH,NAME=PATH.",
        values,
    )
    flags.DEFINE_integer(
        "max_samples", max_samples, "How many samples to use, by a seeded choice.", 1, None, values
    )
    flags.DEFINE_list(
        "image_size", None, "For a folder: stretch images to HEIGHT,WIDTH,CHANNELS.", values
    )
    flags.DEFINE_list(
        "image_range",
        None,
        "For a folder: the values of BLACK,WHITE that the model takes, as 0,255 or -1,1.",
        values,
    )


def image_keywords(values: flags.FlagValues, *paths: str | None) -> dict[str, Any]:
    """Returns how to read the folders among `paths`. No scaling is safe to assume."""
    folders = [path for path in data_paths(*paths) if os.path.isdir(os.path.expanduser(path))]
    if not folders:
        if values.image_size or values.image_range:
            raise UsageError("--image_size and --image_range apply to a folder of images only.")
        return {}
    try:
        height, width, channels = map(int, values.image_size)
        black, white = map(float, values.image_range)
    except (TypeError, ValueError):
        raise UsageError(
            f"{folders[0]} is a folder, so say how the model takes images: "
            "--image_size=HEIGHT,WIDTH,CHANNELS and --image_range=BLACK,WHITE, such as "
            "--image_size=96,96,3 --image_range=0,1."
        ) from None
    return {"size": (height, width), "channels": channels, "scale_to": (black, white)}


def _by_signature(path: str) -> dict[str, str]:
    """Reads NAME=PATH,NAME=PATH. Returns nothing for the path of one file or folder."""
    parts = [part.partition("=") for part in path.split(",")]
    is_named = all(name and file for name, _, file in parts) and not user_path(path).exists()
    return {name: file for name, _, file in parts} if is_named else {}


def data_paths(*given: str | None) -> list[str]:
    return [file for path in given if path for file in _by_signature(path).values() or [path]]


def read_data(path: str, max_samples: int, images: dict[str, Any], is_even: bool = False) -> Any:
    """`is_even` draws samples to measure on, with no preference for extreme ones."""
    from quantize import data

    def opened(file: str) -> Any:
        if not (source := user_path(file)).is_dir():
            return source
        x, labels = data.read_images(source, max_samples=max_samples, **images)
        return x if labels is None else (x, labels)

    named = {name: opened(file) for name, file in _by_signature(path).items()}
    return data.collect(named or opened(path), max_samples, keeps_extremes=not is_even)


def define_thresholds(values: flags.FlagValues, purpose: str) -> None:
    flags.DEFINE_integer("max_bytes", None, f"{purpose} the file's size.", 1, None, values)
    flags.DEFINE_float(
        "max_changed", None, f"{purpose} the share of changed predictions, as 0.01.", 0, 1, values
    )
    flags.DEFINE_float(
        "min_accuracy", None, f"{purpose} top-1 accuracy, as 0.9. It needs labels.", 0, 1, values
    )
    flags.DEFINE_float(
        "min_sqnr", None, f"{purpose} the outputs' SQNR, in decibels.", flag_values=values
    )


def given(values: flags.FlagValues, *names: str) -> dict[str, Any]:
    """Returns those of the named flags that have a value."""
    return {name: values[name].value for name in names if values[name].value is not None}


def threshold_keywords(values: flags.FlagValues) -> dict[str, Any]:
    limits = given(values, "max_bytes", "max_changed", "min_accuracy", "min_sqnr")
    for name, limit in limits.items():
        if isinstance(limit, float) and math.isnan(limit):  # No figure would ever miss it.
            raise UsageError(f"--{name} must be a number.")
    return limits


def shapes(values: flags.FlagValues, flag: str) -> Any:
    """Returns a flag's shapes as a list, or by name."""
    parts = [text.rpartition("=") for text in values[flag].value or ()]
    names = [name for name, _, _ in parts]
    try:
        found = [_shape(text) for _, _, text in parts]
    except ValueError:
        raise UsageError(f"Write --{flag} as 1,49,10 or NAME=1,49,10, once an input.") from None
    if any(names) and not all(names):
        raise UsageError(f"Name the input in every --{flag}, or in none.")
    return dict(zip(names, found)) if any(names) else found or None


def _shape(text: str) -> tuple[int | None, ...]:
    shape = parse_shape(text.strip("[]() ").removesuffix(","))  # Also as Python prints one.
    if 0 in shape:
        raise ValueError(shape)
    return shape


def _feed(text: str) -> tuple[str, Any]:
    name, _, value = text.rpartition("=")
    try:
        if name:
            return name, json.loads(value.lower())
    except (ValueError, RecursionError):
        pass
    raise UsageError(
        f"--feed={text} must be NAME=VALUE, where VALUE is a number, true, false or a list in "
        "brackets."
    )
