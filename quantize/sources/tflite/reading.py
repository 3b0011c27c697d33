"""Traces one signature of a float file, between the tensors that were asked for."""

from __future__ import annotations

import contextlib
import hashlib
import io
import os
import zipfile
import zlib
from collections.abc import Mapping, Sequence

import tensorflow as tf

from graph_transforms.errors import suggestion
from quantize.errors import ModelError
from quantize.ir.program import Origin
from quantize.litert import metadata
from quantize.litert.decoding import DecodedFile
from quantize.litert.operators import FileGraph, FileTensor
from quantize.sources.source import Request, Source
from quantize.sources.tflite import idioms, loops, transposes, windows
from quantize.sources.tflite.constants import unpack_constants
from quantize.sources.tflite.translation import Translator, layer_name, needed
from quantize.sources.tracing import Tracer

# These undo what exporters do to a model, so that it is lowered as its source would be.
_REWRITES = (
    idioms.inline_composites,
    idioms.restore_norms,
    transposes.cancel,
    windows.restore,
    loops.restore_lists,
)

# Metadata entries that describe the source's operators, tensors or buffers.
_OUTDATED = (
    *("min_runtime_version", "CONVERSION_METADATA", "reduced_precision_support", "debug_metadata"),
    *("OfflineMemoryAllocation", "keep_stablehlo_constant", "model_control_dependencies"),
    "buffer_location",
)


def default_signatures(file: DecodedFile, request: Request) -> list[str] | None:
    """Returns all of a file's signatures if it has several, so that none is lost in silence."""
    if len(names := list(file.signatures)) < 2:
        return None
    specs = request.data_specs
    if specs is not None and not (isinstance(specs, Mapping) and specs.keys() == set(names)):
        raise ModelError(
            f"The file has the signatures {names}. Give the data as a dict with samples for each, "
            "or name those to keep in `signature`."
        )
    return names


def origin(file: DecodedFile, request: Request) -> Origin:
    """Returns the names and metadata that stay true of the part that was asked for."""
    entries = {name: stored for name, stored in file.metadata.items() if name not in _OUTDATED}
    key = request.signature or next(iter(file.signatures), "")
    signature = file.signatures.get(key, file.main)
    names = tuple(x.name for x in (*signature.inputs.values(), *signature.outputs.values()))
    files = {}
    if request.inputs or request.outputs or request.feeds:
        names = ()
        entries.pop(metadata.ENTRY, None)
    else:
        unpacked = contextlib.suppress(zipfile.BadZipFile, zlib.error, ValueError, RuntimeError)
        with unpacked, zipfile.ZipFile(io.BytesIO(file.content)) as archive:
            files = {name: archive.read(name) for name in archive.namelist()}
    return Origin(hashlib.sha256(file.content).hexdigest(), key, names, entries, files)


def read(model: str | os.PathLike[str] | bytes, request: Request) -> Source:
    file = DecodedFile(model)
    _refuse_quantized(file)
    if request.signature not in (None, *file.signatures):
        hint = suggestion(request.signature or "", file.signatures)
        raise ModelError(
            f"There is no signature {request.signature!r} among {list(file.signatures)}.{hint}"
        )
    signature = file.signatures.get(request.signature or "", file.main)
    graph, known = signature.graph, {**signature.outputs, **signature.inputs}
    inputs = _find(graph, request.inputs, known) or signature.inputs
    inputs |= _find(graph, list(request.feeds), known)
    outputs = _find(graph, request.outputs, known) or signature.outputs
    graph.inputs, graph.outputs = list(inputs.values()), list(outputs.values())
    translator = Translator()
    try:
        for subgraph in graph.subgraphs:
            unpack_constants(subgraph)
        specs = [tf.TensorSpec(x.signature, x.dtype) for x in graph.inputs]
        for rewrite in _REWRITES:
            graph.operators = rewrite(graph)
            graph.operators = needed(graph.operators, graph.inputs, graph.outputs)
    except (ValueError, LookupError, TypeError, MemoryError) as error:
        raise ModelError(
            f"{file.path} is damaged: its tensors do not fit their shapes, types or operators "
            f"({error}). Export or download it again."
        ) from error
    translator.initialize(graph)

    def call(given: Sequence[tf.Tensor], training: bool) -> tuple[object, Sequence[object]]:
        results = translator.run(graph, tf.nest.flatten(given))
        return results if len(results) > 1 else results[0], ()

    tracer = Tracer(call, specs if len(specs) != 1 else specs[0], list(inputs), list(outputs))
    return tracer.source(has_training_mode=False)


def _refuse_quantized(file: DecodedFile) -> None:
    if tensor := file.first_quantized():
        raise ModelError(
            f"{file.path} is an already quantized .tflite file: {layer_name(tensor)!r} is "
            f"{tensor.dtype}. Give the float32 or float16 file, or the model that it was "
            "converted from. `inspect` and `compare` take a quantized file as it is."
        )


def _find(
    graph: FileGraph, names: Sequence[str], ends: Mapping[str, FileTensor]
) -> dict[str, FileTensor]:
    """Returns tensors by their names in the signature or the file, or as the last of a layer."""
    tensors = [*graph.inputs, *(y for op in graph.operators for y in op.outputs)]
    known = {name: x for x in tensors for name in (layer_name(x), x.name)} | dict(ends)
    found = {}
    for name in names:
        inside = (x for x in reversed(tensors) if f"/{name}/" in f"/{layer_name(x)}/")
        if (tensor := known.get(name) or next(inside, None)) is None:
            raise ModelError(f"The file has no tensor or layer {name!r}.{suggestion(name, known)}")
        found[name] = tensor
    return found
