"""Reads and writes TFLite's metadata flatbuffer as plain dicts.

Its generated classes come only with MediaPipe, which is too large to require.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import flatbuffers
import numpy as np
from flatbuffers import number_types

IDENTIFIER = b"M001"
# Each table's fields by slot, as "name:type"; no type is a string. A union takes two slots, and
# its value is the pair (member's name, member).
_TABLES = {
    "Model": "name description version subgraphs:[Subgraph] author license files:[File] parser",
    "Subgraph": "name description inputs:[Tensor] outputs:[Tensor] files:[File] "
    "input_units:[Unit] output_units:[Unit] input_groups:[Group] output_groups:[Group] "
    "custom:[Custom]",
    "Tensor": "name description axes:[string] content:Content units:[Unit] stats:Stats "
    "files:[File]",
    "File": "name description type:Int8 locale version",
    "Content": "kind:Uint8 properties:Feature|Image|Boxes|Audio range:Range",
    "Feature": "",
    "Image": "color_space:Int8 size:Size",
    "Size": "width:Uint32 height:Uint32",
    "Boxes": "index:[Uint32] type:Int8 coordinates:Int8",
    "Audio": "sample_rate:Uint32 channels:Uint32",
    "Range": "min:Int32 max:Int32",
    "Unit": "kind:Uint8 options:Normalization|Calibration|Threshold|Bert|SentencePiece|Regex",
    "Normalization": "mean:[Float32] std:[Float32]",
    "Calibration": "transformation:Int8 default_score:Float32",
    "Threshold": "score:Float32",
    "Bert": "vocabulary:[File]",
    "SentencePiece": "model:[File] vocabulary:[File]",
    "Regex": "delimiter vocabulary:[File]",
    "Stats": "max:[Float32] min:[Float32]",
    "Group": "name tensors:[string]",
    "Custom": "name data:[Uint8]",
}
_ALIGNMENT = 16  # Custom data is a flatbuffer of its own.


def _fields(table: str) -> list[tuple[str, str]]:
    parts = (field.partition(":") for field in _TABLES[table].split())
    return [(name, kind or "string") for name, _, kind in parts]


def _number(kind: str) -> Any:
    return getattr(number_types, f"{kind}Flags", None)


def encode(model: Mapping[str, Any]) -> bytes:
    builder = flatbuffers.Builder()
    builder.Finish(_write(builder, "Model", model), IDENTIFIER)
    return bytes(builder.Output())


def _write(builder: flatbuffers.Builder, kind: str, value: Any) -> Any:
    """Returns a number as it is, and the offset of anything else."""
    if _number(kind):
        return value
    if kind == "string":
        return builder.CreateString(value)
    if "|" in kind:
        return _write(builder, *value)
    if kind.startswith("[") and _number(kind[1:-1]):
        array = np.asarray(value, kind[1:-1].lower())
        builder.Prep(_ALIGNMENT, array.nbytes)
        return builder.CreateNumpyVector(array)
    if kind.startswith("["):
        offsets = [_write(builder, kind[1:-1], item) for item in value]
        builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()
    fields, slots = _fields(kind), {}
    for slot, (name, inner) in enumerate(fields):
        if name in value:
            slots[slot] = _write(builder, inner, value[name])
            if "|" in inner:
                slots[slot - 1] = inner.split("|").index(value[name][0]) + 1
    builder.StartObject(len(fields))
    for slot, stored in slots.items():
        if flags := _number(fields[slot][1]):
            builder.PrependSlot(flags, slot, stored, 0)
        else:
            builder.PrependUOffsetTRelativeSlot(slot, stored, 0)
    return builder.EndObject()


def decode(content: bytes) -> dict[str, Any]:
    return _read(flatbuffers.table.Table(content, 0), "Model", 0)


def _read(buffer: Any, kind: str, place: int) -> Any:
    """Returns the number at `place`, or what the offset there points to."""
    if flags := _number(kind):
        return buffer.Get(flags, place)
    if kind == "string":
        return buffer.String(place).decode(errors="replace")
    start = buffer.Indirect(place)
    if kind.startswith("["):
        inner, count = kind[1:-1], buffer.Get(number_types.Uint32Flags, start)
        if _number(inner):
            return np.frombuffer(buffer.Bytes, inner.lower(), count, start + 4)
        return [_read(buffer, inner, start + 4 + 4 * index) for index in range(count)]
    table = flatbuffers.table.Table(buffer.Bytes, start)
    found: dict[str, Any] = {}
    for slot, (name, inner) in enumerate(_fields(kind)):
        if offset := table.Offset(4 + 2 * slot):
            member = inner.split("|")[found.pop("kind") - 1] if "|" in inner else inner
            value = _read(buffer, member, start + offset)
            found[name] = (member, value) if "|" in inner else value
    return found
