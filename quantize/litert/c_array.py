"""Writes a file as C source, for firmware that has no file system."""

from __future__ import annotations

import pathlib
import re
from collections.abc import Sequence

from quantize.litert.flatbuffer import ALIGNMENT
from quantize.litert.interface import FilePort

HEADERS = (".h", ".hpp")
SUFFIXES = (".c", ".cc", ".cpp", *HEADERS)
_BYTES_PER_LINE = 16


def identifier(path: pathlib.PurePath) -> str:
    """Returns the array's name: "model_tflite" for "model.cc", as `xxd -i` would call it."""
    words = re.findall("[A-Za-z0-9]+", path.stem)
    is_named = bool(words) and words[0][0].isalpha()
    return "_".join([*([] if is_named else ["model"]), *words, "tflite"])


def _string(text: str) -> str:
    """Octal escapes keep any name from ending the literal, or making a trigraph or a comment."""
    escaped = re.sub(rb"[^\w.:-]", lambda match: b"\\%03o" % match[0][0], text.encode())
    return f'"{escaped.decode()}"'


def source(
    content: bytes, path: pathlib.PurePath, inputs: Sequence[FilePort], outputs: Sequence[FilePort]
) -> bytes:
    """Returns text that compiles as C11 and as C++11. A header's definitions are static."""
    name, is_header = identifier(path), path.suffix.lower() in HEADERS
    rows = (content[i : i + _BYTES_PER_LINE] for i in range(0, len(content), _BYTES_PER_LINE))
    data = "".join(f"  0x{row.hex(',').replace(',', ', 0x')},\n" for row in rows)
    definitions = {
        f"const unsigned char {name}[]": f"{{\n{data}}}",
        f"const unsigned int {name}_len": str(len(content)),
    }
    for side, ports in (("input", inputs), ("output", outputs)):
        definitions[f"const int {name}_{side}_count"] = str(len(ports))
        for declaration, entries in (
            (f"const char *const {name}_{side}_names[]", [_string(p.name) for p in ports]),
            (f"const float {name}_{side}_scales[]", [f"{p.scale:.8e}f" for p in ports]),
            (f"const int {name}_{side}_zero_points[]", [str(p.zero_point) for p in ports]),
        ):
            definitions[declaration] = f"{{{', '.join(entries)}}}"
    lines = [
        "/* A LiteRT model, written by tf-graph-quantize. At its inputs and outputs, a code stands",
        "   for (code - zero_point) * scale. A scale of zero means that values are as they are. */",
        *(["#pragma once"] if is_header else [f"extern {key};" for key in definitions]),
        "",
        f"#ifdef __cplusplus\nalignas({ALIGNMENT})\n#else\n_Alignas({ALIGNMENT})\n#endif",
        *(f"{'static ' * is_header}{key} = {value};" for key, value in definitions.items()),
    ]
    return "\n".join(lines).encode() + b"\n"
