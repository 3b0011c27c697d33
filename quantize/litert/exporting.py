"""`export`: builds a file, measures it against the float model, and writes it."""

from __future__ import annotations

import dataclasses
import os
import pathlib
import warnings
from collections.abc import Mapping
from typing import Any

from graph_transforms.files import PathLike, user_path, write_atomically
from quantize.eager import eager_mode
from quantize.errors import ExportError, ModelError
from quantize.inspection import diagnosis
from quantize.inspection.file_accuracy import is_users_choice, measure_file
from quantize.inspection.timing import Timer
from quantize.litert import c_array as c_source
from quantize.litert.building import BuiltFile, build
from quantize.litert.checking import KernelFault
from quantize.litert.report import ExportReport
from quantize.simulation.model import QuantizedModel

_SOURCE_SUFFIXES = (".pb", ".keras", ".h5", ".hdf5", ".meta", ".index", ".data-", ".npy", ".npz")


@eager_mode()
def export(
    qmodel: QuantizedModel,
    path: PathLike,
    *,
    input_type: Any = None,
    output_type: Any = None,
    batch_size: int | None = 1,
    input_shapes: Any = None,
    labels: Any = None,
    normalization: Any = None,
    max_arena: int | str | None = None,
    stream_frames: int | None = None,
    c_array: PathLike | None = None,
    allow_inaccurate: bool = False,
) -> ExportReport:
    """Writes the model as a `.tflite` file, once LiteRT has run it and it has been measured.

    A `path` that ends in .c, .cc, .cpp, .h or .hpp gets the file as a C array, as `c_array` does.
    docs/reference.md describes the arguments.
    """
    files = [_writable(given) for given in (path, c_array) if given is not None]
    if len({file.resolve() for file in files}) < len(files):
        raise ExportError(f"c_array is {files[0]}, the model's own path. Give it another.")
    if source := next(filter(qmodel.program.origin.is_at, files), None):
        raise ExportError(
            f"{source} is the float model, which export would destroy. Give another name."
        )
    options = {
        "input_type": input_type,
        "output_type": output_type,
        "batch_size": batch_size,
        "input_shapes": input_shapes,
        "labels": labels,
        "normalization": normalization,
        "max_arena": max_arena,
    }
    try:
        built = build(qmodel, **options, stream_frames=stream_frames)
    except KernelFault as fault:
        remedy = diagnosis.way_around(qmodel, fault.layer, options) if fault.layer else ""
        raise ExportError(f"{fault}{remedy}") from None
    report = _judged(qmodel, built, options, allow_inaccurate)
    for file in reversed(files):
        if file is files[0] and file.suffix.lower() not in c_source.SUFFIXES:
            write_atomically(file, built.content)
        else:
            write_atomically(file, c_source.file_text(built, file))
    return dataclasses.replace(report, path=os.fspath(path), timer=Timer(qmodel.program, built))


def _judged(
    qmodel: QuantizedModel, built: BuiltFile, options: Mapping[str, Any], allow_inaccurate: bool
) -> ExportReport:
    """Measures the file. One that is far from float is refused, unless the user answers for it."""
    try:
        accuracy = measure_file(qmodel, built.content)
    except ModelError as error:
        raise ExportError(f"The file fails on a sample, so it was not written. {error}") from None
    if accuracy and accuracy.is_far() and not allow_inaccurate and not is_users_choice(qmodel):
        raise ExportError(diagnosis.refusal(qmodel, built.content, accuracy, options))
    notes = built.report.notes
    if accuracy and (complaint := accuracy.complaint()):
        warning = f"{complaint} `quantize.compare` shows which layers the error comes from."
        warnings.warn(warning, stacklevel=4)
        notes = (f"warning: {warning}", *notes)
    return dataclasses.replace(built.report, accuracy=accuracy, notes=notes)


def _writable(path: PathLike) -> pathlib.Path:
    file = user_path(path)
    if file.is_dir() or os.fspath(path).endswith(os.sep):
        raise ExportError(
            f"{path} is a folder. Give a file's name, such as {file / 'model.tflite'}."
        )
    if file.exists() and file.suffix.lower().startswith(_SOURCE_SUFFIXES):
        raise ExportError(
            f"{path} holds a model or data, which export would destroy. Give another name, such "
            f"as {file.with_suffix('.tflite')}."
        )
    folder = file.resolve().parent
    if not folder.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: the folder {folder} does not exist.")
    # A regular file is replaced through its folder; a pipe or a device is written as it is.
    needed = [file] if file.exists() else []
    needed += [folder] if file.is_file() or not needed else []
    if not all(os.access(place, os.W_OK) for place in needed):
        raise ExportError(f"Cannot write {path}: it or its folder is read-only. Give another path.")
    return file
