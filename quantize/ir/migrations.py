"""Brings the JSON of an older saved format to the next one. It names no class of today's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

Rows = list[tuple[str, dict[str, Any]]]

_RECORDS_OF_1 = {"Step": "op", "Expr": "expression", "FloatNode": "float_node"}
_FIELDS_OF_1 = {
    ("program", "graph_def"): "graph",
    ("expression", "op"): "function",
    ("op", "weight_reach"): "clip_ratio",
    ("plan", "steps"): "ops",
}


def _from_1(old_rows: Rows, root: Any) -> tuple[Rows, Any]:
    """Format 1 stored Python's names, and an op's bit widths as fields of its own."""
    content = dict(root["dict"])
    rows: Rows = []

    def added(name: str, **fields: Any) -> dict[str, int]:
        specs.append((name, fields))
        return {"row": len(old_rows) + len(specs) - 1}

    specs: Rows = []
    for old_name, old in old_rows:
        name = _RECORDS_OF_1.get(old_name, old_name.lower())
        fields = {_FIELDS_OF_1.get((name, key), key): value for key, value in old.items()}
        if name == "op":
            fields["activations"] = added("spec", bits=fields.pop("bits", 8))
            bits, per_channel = fields.pop("weight_bits", 8), fields.pop("per_channel", True)
            fields["weights"] = added("spec", bits=bits, per_channel=per_channel)
        elif name == "tensor":
            fields["is_internal"] = "#" in fields["name"]
        elif name == "settings":
            known = "weight_bits activation_bits per_channel target rules allow_float"
            fields = {key: fields[key] for key in known.split() if key in fields}
        elif name == "plan":
            fields.pop("narrow_roots", None)
            # Such a plan's learned ranges, and the optimizer's state for them, have a spare column.
            content["range_columns"] = 2 + fields.pop("is_revised", False)
        elif name == "schedule":
            content["schedule"] = {"dict": list(map(list, fields.items()))}
        rows.append((name, fields))
    return rows + specs, {"dict": list(map(list, content.items()))}


# By the format that each reads.
MIGRATIONS: dict[int, Callable[[Rows, Any], tuple[Rows, Any]]] = {1: _from_1}
