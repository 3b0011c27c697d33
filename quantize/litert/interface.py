"""Gives the file its inputs and outputs: their declared names, and the types asked for."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from quantize.errors import ExportError
from quantize.ir.program import Port, Program
from quantize.litert.operators import FileGraph, FileTensor, Operator, copying
from quantize.settings import check_choice

TYPES = (None, "float32", "int8", "uint8", "int16")


@dataclasses.dataclass(frozen=True)
class FilePort:
    """An input or output of the file. A code stands for `(code - zero_point) * scale`."""

    name: str
    shape: tuple[int | None, ...]  # None marks a size that may change.
    dtype: str
    scale: float = 0.0  # Zero where values are not quantized, as in LiteRT.
    zero_point: int = 0

    @classmethod
    def of(cls, tensor: FileTensor) -> FilePort:
        scale = float(tensor.scale[0]) if tensor.is_quantized else 0.0
        return cls(tensor.name, tensor.signature, tensor.dtype, scale, tensor.zero_point)

    def __str__(self) -> str:
        grid = f", scale {self.scale:.6g}, zero point {self.zero_point}" if self.scale else ""
        return f"{self.name}: {self.dtype} {list(self.shape)}{grid}"


def read_types(what: str, asked: Any, ports: Sequence[Port]) -> list[str | None]:
    """Returns the type for each port, from one type for all or a dict of them by name."""
    names = [port.name for port in ports]
    by_name = asked if isinstance(asked, Mapping) else dict.fromkeys(names, asked)
    types = {}
    for name, dtype in by_name.items():
        check_choice(f"A name in {what}", name, names)
        types[name] = (
            np.dtype(dtype).name if isinstance(dtype, type) else getattr(dtype, "name", dtype)
        )
        check_choice(what, types[name], TYPES)
    return [types.get(name) for name in names]


def connect(
    graph: FileGraph,
    program: Program,
    input_types: Sequence[str | None],
    output_types: Sequence[str | None],
) -> None:
    inputs, outputs = port_names(program)
    kept = [None] * len(program.states)
    _set_inputs(graph, inputs, [*input_types, *kept])
    _set_outputs(graph, outputs, [*output_types, *kept])


def port_names(program: Program) -> tuple[list[str], list[str]]:
    """A state is an input under its own name, and an output with "_next" added to that."""
    inputs = _distinct([port.name for port in program.inputs])
    outputs = _distinct([port.name for port in program.outputs])
    for state in program.states:
        name = state.name
        while name in inputs or f"{name}_next" in outputs:
            name += "_"
        inputs.append(name)
        outputs.append(f"{name}_next")
    return inputs, outputs


def _distinct(names: Sequence[str]) -> list[str]:
    """A signature is a map, so a name that comes twice would hide a tensor."""
    taken: dict[str, None] = {}
    for name in names:
        while name in taken:
            name += "_"
        taken[name] = None
    return list(taken)


def _outer(inner: FileTensor, name: str, dtype: str | None) -> FileTensor | None:
    """Returns the tensor that the caller sees in place of `inner`, if it must be another."""
    if dtype in (None, inner.dtype):
        return None
    if inner.dtype == "float32":
        raise ExportError(
            f"{name!r} belongs to a part that stays float, so it has no range to be {dtype} in. "
            "Ask for float32, or give the types by name and leave this one out."
        )
    if not inner.is_quantized or inner.dtype == "uint8":
        return None  # Indices, masks and bytes are exact as they are.
    if dtype == "float32":
        return inner.like(name, dtype=dtype, scale=None, zero_point=0, data=None)
    if (inner.dtype, dtype) != ("int8", "uint8"):
        raise ExportError(
            f"{name!r} was simulated as {inner.dtype}, so as {dtype} it would not compute the "
            "same. Ask for float32, or set its layer's width with `rules` in `prepare`."
        )
    return inner.like(name, dtype=dtype, zero_point=inner.zero_point + 128, data=None)


def _set_inputs(graph: FileGraph, names: Sequence[str], dtypes: Sequence[str | None]) -> None:
    for i, (inner, name, dtype) in enumerate(zip(graph.inputs, names, dtypes)):
        if outer := _outer(inner, name, dtype):
            graph.operators.insert(0, Operator("QUANTIZE", [outer], [inner]))
            graph.inputs[i], inner.name = outer, f"{name}/quantized"
        else:
            inner.name = name


def _set_outputs(graph: FileGraph, names: Sequence[str], dtypes: Sequence[str | None]) -> None:
    for i, (inner, name, dtype) in enumerate(zip(graph.outputs, names, dtypes)):
        if outer := _outer(inner, name, dtype):
            code = "QUANTIZE" if outer.is_quantized else "DEQUANTIZE"
            if inner.data is not None:  # XNNPACK computes nothing if it converts a constant output.
                constant, inner = inner, inner.like(f"{name}/copy", data=None)
                graph.operators += copying(constant, inner)
            graph.operators.append(Operator(code, [inner], [outer]))
            graph.outputs[i] = outer
        elif inner.data is not None or inner in (*graph.inputs, *graph.outputs[:i]):
            graph.outputs[i] = inner.like(name, data=None)
            graph.operators += copying(inner, graph.outputs[i])
        else:
            inner.name = name
