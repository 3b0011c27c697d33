"""The saved form of the IR: the name under which each record and each of its fields is stored.

Stored names never change. A class or field that is renamed in Python keeps its stored name here, as
"stored=python". A new field needs a default under which older files keep their meaning. Any other
change takes a new `FORMAT`, and a function in `migrations.py`.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from quantize.ir import program
from quantize.ir.expressions import Expr
from quantize.ir.graph import FloatNode
from quantize.ir.ops import Op, QuantSpec, Tensor
from quantize.ir.plan import Plan, Range
from quantize.settings import Rule, Settings

FORMAT = 2


class Record(NamedTuple):
    python_class: Any
    attributes: dict[str, str]  # By stored name.


def _record(python_class: Any, fields: str) -> Record:
    pairs = (field.split("=") for field in fields.split())
    return Record(python_class, {names[0]: names[-1] for names in pairs})


RECORDS = {
    "port": _record(program.Port, "name tensor shape dtype signature"),
    "variable": _record(program.Variable, "tensor name value trainable constraint"),
    "state": _record(program.State, "name read write initial"),
    "training": _record(
        program.Training,
        "detours losses updates norm_detours norm_updates refusal masks own_methods",
    ),
    "program": _record(
        program.Program,
        "graph=graph_def inputs outputs input_structure output_structure variables states "
        "training batch_size origin",
    ),
    "origin": _record(program.Origin, "digest signature tensor_names metadata files"),
    "rule": _record(Rule, "pattern weight_bits activation_bits per_channel keep_float block_size"),
    "settings": _record(
        Settings,
        "weight_bits activation_bits per_channel target rules allow_float in_place block_size",
    ),
    "expression": _record(Expr, "function=op args payload"),
    "tensor": _record(Tensor, "name shape dtype is_internal"),
    "spec": _record(QuantSpec, "bits mode per_channel block_size"),
    "op": _record(
        Op,
        "kernel inputs outputs attrs activation nodes activations weights clip_ratio "
        "input_mean is_exact",
    ),
    "float_node": _record(FloatNode, "name op reason is_requested is_drawn_in"),
    "range": _record(Range, "name bits fixed limits symmetric"),
    "plan": _record(
        Plan,
        "ops inputs outputs states floats settings ranges range_numbers widened warning",
    ),
}
