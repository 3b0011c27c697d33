"""Decodes a `.tflite` file, whichever tool wrote it, into the classes that the writer encodes."""

from __future__ import annotations

import dataclasses
import os
import re
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from graph_transforms.files import user_path
from quantize.errors import ModelError
from quantize.litert.operators import ABSENT, FileGraph, FileTensor, Operator

_IDENTIFIER = b"TFL3"
_CALLS = re.compile(r"(\w+)_subgraph_index")


def _names(enum: type) -> dict[int, str]:
    return {code: name for name, code in vars(enum).items() if name.isupper()}


_OPERATORS = _names(schema.BuiltinOperator)
_TYPES = {code: name.lower() for code, name in _names(schema.TensorType).items()}
_ENUMS = {
    "padding": _names(schema.Padding),
    "mode": _names(schema.MirrorPadMode),
    "fused_activation_function": _names(schema.ActivationFunctionType),
    **dict.fromkeys(("output_type", "out_type"), _TYPES),
}


@dataclasses.dataclass(frozen=True)
class Signature:
    """An entry point, with its tensors by the names that callers use, in the graph's order."""

    graph: FileGraph
    inputs: dict[str, FileTensor]
    outputs: dict[str, FileTensor]


def is_tflite(model: Any) -> bool:
    if not isinstance(model, str | os.PathLike):
        return isinstance(model, bytes | bytearray)
    path = user_path(model)
    if path.suffix == ".tflite" or not path.is_file():
        return path.suffix == ".tflite"
    with path.open("rb") as file:
        return file.read(8)[4:] == _IDENTIFIER


class DecodedFile:
    """A file's graphs. A constant's `data` is its bytes as they are stored."""

    def __init__(
        self, source: str | os.PathLike[str] | bytes, edit: Callable[[bytes], bytes] = bytes
    ) -> None:
        """Takes a path, or a file's content. What `edit` makes of that is decoded."""
        if isinstance(source, bytes | bytearray):
            self.path, self.content = "<content>", bytes(source)
        elif not isinstance(source, str | os.PathLike):
            raise ModelError(
                f"A {type(source).__name__} is not a .tflite file. Give the path that "
                "`quantize.export` wrote, or the file's content."
            )
        else:
            self.path = os.fspath(source)
            self.content = user_path(source).read_bytes()
        try:
            if self.content[4:8] != _IDENTIFIER:
                raise ValueError("no identifier")
            self.runnable = edit(self.content)
            self._decode(schema.ModelT.InitFromPackedBuf(self.runnable, 0))
        except (ValueError, LookupError, TypeError, OverflowError, struct.error) as error:
            raise ModelError(
                f"{self.path} is not a .tflite file: it is truncated, damaged or of another "
                "format. Export or download it again."
            ) from error

    def _decode(self, model: Any) -> None:
        # Each graph's tensors, by their indices in the file.
        self.indexed = [
            [self._tensor(model, t) for t in _listed(g.tensors)] for g in model.subgraphs
        ]
        self.graphs = [
            FileGraph([], _picked(tensors, table.inputs), _picked(tensors, table.outputs))
            for table, tensors in zip(model.subgraphs, self.indexed)
        ]
        for graph, table, tensors in zip(self.graphs, model.subgraphs, self.indexed):
            graph.operators = [
                self._operator(model, op, tensors) for op in _listed(table.operators)
            ]
        self.metadata = {
            _text(entry.name): bytes(self._stored(model.buffers[entry.buffer]))
            for entry in _listed(model.metadata)
        }
        self.signatures = {
            _text(table.signatureKey): self._signature(table.subgraphIndex, table)
            for table in _listed(model.signatureDefs)
        }
        # An older file has no signatures, and its tensors' own names serve.
        on_first = (s for s in self.signatures.values() if s.graph is self.graphs[0])
        self.main = next(on_first, None) or self._signature(0, schema.SignatureDefT())

    def first_quantized(self) -> FileTensor | None:
        """Returns None for a float file."""
        tensors = (x for indexed in self.indexed for x in indexed)
        return next((x for x in tensors if x.is_quantized and "int" in x.dtype), None)

    def _signature(self, index: int, table: Any) -> Signature:
        def named(tensors: list[FileTensor], entries: Any) -> dict[str, FileTensor]:
            pairs = [(_text(e.name), self.indexed[index][e.tensorIndex]) for e in _listed(entries)]
            found: dict[str, FileTensor] = {}
            for place, tensor in enumerate(tensors):
                name = next((n for n, t in pairs if t is tensor and n not in found), tensor.name)
                found[f"{name}_{place}" if name in found or not name else name] = tensor
            return found

        graph = self.graphs[index]
        return Signature(
            graph, named(graph.inputs, table.inputs), named(graph.outputs, table.outputs)
        )

    def _stored(self, buffer: Any) -> np.ndarray:
        if buffer.offset > 1:  # After the flatbuffer.
            return np.frombuffer(self.runnable, np.uint8, buffer.size, buffer.offset)
        return np.asarray(() if buffer.data is None else buffer.data, np.uint8)

    def _tensor(self, model: Any, table: Any) -> FileTensor:
        shape = tuple(map(int, _listed(table.shape)))
        tensor = FileTensor(_text(table.name), shape, _TYPES[table.type], table=table)
        tensor.open_axes = tuple(i for i, n in enumerate(_listed(table.shapeSignature)) if n < 0)
        if table.quantization and _listed(table.quantization.scale):
            tensor.scale = np.asarray(table.quantization.scale, np.float32)
            tensor.zero_point = int([*_listed(table.quantization.zeroPoint), 0][0])
        if (data := self._stored(model.buffers[table.buffer])).size:
            tensor.data = data
        return tensor

    def _operator(self, model: Any, table: Any, tensors: Sequence[FileTensor]) -> Operator:
        code = model.operatorCodes[table.opcodeIndex]
        number = max(code.builtinCode, code.deprecatedBuiltinCode)
        attrs = attrs_of(table.builtinOptions or table.builtinOptions2)
        activation = attrs.pop("fused_activation_function", "NONE")
        calls = {m[1]: attrs.pop(key) for key in list(attrs) if (m := _CALLS.fullmatch(key))}
        return Operator(
            _text(code.customCode) or _OPERATORS.get(number, f"OPERATOR_{number}"),
            _picked(tensors, table.inputs),
            _picked(tensors, table.outputs),
            attrs,
            None if activation == "NONE" else activation,
            (code, table),
            {role: self.graphs[index] for role, index in calls.items()},
        )


def attrs_of(options: Any) -> dict[str, Any]:
    """Returns the fields of an options table as the attrs of an op."""
    attrs = {}
    for field, value in vars(options).items() if options else ():
        key = re.sub("[A-Z]", lambda match: f"_{match[0].lower()}", field)
        plain = value.tolist() if isinstance(value, np.ndarray) else value
        attrs[key] = _ENUMS[key][value] if key in _ENUMS and isinstance(value, int) else plain
    return attrs


def _picked(tensors: Sequence[FileTensor], indices: Any) -> list[FileTensor]:
    return [tensors[i] if i >= 0 else ABSENT for i in _listed(indices)]


def _text(name: bytes | None) -> str:
    return (name or b"").decode(errors="replace")


def _listed(vector: Any) -> list[Any]:
    return [] if vector is None else list(vector)
