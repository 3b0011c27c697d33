"""Brings a model's protos to float32, without devices or annotations that may be stale."""

from __future__ import annotations

import dataclasses
from itertools import filterfalse
from typing import Any

import numpy as np
import tensorflow as tf

from graph_transforms import attributes, signatures
from quantize.sources import custom_ops
from quantize.sources.source import Source

_PLAIN = {
    other.as_datatype_enum: (tf.complex64 if other.is_complex else tf.float32).as_datatype_enum
    for other in (tf.float16, tf.bfloat16, tf.float64, tf.complex128)
}


def make_plain(source: Source) -> Source:
    """Edits the source's graph in place, and returns the source with float32 variables."""
    custom_ops.define(source.graph_def)
    for node in source.graph_def.node:
        _make_node_plain(node)
    for function in filterfalse(signatures.is_opaque, source.graph_def.library.function):
        for field in ("attr", "arg_attr"):
            function.ClearField(field)
        for argument in (*function.signature.input_arg, *function.signature.output_arg):
            argument.ClearField("handle_data")
            if argument.type in _PLAIN:
                argument.type = _PLAIN[argument.type]
        for node in function.node_def:
            _make_node_plain(node)
    variables = {
        name: dataclasses.replace(variable, value=variable.value.astype(np.float32))
        if variable.value.dtype.name in ("float16", "bfloat16", "float64")
        else variable
        for name, variable in source.variables.items()
    }
    return dataclasses.replace(source, variables=variables)


def _make_node_plain(node: Any) -> None:
    node.device = ""
    node.ClearField("experimental_debug_info")
    node.ClearField("experimental_type")
    attrs = node.attr
    for name in list(attrs):
        attr = attrs[name]
        if name.startswith("_"):
            del attrs[name]
        elif attr.type in _PLAIN:
            attr.type = _PLAIN[attr.type]
        elif (kind := attr.WhichOneof("value")) == "list":
            for index, dtype in enumerate(attr.list.type):
                if dtype in _PLAIN:
                    attr.list.type[index] = _PLAIN[dtype]
        elif kind == "tensor" and attr.tensor.dtype in _PLAIN:
            plain = tf.as_dtype(_PLAIN[attr.tensor.dtype]).as_numpy_dtype
            attr.CopyFrom(attributes.encode(attributes.decode(attr).astype(plain)))
