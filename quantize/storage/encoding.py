"""Programs and plans as JSON, under a format version.

Every dataclass is one row of a table, and is referred to by its number, so what is shared in
memory is shared in the file. A row leaves out the fields that are at their defaults.
"""

from __future__ import annotations

import base64
import dataclasses
import importlib
import json
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

from graph_transforms.graph import Graph, GraphDef
from quantize.errors import ModelError
from quantize.ir.ops import Op
from quantize.kernels import KERNELS
from quantize.sources.safety import check_ops

FORMAT = 1
# A file can name the dataclasses of these modules and packages, and nothing else.
_HOMES = (
    "quantize.ir",
    "quantize.settings",
    "quantize.simulation.schedule",
)
_UPGRADE = "Upgrade tf-graph-quantize to load it."


def to_config(content: Any) -> dict[str, Any]:
    encoder = _Encoder()
    root = encoder.encode(content)
    # One string, or Keras would walk all of it in search of layers.
    return {"format": FORMAT, "content": json.dumps([encoder.rows, root], separators=(",", ":"))}


def from_config(config: Mapping[str, Any]) -> Any:
    if config.get("format") != FORMAT:
        raise ModelError(
            f"The quantized model was saved in format {config.get('format')!r}, but this release "
            f"reads format {FORMAT}. {_UPGRADE}"
        )
    try:
        rows, root = json.loads(config["content"])
        return _Decoder(rows).decode(root)
    except ModelError:
        raise
    except (ValueError, TypeError, LookupError, SyntaxError, DecodeError, RecursionError) as error:
        raise ModelError(f"The saved quantized model is damaged ({error!r}).") from error


def _classes() -> dict[str, Any]:
    for home in _HOMES:
        importlib.import_module(home)
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(_HOMES)]
    return {
        item.__name__: item
        for module in modules
        for item in vars(module).values()
        if isinstance(item, type)
        and dataclasses.is_dataclass(item)
        and item.__module__ == module.__name__
    }


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()


class _Encoder:
    def __init__(self) -> None:
        self.rows: list[Any] = []
        self._numbers: dict[int, int] = {}
        self._classes = _classes()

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
        if self._classes.get(type(item).__name__) is not type(item):
            raise ModelError(f"The model holds a {type(item).__name__}, which cannot be saved.")
        if id(item) not in self._numbers:
            fields = {
                field.name: self.encode(value)
                for field in dataclasses.fields(item)
                if (value := getattr(item, field.name)) is not field.default
            }
            self._numbers[id(item)] = len(self.rows)
            self.rows.append([type(item).__name__, fields])
        return {"row": self._numbers[id(item)]}


class _Decoder:
    def __init__(self, rows: list[Any]) -> None:
        self._objects: list[Any] = []
        classes = _classes()
        for name, fields in rows:
            known = {f.name for f in dataclasses.fields(classes[name])} if name in classes else None
            if known is None or not known.issuperset(fields):
                raise ModelError(f"The saved model has a {name} of a newer kind. {_UPGRADE}")
            item = classes[name](**{key: self.decode(value) for key, value in fields.items()})
            if isinstance(item, Op) and item.kernel not in KERNELS:
                raise ModelError(f"The saved model needs the kernel {item.kernel!r}. {_UPGRADE}")
            self._objects.append(item)

    def decode(self, item: Any) -> Any:
        if isinstance(item, list):
            return tuple(map(self.decode, item))
        if not isinstance(item, dict):
            return item
        ((kind, parts),) = item.items()
        readers = {
            "row": self._objects.__getitem__,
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
