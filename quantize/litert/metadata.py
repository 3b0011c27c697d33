"""TFLite metadata: the labels and normalization that MediaPipe Tasks reads from a file."""

from __future__ import annotations

import dataclasses
import io
import os
import re
import struct
import zipfile
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graph_transforms.files import user_path
from quantize.errors import ExportError
from quantize.ir.program import Port, Program
from quantize.litert import flatbuffer, metadata_schema, signatures
from quantize.litert.operators import FileGraph, FileTensor
from quantize.settings import check_choice

ENTRY = "TFLITE_METADATA"
_AXIS_LABELS, _VALUE_LABELS = 2, 3
_COLOR_SPACES = {3: 1, 1: 2}  # By the number of channels.
_FEATURE: dict[str, Any] = {"properties": ("Feature", {})}
_BOXES = {"properties": ("Boxes", {"index": [1, 0, 3, 2], "type": 1})}  # ymin, xmin, ymax, xmax
_PIXELS = np.array([[0], [255]], np.float32)
_FAR_OUTSIDE = 8  # Times the calibrated range.


@dataclasses.dataclass
class Metadata:
    """What a file says about its inputs and outputs, and the files that are packed after it."""

    model: dict[str, Any]
    files: dict[str, bytes]

    @property
    def inputs(self) -> list[dict[str, Any]]:
        return self.model["subgraphs"][0].get("inputs", [])

    @property
    def outputs(self) -> list[dict[str, Any]]:
        return self.model["subgraphs"][0].get("outputs", [])


def describe(program: Program, labels: Any, normalization: Any) -> Metadata | None:
    """Returns the source file's metadata, with these in place of its own; or None for neither."""
    kept = _of_source(program)
    if labels is None and normalization is None:
        return kept
    if program.signatures or program.states:
        raise ExportError("`labels` and `normalization` describe one signature that has no state.")
    metadata = kept or _blank(program)
    if labels is not None:
        by_output = labels if isinstance(labels, Mapping) else {None: labels}
        for name, given in by_output.items():
            _add_labels(metadata, program.outputs, name, _read_labels(given))
    if normalization is not None:
        _add_normalization(metadata, program.inputs, normalization)
    return metadata


def _of_source(program: Program) -> Metadata | None:
    """Returns None for an entry in another format, which is kept as it is."""
    stored = program.origin.metadata.get(ENTRY, b"")
    if stored[4:8] != metadata_schema.IDENTIFIER or program.states:
        return None
    try:
        metadata = Metadata(metadata_schema.decode(stored), dict(program.origin.files))
        counts = len(metadata.inputs), len(metadata.outputs)
    except (ValueError, LookupError, TypeError, struct.error):
        return None
    return metadata if counts == (len(program.inputs), len(program.outputs)) else None


def _blank(program: Program) -> Metadata:
    def described(port: Port) -> dict[str, Any]:
        is_image = port in program.inputs and len(port.shape) == 4
        if space := is_image and _COLOR_SPACES.get(port.shape[-1] or 0):
            return {"name": port.name, "content": {"properties": ("Image", {"color_space": space})}}
        return {"name": port.name, "content": _FEATURE}

    ends = {
        "inputs": [*map(described, program.inputs)],
        "outputs": [*map(described, program.outputs)],
    }
    return Metadata({"subgraphs": [ends], "parser": "1.0.0"}, {})


def _read_labels(given: Any) -> list[str]:
    if isinstance(given, str | os.PathLike):
        try:
            return user_path(given).read_text(encoding="utf-8-sig").rstrip("\n").split("\n")
        except UnicodeDecodeError as error:
            raise ExportError(
                f"{given} is not UTF-8 text with a class name on each line."
            ) from error
    names = list(given) if isinstance(given, Sequence | np.ndarray) else []
    if not names or not all(isinstance(n, str) and not re.search("[\r\n]", n) for n in names):
        raise ExportError(
            "`labels` must be a list of class names, each one line of text, or the path of a file "
            "that has a name on each line."
        )
    return names


def _add_labels(
    metadata: Metadata, ports: Sequence[Port], name: str | None, labels: list[str]
) -> None:
    names = [port.name for port in ports]
    check_choice("A name in labels", name, [None, *names])
    scored = [p for p in ports if name in (None, p.name) and p.shape[-1:] == (len(labels),)]
    if (roles := _detector_roles(ports, name)) is not None:
        for port, tensor in zip(ports, metadata.outputs):
            tensor |= {
                "name": roles[port],
                "content": _BOXES if roles[port] == "location" else _FEATURE,
            }
        chosen, kind = next(port for port in ports if roles[port] == "category"), _VALUE_LABELS
    elif len(scored) == 1:
        chosen, kind = scored[0], _AXIS_LABELS
    else:
        shapes = ", ".join(f"{port.name!r} {list(port.shape)}" for port in ports)
        raise ExportError(
            f"`labels` has {len(labels)} names, and the outputs are {shapes}. Give one name for "
            "each class along an output's last axis, and if several fit, as {output: names}."
        )
    tensor = metadata.outputs[ports.index(chosen)]
    file = "labels.txt" if name is None else f"labels_{ports.index(chosen)}.txt"
    others = [
        f for f in tensor.get("files", ()) if f.get("type") not in (_AXIS_LABELS, _VALUE_LABELS)
    ]
    tensor["files"] = [{"name": file, "type": kind}, *others]
    metadata.files[file] = "".join(f"{label}\n" for label in labels).encode()


def _detector_roles(ports: Sequence[Port], classes: str | None) -> dict[Port, str] | None:
    """Names the four outputs of a detector as MediaPipe expects. Classes come before scores,
    unless their names say otherwise."""
    ranked = sorted(ports, key=lambda port: len(port.shape))
    if [len(port.shape) for port in ranked] != [1, 2, 2, 3] or ranked[3].shape[2] != 4:
        return None

    def is_classes(port: Port) -> tuple[bool, bool, bool]:
        name = port.name.lower()
        return (
            port.name == classes,
            not re.search("score|conf", name),
            bool(re.search("class|categ|label", name)),
        )

    ranked[1:3] = sorted(ranked[1:3], key=is_classes, reverse=True)
    return dict(zip(ranked, ("number of detections", "category", "score", "location")))


def _add_normalization(metadata: Metadata, ports: Sequence[Port], normalization: Any) -> None:
    real = [port for port in ports if port.dtype in ("float32", "uint8")]
    if len(images := [port for port in real if len(port.shape) == 4] or real) != 1:
        raise ExportError(
            "`normalization` describes the one image input, and the model has none or several."
        )
    channels = images[0].shape[-1] if images[0].shape else 1
    try:
        mean, std = np.broadcast_arrays(*(np.array(x, np.float32, ndmin=1) for x in normalization))
        is_valid = (
            mean.shape in ((1,), (channels,)) and np.isfinite([mean, std]).all() and std.all()
        )
    except (TypeError, ValueError):
        is_valid = False
    if not is_valid:
        raise ExportError(
            f"`normalization` is {normalization!r}, but must be (mean, std), such that the model "
            f"takes (pixel - mean) / std. Each is a number or {channels} of them, and no std is 0."
        )
    tensor = metadata.inputs[ports.index(images[0])]
    others = [unit for unit in tensor.get("units", ()) if not _normalization_in([unit])]
    tensor["units"] = [{"options": ("Normalization", {"mean": mean, "std": std})}, *others]


def _normalization_in(units: Sequence[Mapping[str, Any]]) -> tuple[np.ndarray, np.ndarray] | None:
    options = dict(unit["options"] for unit in units if "options" in unit).get("Normalization", {})
    return (options["mean"], options["std"]) if options.keys() >= {"mean", "std"} else None


def _attach(metadata: Metadata, graph: FileGraph) -> None:
    """Puts metadata into a graph that has its inputs and outputs."""
    for described, outer in zip(metadata.inputs, graph.inputs):
        reader = next((op for op in graph.operators if outer in op.inputs), None)
        inner = reader.outputs[0] if reader and reader.code == "QUANTIZE" else outer
        is_image = described.get("content", {}).get("properties", [""])[0] == "Image"
        normalization = _normalization_in(described.get("units", ()))
        if is_image and normalization is None:
            graph.notes.append(f"MediaPipe Tasks also needs the `normalization` of {outer.name!r}.")
        elif is_image and normalization and inner.is_quantized:
            graph.notes += _check_range(outer.name, inner, *normalization)
            if outer.dtype == "uint8" and inner is not outer:
                _take_pixels(outer, *normalization)
    graph.metadata[ENTRY] = metadata_schema.encode(metadata.model)


def _check_range(name: str, tensor: FileTensor, mean: np.ndarray, std: np.ndarray) -> list[str]:
    limits = np.iinfo(tensor.dtype)
    low, high = tensor.decode(np.array([limits.min, limits.max]))
    pixels = (_PIXELS - mean) / std
    if 1 / _FAR_OUTSIDE < np.ptp(pixels) / (high - low) < _FAR_OUTSIDE:
        return []
    return [
        f"warning: `normalization` takes pixels from 0 and 255 to {pixels.min():.4g} and "
        f"{pixels.max():.4g}, but {name!r} was calibrated from {low:.4g} to {high:.4g}."
    ]


def _take_pixels(tensor: FileTensor, mean: np.ndarray, std: np.ndarray) -> None:
    """MediaPipe does not normalize a uint8 input, so its scale and zero point must."""
    if np.ptp(mean) or np.ptp(std) or not (0 <= mean[0] <= 255 and std[0] > 0):
        raise ExportError(
            "A uint8 input takes raw pixels, which one scale and zero point cannot normalize by "
            f"mean {mean.tolist()} and std {std.tolist()}. Use input_type='float32'."
        )
    tensor.scale, tensor.zero_point = 1 / std[:1], round(float(mean[0]))


def _with_files(content: bytes, files: Mapping[str, bytes]) -> bytes:
    """Returns a model with files packed after it, as an uncompressed zip archive."""
    if not files:
        return content
    buffer = io.BytesIO(content)
    with zipfile.ZipFile(buffer, "a") as archive:
        for name, stored in files.items():
            archive.writestr(zipfile.ZipInfo(name), stored)  # With a fixed date.
    return buffer.getvalue()


def encode(graph: FileGraph, program: Program, metadata: Metadata | None) -> bytes:
    """Returns a file with all that describes it, its source's names too."""
    origin = program.origin
    graph.metadata = {**origin.metadata, **graph.metadata}
    if metadata:
        _attach(metadata, graph)
    if program.signatures:
        parts = signatures.split(graph, program)
    else:
        parts = {origin.signature or flatbuffer.SIGNATURE: graph}
        ports = (*graph.inputs[: len(program.inputs)], *graph.outputs)
        for tensor, name in zip(ports, origin.tensor_names):
            tensor.alias = name
    files = metadata.files if metadata else origin.files
    return _with_files(flatbuffer.encode(graph, parts), files)
