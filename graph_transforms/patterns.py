"""The pattern matcher. A pattern describes a value by the ops that produce it."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from graph_transforms.graph import Node, Value

COMMUTATIVE = frozenset({"Add", "AddV2", "Mul", "Maximum", "Minimum", "SquaredDifference"})


@dataclasses.dataclass(frozen=True)
class Match:
    """What a pattern found. `match["x"]` is the value that the pattern named "x" stood for."""

    root: Value
    values: dict[str, Value] = dataclasses.field(default_factory=dict)
    # The nodes whose inputs the pattern describes, root first. Leaves are not among them.
    nodes: tuple[Node, ...] = ()
    parts: tuple[tuple[Pattern, Value], ...] = ()  # What each pattern inside it stood for.

    def __getitem__(self, name: str) -> Value:
        return self.values[name]

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def escapes(self, ignore: Callable[[Node], bool] = lambda node: False) -> list[Value]:
        """Returns the inner values that are read outside the match, by a node not ignored."""
        inside = {self.root.node, *self.nodes}
        return [
            value
            for node in self.nodes
            if node is not self.root.node
            for value in node.used_outputs
            if any(use.node not in inside and not ignore(use.node) for use in value.uses)
        ]


class Pattern:
    """Matches a value by its op type ("*", "Relu" or "Add|AddV2") and, if given, its inputs.

    An input pattern given as a string is short for `Pattern("*", name=string)`. A name that is
    used twice must stand for the same value. Commutative ops match in either operand order
    unless `ordered` is set.
    """

    def __init__(
        self,
        op: str,
        *inputs: Pattern | str,
        name: str | None = None,
        where: Callable[[Value], bool] | None = None,
        ordered: bool = False,
    ) -> None:
        # The op types that can be at the root, or None for any: rule sets are indexed by this.
        self.ops: frozenset[str] | None = None if op == "*" else frozenset(op.split("|"))
        self.inputs = [_as_pattern(pattern) for pattern in inputs]
        self.name = name
        self.where = where
        self.commutes: Callable[[str], bool] = lambda op: op in COMMUTATIVE and not ordered

    @property
    def depth(self) -> int:
        """The most edges that lie between the root and another part."""
        return max((1 + pattern.depth for pattern in self.inputs), default=0)

    def match(self, target: Value | Node) -> Match | None:
        """Returns the first way in which the value, or the node's first output, matches."""
        return next(self.matches(target), None)

    def matches(self, target: Value | Node) -> Iterator[Match]:
        """Yields every way in which the value, or the node's first output, matches."""
        value = target.output() if isinstance(target, Node) else target
        return self._extend(value, Match(value))

    def _extend(self, value: Value, match: Match) -> Iterator[Match]:
        node = value.node
        if self.ops is not None and node.op not in self.ops:
            return
        if self.inputs and len(self.inputs) != len(node.inputs):
            return
        if self.name is not None and match.values.get(self.name, value) is not value:
            return
        if self.where is not None and not self.where(value):
            return
        values = match.values if self.name is None else {**match.values, self.name: value}
        is_new = self.inputs and node not in match.nodes
        nodes = (*match.nodes, node) if is_new else match.nodes
        match = Match(match.root, values, nodes, (*match.parts, (self, value)))
        is_unordered = self.inputs and self.commutes(node.op)
        for inputs in itertools.permutations(node.inputs) if is_unordered else [node.inputs]:
            yield from _extend_all(self.inputs, inputs, match)


class OneOf(Pattern):
    """Matches what any of its choices matches, trying them in order."""

    def __init__(self, *choices: Pattern | str) -> None:
        super().__init__("*")
        self.choices = [_as_pattern(choice) for choice in choices]
        roots = [choice.ops for choice in self.choices if choice.ops is not None]
        self.ops = frozenset().union(*roots) if len(roots) == len(choices) else None

    @property
    def depth(self) -> int:
        return max((choice.depth for choice in self.choices), default=0)

    def _extend(self, value: Value, match: Match) -> Iterator[Match]:
        for choice in self.choices:
            yield from choice._extend(value, match)


def constant(name: str | None = None, near: float | None = None) -> Pattern:
    """Matches a constant; with `near`, only one that is a single number close to it."""

    def fits(value: Value) -> bool:
        if near is None:
            return value.node.op == "Const" or value.constant is not None
        array = value.constant if value.shape is None or set(value.shape) <= {1} else None
        if array is None or array.size != 1 or array.dtype.kind not in "fiu":
            return False
        return bool(np.isclose(array.item(), near, rtol=1e-3, atol=0))

    return Pattern("*", name=name, where=fits)


def _as_pattern(pattern: Pattern | str) -> Pattern:
    return Pattern("*", name=pattern) if isinstance(pattern, str) else pattern


def _extend_all(
    patterns: Sequence[Pattern], values: Sequence[Value], match: Match
) -> Iterator[Match]:
    if not patterns:
        yield match
        return
    for extended in patterns[0]._extend(values[0], match):
        yield from _extend_all(patterns[1:], values[1:], extended)
