"""Programs and plans as JSON, under a format version.

Every record of `ir/schema.py` is one row of a table, and is referred to by its number, so what is
shared in memory is shared in the file. A row leaves out the fields that are at their defaults.
"""

from __future__ import annotations

import base64
import dataclasses
import json
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

from graph_transforms.graph import Graph, GraphDef
from quantize.errors import ModelError
from quantize.ir.migrations import MIGRATIONS
from quantize.ir.ops import Op
from quantize.ir.schema import FORMAT, RECORDS
from quantize.kernels import KERNELS
from quantize.sources.safety import check_ops

_NAMES = {record.python_class: name for name, record in RECORDS.items()}
_DAMAGE = (
    *(ValueError, TypeError, LookupError, AttributeError, SyntaxError, RecursionError),
    *(DecodeError, zlib.error),
)
_UPGRADE = "Upgrade tf-graph-quantize to load it."


def to_config(content: Any) -> dict[str, Any]:
    encoder = _Encoder()
    root = encoder.encode(content)
    # One string, or Keras would walk all of it in search of layers.
    return {"format": FORMAT, "content": json.dumps([encoder.rows, root], separators=(",", ":"))}


def from_config(config: Mapping[str, Any]) -> Any:
    if config.get("format") not in range(1, FORMAT + 1):
        raise ModelError(
            f"The quantized model was saved in format {config.get('format')!r}, but this release "
            f"reads formats up to {FORMAT}. {_UPGRADE}"
        )
    try:
        rows, root = json.loads(config["content"])
        for version in range(config["format"], FORMAT):
            rows, root = MIGRATIONS[version](rows, root)
        return _Decoder(rows).decode(root)
    except ModelError:
        raise
    except _DAMAGE as error:
        raise ModelError(f"The saved quantized model is damaged ({error!r}).") from error


def to_bytes(content: Any) -> bytes:
    """Returns the compact form that weights files and checkpoints carry. It is ASCII."""
    return base64.b64encode(zlib.compress(json.dumps(to_config(content)).encode(), 1))


def from_bytes(data: bytes) -> Any:
    try:
        config = dict(json.loads(zlib.decompress(base64.b64decode(data))))
    except _DAMAGE as error:
        raise ModelError(f"The plan in the file is damaged ({error!r}).") from error
    return from_config(config)


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()


class _Encoder:
    def __init__(self) -> None:
        self.rows: list[Any] = []
        self._numbers: dict[int, int] = {}

    def encode(self, item: Any) -> Any:
        """Returns a JSON scalar, a list for a tuple, or else {kind: parts}."""
        if isinstance(item, np.generic):
            return item.item()
        if item is None or isinstance(item, bool | int | float | str):
            return item
        if isinstance(item, tuple):
            return list(map(self.encode, item))
        if isinstance(item, list):
            return {"list": list(map(self.encode, item))}
        if isinstance(item, Mapping):
            return {"dict": list(map(self.encode, item.items()))}
        if isinstance(item, bytes):
            return {"bytes": _text(item)}
        if isinstance(item, tf.compat.v1.GraphDef):
            return {"graph": _text(item.SerializeToString(deterministic=True))}
        if isinstance(item, tf.DType):
            return {"dtype": item.name}
        if isinstance(item, np.ndarray) and item.dtype != object:
            data = _text(item.tobytes()) if item.any() else None
            return {"array": [item.dtype.str, item.shape, data]}
        if type(item) not in _NAMES:
            raise ModelError(f"The model holds a {type(item).__name__}, which cannot be saved.")
        if id(item) not in self._numbers:
            name, defaults = (
                _NAMES[type(item)],
                {f.name: f.default for f in dataclasses.fields(item)},
            )
            fields = {
                stored: self.encode(value)
                for stored, attribute in RECORDS[name].attributes.items()
                if (value := getattr(item, attribute)) is not defaults[attribute]
            }
            self._numbers[id(item)] = len(self.rows)
            self.rows.append([name, fields])
        return {"row": self._numbers[id(item)]}


class _Decoder:
    def __init__(self, rows: list[Any]) -> None:
        self._rows = rows
        self._objects: dict[int, Any] = {}

    def _row(self, number: int) -> Any:
        if number not in self._objects:
            name, fields = self._rows[number]
            if name not in RECORDS or not fields.keys() <= RECORDS[name].attributes.keys():
                raise ModelError(f"The saved model has a {name} of a newer kind. {_UPGRADE}")
            python_class, attributes = RECORDS[name]
            item = python_class(**{attributes[key]: self.decode(x) for key, x in fields.items()})
            if isinstance(item, Op) and item.kernel not in KERNELS:
                raise ModelError(f"The saved model needs the kernel {item.kernel!r}. {_UPGRADE}")
            self._objects[number] = item
        return self._objects[number]

    def decode(self, item: Any) -> Any:
        if isinstance(item, list):
            return tuple(map(self.decode, item))
        if not isinstance(item, dict):
            return item
        ((kind, parts),) = item.items()
        readers = {
            "row": self._row,
            "list": lambda items: list(map(self.decode, items)),
            "dict": lambda pairs: dict(map(self.decode, pairs)),
            "bytes": base64.b64decode,
            "graph": _graph,
            "dtype": tf.as_dtype,
            "array": _array,
        }
        return readers[kind](parts)


def _graph(text: str) -> GraphDef:
    graph_def = GraphDef.FromString(base64.b64decode(text))
    check_ops(Graph(graph_def), stateful=True)
    return graph_def


def _array(parts: list[Any]) -> np.ndarray:
    dtype, shape, data = parts
    if data is None:
        return np.zeros(shape, dtype)
    return np.frombuffer(base64.b64decode(data), dtype).reshape(shape).copy()
