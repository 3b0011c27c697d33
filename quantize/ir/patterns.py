"""Finds trees of ops in a lowered graph, for a pass to replace."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

from quantize.ir.builder import Declined
from quantize.ir.graph import LoweredGraph, Replacements
from quantize.ir.ops import Op, Operand, Tensor

_COMMUTATIVE = frozenset({"ADD", "MUL", "MAXIMUM", "MINIMUM"})


@dataclasses.dataclass(frozen=True)
class Match:
    all_ops: tuple[Op, ...] = ()  # The root comes first.
    ops: dict[str, Op] = dataclasses.field(default_factory=dict)  # Those whose patterns have names.
    operands: dict[str, Operand] = dataclasses.field(default_factory=dict)

    def replaced_by(self, ops: Sequence[Op]) -> Replacements:
        return {**dict.fromkeys(self.all_ops, ()), self.all_ops[0]: ops}


class Pattern:
    """An op of a kernel. Each operand is a pattern, or a name that stands for one operand."""

    def __init__(self, kernel: str, *operands: Pattern | str, name: str = "") -> None:
        self._kernel, self._operands, self._name = kernel, operands, name

    def match(self, graph: LoweredGraph, root: Op) -> Match | None:
        """Raises `Declined` if the ops are there, but something else needs an inner result."""
        if match := next(self._matches(graph, root, Match()), None):
            for y in (y for op in match.all_ops[1:] for y in op.outputs):
                if y in graph.outputs or not set(graph.readers[y]) <= set(match.all_ops):
                    raise Declined(f"{y.name!r} is read outside the pattern")
        return match

    def _matches(self, graph: LoweredGraph, op: Op, found: Match) -> Iterator[Match]:
        is_inner = bool(found.all_ops)
        if (
            op.kernel != self._kernel
            or len(op.inputs) != len(self._operands)
            or (is_inner and op.activation)
        ):
            return
        found = Match((*found.all_ops, op), {**found.ops, self._name: op}, found.operands)
        for inputs in (op.inputs, op.inputs[::-1])[: 1 + (op.kernel in _COMMUTATIVE)]:
            partial = [found]
            for wanted, x in zip(self._operands, inputs):
                partial = [more for match in partial for more in _extended(graph, wanted, x, match)]
            yield from partial


def _extended(
    graph: LoweredGraph, wanted: Pattern | str, x: Operand, found: Match
) -> Iterator[Match]:
    if isinstance(wanted, str):
        if found.operands.get(wanted, x) == x:
            yield dataclasses.replace(found, operands={**found.operands, wanted: x})
    elif isinstance(x, Tensor) and x in graph.producers:
        yield from wanted._matches(graph, graph.producers[x], found)
