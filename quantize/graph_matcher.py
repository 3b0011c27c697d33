"""contrib.quantize's pattern matcher for live graphs, as a face of `graph_transforms.Pattern`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import tensorflow as tf

from graph_transforms.patterns import Match, OneOf, Pattern
from quantize.input_to_ops import upstream_view


class OpTypePattern(Pattern):
    """Matches an op of a type ("Relu", "Add|AddV2" or "*") whose inputs match `inputs`.

    An input that is given as a string stands for an op of that type.
    """

    def __init__(
        self,
        op_type: str,
        name: str | None = None,
        inputs: Sequence[Pattern | str] | None = None,
        ordered_inputs: bool = True,
    ) -> None:
        super().__init__(op_type, *map(_as_pattern, inputs or ()), ordered=ordered_inputs)
        self.label = name  # Unlike `name`, it may stand for a different op in each place.
        self.commutes = lambda op: not ordered_inputs


class OneofPattern(OneOf):
    """Matches what the first of its patterns that fits does."""

    def __init__(self, sub_patterns: Iterable[Pattern | str]) -> None:
        super().__init__(*map(_as_pattern, sub_patterns))


def _as_pattern(pattern: Pattern | str) -> Pattern:
    return OpTypePattern(pattern) if isinstance(pattern, str) else pattern


class MatchResult:
    """Gives what each pattern, or each pattern's name, matched. That is None if it took no part."""

    def __init__(self, graph: tf.Graph, match: Match) -> None:
        self._graph = graph
        self._values = {
            key: value
            for pattern, value in match.parts
            for key in (pattern, getattr(pattern, "label", None))
        }

    def get_tensor(self, pattern_or_name: Pattern | str) -> tf.Tensor | None:
        value = self._values.get(pattern_or_name)
        return value and self._graph.get_tensor_by_name(value.name)

    def get_op(self, pattern_or_name: Pattern | str) -> tf.Operation | None:
        value = self._values.get(pattern_or_name)
        return value and self._graph.get_operation_by_name(value.node.name)


class GraphMatcher:
    """Finds the ops at which a pattern matches."""

    def __init__(self, pattern: Pattern) -> None:
        self._pattern = pattern

    def match_op(self, op: tf.Operation) -> MatchResult | None:
        return next(self.match_ops([op]), None)

    def match_ops(self, ops: Iterable[tf.Operation]) -> Iterator[MatchResult]:
        roots = self._pattern.ops
        for op in (op for op in ops if roots is None or op.type in roots):
            # Callers rewire the graph between matches, so no view of it is kept.
            if match := self._pattern.match(upstream_view(op, self._pattern.depth)):
                yield MatchResult(op.graph, match)

    def match_graph(self, graph: tf.Graph) -> Iterator[MatchResult]:
        return self.match_ops(graph.get_operations())
