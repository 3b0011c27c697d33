"""Writes a file as C source, with all that firmware needs to know to run it."""

from __future__ import annotations

import pathlib
import re

import jinja2

from quantize.litert import firmware
from quantize.litert.building import BuiltFile
from quantize.litert.flatbuffer import ALIGNMENT
from quantize.litert.interface import FilePort
from quantize.memory.kernel_sets import KernelSet, byte_size

HEADERS = (".h", ".hpp")
SUFFIXES = (".c", ".cc", ".cpp", *HEADERS)
_BYTES_PER_LINE = 16
_TYPES = ("bool", "int8", "uint8", "int16", "int32", "int64", "float32")  # That the glue compares.


def identifier(path: pathlib.PurePath) -> str:
    """Returns the array's name: "model_tflite" for "model.cc", as `xxd -i` would call it."""
    words = re.findall("[A-Za-z0-9]+", path.stem)
    is_named = bool(words) and words[0][0].isalpha()
    return "_".join([*([] if is_named else ["model"]), *words, "tflite"])


def _string(text: str) -> str:
    """Octal escapes keep any name from ending the literal, or making a trigraph or a comment."""
    escaped = re.sub(rb"[^\w.:-]", lambda match: b"\\%03o" % match[0][0], text.encode())
    return f'"{escaped.decode()}"'


def _array(content: bytes) -> str:
    rows = (content[i : i + _BYTES_PER_LINE] for i in range(0, len(content), _BYTES_PER_LINE))
    return "{\n" + "".join(f"  0x{row.hex(',').replace(',', ', 0x')},\n" for row in rows) + "}"


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(
        array=_array,
        braced=lambda entries: f"{{{', '.join(map(str, entries))}}}",
        byte_size=byte_size,
        literal=_string,
        scale=lambda x: f"{FilePort.of(x).scale:.8e}f",
        sizes=lambda x: [-1 if size is None else size for size in x.signature] or [0],
    )
    return environment


def file_text(file: BuiltFile, path: pathlib.PurePath) -> bytes:
    """Returns text that compiles as C11 and as C++11. A header's definitions are static."""
    graph, footprint = file.graph, file.report.footprint
    ends, states = (*graph.inputs, *graph.outputs), firmware.state_pairs(graph)
    arenas = None
    if footprint and footprint.arenas:
        arenas = footprint.arena_bytes, footprint.arenas[KernelSet.HELIUM]
    has_glue = arenas and path.suffix.lower() != ".c" and all(x.dtype in _TYPES for x in ends)
    template = _environment().get_template("c_array.h.jinja")
    return template.render(
        name=identifier(path),
        is_header=path.suffix.lower() in HEADERS,
        content=file.content,
        alignment=ALIGNMENT,
        graph=graph,
        rank=max(1, *(len(x.shape) for x in ends)),
        arenas=arenas,
        states=states,
        state_bytes=sum(byte_size(graph.inputs[i]) for i, _ in states),
        methods=sorted(map(firmware.resolver_method, file.report.ops)),
        has_variables="UNIDIRECTIONAL_SEQUENCE_LSTM" in file.report.ops,
        test=has_glue and firmware.self_test(graph, file.sample),
    ).encode()
