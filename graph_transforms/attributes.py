"""Conversion between AttrValue protos and Python values."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.framework import attr_value_pb2, op_def_pb2
from tensorflow.python.framework import op_def_registry

AttrValue = attr_value_pb2.AttrValue
Shape = tuple[int | None, ...]


def op_def(op: str) -> op_def_pb2.OpDef | None:
    """Returns the registered definition of an op type."""
    return op_def_registry.get(op)


@functools.cache
def default_attrs(op: str) -> dict[str, AttrValue]:
    """Returns the attributes that a node of this op type may leave out."""
    definition = op_def(op)
    declared = definition.attr if definition else ()
    return {a.name: a.default_value for a in declared if a.HasField("default_value")}


def shape_tuple(shape: tf.TensorShape) -> Shape | None:
    """Returns a shape as a tuple, or None where the rank is unknown."""
    return None if shape.rank is None else tuple(shape.as_list())


def _decode_tensor(proto: Any) -> np.ndarray:
    if not proto.tensor_shape.unknown_rank and (content := proto.tensor_content):
        dims = [d.size for d in proto.tensor_shape.dim]
        return np.frombuffer(content, tf.as_dtype(proto.dtype).as_numpy_dtype).reshape(dims)
    return tf.make_ndarray(proto)


_DECODERS: dict[str, Any] = {
    "s": lambda s: s.decode(errors="surrogateescape"),
    "i": int,
    "f": float,
    "b": bool,
    "type": tf.as_dtype,
    "shape": lambda proto: shape_tuple(tf.TensorShape(proto)),
    "tensor": _decode_tensor,
    "func": lambda func: func.name,
    "placeholder": str,
}


def decode(attr: AttrValue) -> Any:
    """Returns str, int, float, bool, DType, shape tuple, array, function name, or a list."""
    kind = attr.WhichOneof("value")
    if kind is None:
        return []
    if kind == "list":
        return [_DECODERS[f.name](item) for f, items in attr.list.ListFields() for item in items]
    return _DECODERS[kind](getattr(attr, kind))


def _field(value: Any) -> tuple[str, Any]:
    if isinstance(value, bool | np.bool_):
        return "b", bool(value)
    if isinstance(value, int | np.integer):
        return "i", int(value)
    if isinstance(value, float | np.floating):
        return "f", float(value)
    if isinstance(value, str):
        return "s", value.encode(errors="surrogateescape")
    if isinstance(value, bytes):
        return "s", value
    if isinstance(value, tf.DType):
        return "type", value.as_datatype_enum
    if isinstance(value, tf.TensorShape):
        return "shape", value.as_proto()
    if isinstance(value, np.ndarray):
        return "tensor", tf.make_tensor_proto(value)
    if isinstance(value, attr_value_pb2.NameAttrList):
        return "func", value
    raise TypeError(f"A {type(value).__name__} cannot be a node attribute.")


def encode(value: Any) -> AttrValue:
    """Returns a value as an AttrValue. Give shapes as `tf.TensorShape`: tuples become lists."""
    if isinstance(value, AttrValue):
        return value
    if isinstance(value, list | tuple):
        fields = [_field(item) for item in value]
        items = {fields[0][0]: [item for _, item in fields]} if fields else {}
        return AttrValue(list=AttrValue.ListValue(**items))
    kind, item = _field(value)
    return AttrValue(**{kind: item})
