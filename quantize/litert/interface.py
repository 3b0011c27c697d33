"""Gives the file its inputs and outputs: their declared names, and the types that were asked for."""

from __future__ import annotations

from collections.abc import Sequence

from quantize.errors import ExportError
from quantize.litert.operators import FileGraph, FileTensor, Operator
from quantize.litert.tidying import reshape

TYPES = (None, "float32", "int8", "uint8", "int16")


def _outer(inner: FileTensor, name: str, dtype: str | None) -> FileTensor | None:
    """Returns the tensor that the caller sees in place of `inner`, if it must be another."""
    if dtype in (None, inner.dtype) or inner.dtype not in ("int8", "int16"):
        return None
    if dtype == "float32":
        return FileTensor(name, inner.shape, dtype)
    if (inner.dtype, dtype) != ("int8", "uint8"):
        raise ExportError(
            f"{name!r} was simulated as {inner.dtype}, so as {dtype} it would not compute the "
            "same. Ask for float32, or set its layer's width with `rules` in `prepare`."
        )
    return inner.like(name, dtype=dtype, zero_point=inner.zero_point + 128)


def set_inputs(graph: FileGraph, names: Sequence[str], dtypes: Sequence[str | None]) -> None:
    for i, (inner, name, dtype) in enumerate(zip(graph.inputs, names, dtypes)):
        if outer := _outer(inner, name, dtype):
            graph.operators.insert(0, Operator("QUANTIZE", [outer], [inner]))
            graph.inputs[i], inner.name = outer, f"{name}/quantized"
        else:
            inner.name = name


def set_outputs(graph: FileGraph, names: Sequence[str], dtypes: Sequence[str | None]) -> None:
    for i, (inner, name, dtype) in enumerate(zip(graph.outputs, names, dtypes)):
        if outer := _outer(inner, name, dtype):
            code = "QUANTIZE" if outer.is_quantized else "DEQUANTIZE"
            graph.operators.append(Operator(code, [inner], [outer]))
            graph.outputs[i] = outer
            inner.name += "/quantized" * (inner.name == name)
        elif inner in (*graph.inputs, *graph.outputs[:i]):
            # A tensor has one name, so a second role needs a copy.
            graph.outputs[i] = inner.like(name)
            graph.operators.append(reshape(inner, graph.outputs[i]))
        else:
            inner.name = name
