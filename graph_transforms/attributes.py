"""Conversion between AttrValue protos and Python values."""

from __future__ import annotations

import functools
import math
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from graph_transforms.errors import GraphError
from graph_transforms.files import MAX_PROTO_BYTES
from graph_transforms.tf_internals import op_def as op_def

AttrValue: TypeAlias = tf.compat.v1.AttrValue
Shape = tuple[int | None, ...]

PLACEHOLDERS = frozenset({"Placeholder", "PlaceholderV2", "PlaceholderWithDefault"})
PYTHON_OPS = frozenset({"PyFunc", "PyFuncStateless", "EagerPyFunc"})
_FILE_OPS = frozenset({"ReadFile", "WriteFile", "MatchingFiles", "ImmutableConst"})


@functools.cache
def is_stateless(op: str) -> bool:
    """Says whether an op type is registered, and its outputs depend on its inputs alone."""
    definition = op_def(op)
    if definition is None or definition.is_stateful:
        return False
    if op in PLACEHOLDERS or op in PYTHON_OPS or op in _FILE_OPS:
        return False
    return not any(arg.is_ref for arg in (*definition.input_arg, *definition.output_arg))


@functools.cache
def function_attrs(op: str) -> tuple[str, ...]:
    """Returns the names of the attributes through which an op type calls functions."""
    definition = op_def(op)
    return tuple(a.name for a in (definition.attr if definition else ()) if "func" in a.type)


@functools.cache
def default_attrs(op: str) -> dict[str, AttrValue]:
    """Returns the attributes that a node of this op type may leave out."""
    definition = op_def(op)
    declared = definition.attr if definition else ()
    return {a.name: a.default_value for a in declared if a.HasField("default_value")}


def shape_tuple(shape: tf.TensorShape) -> Shape | None:
    """Returns a shape as a tuple, or None where the rank is unknown."""
    return None if shape.rank is None else tuple(shape.as_list())


_dtype = functools.cache(tf.as_dtype)


def dtype_of(array: np.ndarray) -> tf.DType:
    return tf.string if array.dtype.kind in "OSU" else _dtype(array.dtype)


def write_tensor(array: np.ndarray, proto: Any) -> None:
    """Stores an array in a TensorProto, with as few copies as the format allows."""
    if array.size > 1 and array.dtype.kind in "fiu" and array.itemsize != 2:
        proto.Clear()
        proto.dtype = dtype_of(array).as_datatype_enum
        for size in array.shape:
            proto.tensor_shape.dim.add(size=size)
        proto.tensor_content = array.tobytes()
    else:
        proto.CopyFrom(tf.make_tensor_proto(array, dtype_of(array)))


def is_abridged(tensor: Any) -> bool:
    """Says whether a TensorProto leaves it to the reader to repeat its last number."""
    return tensor.ByteSize() < math.prod(dim.size for dim in tensor.tensor_shape.dim)


def _decode_tensor(proto: Any) -> np.ndarray:
    dtype, dims = _dtype(proto.dtype), [d.size for d in proto.tensor_shape.dim]
    if dtype is not tf.string and (content := proto.tensor_content):
        return np.frombuffer(content, dtype.as_numpy_dtype).reshape(dims)
    if math.prod(dims) * np.dtype(dtype.as_numpy_dtype).itemsize > MAX_PROTO_BYTES:
        raise ValueError(f"a constant of shape {dims} is over the 2 GB limit")
    return tf.make_ndarray(proto)


_DECODERS: dict[str, Any] = {
    "s": lambda s: s.decode(errors="surrogateescape"),
    "i": int,
    "f": float,
    "b": bool,
    "type": _dtype,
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
    try:
        if kind == "list":
            return [_DECODERS[f.name](x) for f, items in attr.list.ListFields() for x in items]
        return _DECODERS[kind](getattr(attr, kind))
    except (TypeError, ValueError) as error:
        raise GraphError(
            f"The attribute cannot be read ({error}). Export the graph again."
        ) from None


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
        return "tensor", tf.make_tensor_proto(value, dtype_of(value))
    if isinstance(value, tf.compat.v1.NameAttrList):
        return "func", value
    raise TypeError(f"A {type(value).__name__} cannot be a node attribute.")


def encode(value: Any) -> AttrValue:
    """Returns a value as an AttrValue. Give shapes as `tf.TensorShape`: tuples become lists."""
    if isinstance(value, AttrValue):  # type: ignore[misc]
        return value
    if isinstance(value, list | tuple):
        fields = [_field(item) for item in value]
        items = {fields[0][0]: [item for _, item in fields]} if fields else {}
        return AttrValue(list=AttrValue.ListValue(**items))
    kind, item = _field(value)
    return AttrValue(**{kind: item})
