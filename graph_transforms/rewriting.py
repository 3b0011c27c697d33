"""The rewrite driver: it applies rules from a worklist until none applies."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Iterable, Sequence

from graph_transforms import editing, signatures
from graph_transforms.errors import GraphError
from graph_transforms.graph import Graph, Node, Value, reachable
from graph_transforms.patterns import Match, Pattern

Action = Callable[[Graph, Match], Value | str | None]

# Rules that make more rewrites than this allows are taken to undo each other.
_REWRITES_PER_NODE = 20
_SPARE_REWRITES = 1000


@dataclasses.dataclass(frozen=True)
class Rule:
    """A pattern, and a function to call with the graph and each match.

    The function returns the value that replaces the match's root; the root itself, if it edited
    the graph in place; or, to decline without an edit, a reason or None. A match whose inner
    values are read elsewhere is declined for it, unless `allow_shared` is set: those nodes then
    stay for their other readers, and the function must not change them.
    """

    name: str
    pattern: Pattern
    action: Action
    allow_shared: bool = False


def rule(pattern: Pattern, allow_shared: bool = False) -> Callable[[Action], Rule]:
    """Makes a Rule of the decorated function."""
    return lambda action: Rule(action.__name__.lstrip("_"), pattern, action, allow_shared)


@dataclasses.dataclass
class Report:
    """What the rules did, as (rule, node), and why they declined in the final graph."""

    applied: list[tuple[str, str]] = dataclasses.field(default_factory=list)
    declined: dict[tuple[str, str], str] = dataclasses.field(default_factory=dict)

    def lines(self) -> list[str]:
        done = [f"{name} rewrote {node}" for name, node in self.applied]
        return done + [f"{name} left {node}: {why}" for (name, node), why in self.declined.items()]


def drop_dead_nodes(
    graph: Graph, keep: Iterable[Node] = (), states: dict[Node, Value] | None = None
) -> None:
    """Removes every node that reaches no output and no node in `keep`, in linear time.

    `states` maps a state input to the value that the caller feeds back into it. That value lives
    if the state does; the entries of dead states are deleted.
    """
    edges = states or {}

    def needs(node: Node) -> list[Node]:
        return [*node.producers, edges[node].node] if node in edges else node.producers

    live = reachable([graph.sink, *keep], needs)
    graph.remove([node for node in graph.nodes.values() if node not in live])
    for state in [state for state in edges if state not in live]:
        del edges[state]


def check_invariants(graph: Graph) -> list[Node]:
    """Raises a GraphError for a dangling edge or a cycle. Returns the nodes in execution order."""
    nodes = graph.nodes
    for node in (*nodes.values(), graph.sink):
        for producer in node.producers:
            if nodes.get(producer.name) is not producer:
                raise GraphError(f"Node {node.name!r} reads {producer.name!r}, which is gone.")
    return graph.sorted_nodes()


def rewrite(
    graph: Graph,
    rules: Sequence[Rule],
    prune: bool = True,
    states: dict[Node, Value] | None = None,
) -> Report:
    """Applies rules to a fixed point. Outputs keep their names, and control edges their effect.

    With `prune`, and if the graph has outputs, dead nodes go first and last. `states` is as for
    `drop_dead_nodes`, and is kept up to date.

    Raises:
      GraphError: naming the rules that never settle, or that broke the graph.
    """
    prune = prune and bool(graph.outputs)
    states = {} if states is None else states
    if prune:
        drop_dead_nodes(graph, states=states)
    count = len(graph.outputs)
    graph.set_outputs([*graph.outputs, *states.values()])
    driver = _Driver(graph, rules)
    try:
        driver.run()
    finally:
        graph.added = None
        states.update(zip(list(states), graph.outputs[count:]))
        graph.set_outputs(graph.outputs[:count])
    if prune and driver.report.applied:
        drop_dead_nodes(graph, states=states)
    return driver.report


class _Driver:
    def __init__(self, graph: Graph, rules: Sequence[Rule]) -> None:
        self.graph = graph
        self.rules = rules
        self.report = Report()
        self.limit = _SPARE_REWRITES + _REWRITES_PER_NODE * len(graph)
        self.rules_by_op: dict[str, list[Rule]] = {}

    def rules_for(self, op: str) -> list[Rule]:
        if op not in self.rules_by_op:
            fitting = [r for r in self.rules if r.pattern.ops is None or op in r.pattern.ops]
            self.rules_by_op[op] = fitting
        return self.rules_by_op[op]

    def run(self) -> None:
        if not any(self.rules_for(op) for op in {node.op for node in self.graph.nodes.values()}):
            return
        order = self.graph.sorted_nodes()
        # A rule may look further than the neighbours that a rewrite requeues, so only a whole
        # sweep without a change proves the fixed point.
        while self.sweep(order):
            try:
                order = check_invariants(self.graph)
            except GraphError as error:
                names = self.recent_rules(len(self.report.applied))
                raise GraphError(f"One of the rules {names} broke the graph. {error}") from None

    def recent_rules(self, count: int) -> str:
        return ", ".join(sorted({name for name, _ in self.report.applied[-count:]}))

    def sweep(self, order: list[Node]) -> bool:
        before = len(self.report.applied)
        self.report.declined.clear()
        worklist = collections.deque(node for node in order if self.rules_for(node.op))
        queued = set(worklist)
        while worklist:
            node = worklist.popleft()
            queued.remove(node)
            for touched in self.visit(node) if node in self.graph else ():
                if touched not in queued and self.rules_for(touched.op):
                    queued.add(touched)
                    worklist.append(touched)
            if len(self.report.applied) > self.limit:
                raise GraphError(
                    f"The rules {self.recent_rules(100)} never settle: they rewrite each other's "
                    f"results, last at {self.report.applied[-1][1]!r}. Make one of them decline."
                )
        return len(self.report.applied) > before

    def visit(self, node: Node) -> list[Node]:
        """Applies the first rule that takes the node. Returns the nodes to look at again."""
        name = node.name
        for candidate in self.rules_for(node.op):
            for match in candidate.pattern.matches(node):
                escapes = () if candidate.allow_shared else match.escapes()
                if escapes:
                    result: Value | str | None = f"{escapes[0].name} is also read elsewhere"
                else:
                    self.graph.added = []
                    result = candidate.action(self.graph, match)
                if isinstance(result, Value):
                    added = self.graph.added or []
                    touched = [*added, *self.commit(match, result, added)]
                    self.report.applied.append((candidate.name, name))
                    return touched
                if result is not None:
                    self.report.declined[candidate.name, name] = result
        return []

    def commit(self, match: Match, new: Value, added: list[Node]) -> list[Node]:
        old, root = match.root, match.root.node
        for node in added:
            node.device = node.device or root.device
        readers = [use for use in old.uses if use.node not in added]
        touched = [root, *(use.node for use in readers)]
        if new is old:
            return touched
        inside = {root, *match.nodes}
        waits = [n for node in (root, *match.nodes) for n in node.control_inputs if n not in inside]
        producers = root.producers
        if new.node not in added or new.index or new.node.op in signatures.SWITCHES:
            dtype = old.dtype or signatures.output_types(root, self.graph.library)[0]
            new = self.graph.add("Identity", root.name, [new], T=dtype).output()
            new.node.device, is_forwarded = root.device, True
        else:
            is_forwarded = False
        if not any(use.node in added for use in old.uses):  # Otherwise the root still waits.
            editing.wait_for(new.node, waits)
        new.node.specs = new.node.specs or root.specs[:1]
        old.replace_uses(new, readers)
        self.pass_name(root, new.node)
        if (
            is_forwarded
            and new.node.is_used
            and not editing.obstacle_to_bypass(self.graph, new.node)
        ):
            editing.bypass(self.graph, new.node)
        self.graph.discard(producers)
        return [*touched, new.node]

    def pass_name(self, root: Node, heir: Node) -> None:
        name = root.name
        if not root.is_read:
            root.hand_over_control_users([heir])
            self.graph.remove([root])
        elif editing.is_output(self.graph, root):  # Another of its ports needs the name.
            if editing.is_output(self.graph, heir):
                raise GraphError(f"A rule cannot replace one of the outputs of {name!r} alone.")
            return
        else:
            self.graph.rename(root, self.graph.unique_name(f"{name}_before"))
        self.graph.rename(heir, name)
