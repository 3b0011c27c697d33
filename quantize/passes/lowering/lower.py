"""Lowers a graph to ops of the kernel table, leaving bit widths and ranges open."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterable, Sequence

from graph_transforms.errors import suggestion
from graph_transforms.graph import Graph, Node, Value
from quantize.errors import QuantizeError, UnsupportedError
from quantize.ir.builder import Declined
from quantize.ir.expressions import call, named
from quantize.ir.graph import FloatNode, LoweredGraph, listed
from quantize.ir.ops import Op, Tensor
from quantize.kernels import LOWERINGS
from quantize.kernels import floats as in_float
from quantize.kernels.builder import RECOGNISERS, Builder, Claim, tensor_of
from quantize.kernels.logic import final_readers
from quantize.passes.lowering import control, exact_indices, islands
from quantize.passes.lowering.region import Region, is_random
from quantize.settings import Settings

_LOOP = "it is a loop that cannot be unrolled, as its length is open or depends on the data"
_BRANCH = "it is a branch that depends on the data"
_CONTROL = {
    **dict.fromkeys(["While", "StatelessWhile"], _LOOP),
    **dict.fromkeys(["If", "StatelessIf", "Case", "StatelessCase"], _BRANCH),
    "Merge": "it joins a loop or branch that depends on the data, and passes no gradient",
}
_PLUMBING = frozenset({"Const", "Enter", "Exit", "LoopCond", "NextIteration", "Switch"})


def lower(
    graph: Graph, inputs: Sequence[str], outputs: Sequence[str], settings: Settings, states: int = 0
) -> LoweredGraph:
    """Returns the ops from inputs to outputs. `floats` lists the nodes that islands compute."""
    sources, results = ([graph.value(name) for name in names] for names in (inputs, outputs))
    region = Region(graph, sources, results)
    _check_rules(region, settings)
    lowerer = _Lowerer(region, settings, _bound_to_float(region))
    ops = lowerer.ops()
    if kept := {**lowerer.floats, **_excluded(region, settings, ops, lowerer.floats)}:
        for node in exact_indices.before_casts(region, kept):
            kept.setdefault(
                node, FloatNode(node.name, node.op, exact_indices.REASON, is_drawn_in=True)
            )
        rest = [op for op in ops if graph.nodes[op.layer] not in kept]
        for node, reason in islands.drawn_in(region, rest, kept).items():
            kept[node] = FloatNode(node.name, node.op, reason, is_drawn_in=True)
        lowerer = _Lowerer(region, settings, kept)
        ops = lowerer.ops()
    constants = {value: _constant_output(value) for value in results if region.is_static(value)}
    ops += tuple(constants.values())
    first = tuple(map(lowerer.tensor, sources))
    last = tuple(constants[v].outputs[0] if v in constants else lowerer.tensor(v) for v in results)
    if lowerer.floats:
        ops = islands.merged(region, ops, lowerer.floats, lowerer.tensor)
        ops, first, last = islands.with_edges(ops, first, last, states)
    floats = tuple(lowerer.floats[node] for node in region.nodes if node in lowerer.floats)
    return LoweredGraph(ops, first, last, states, floats)


def _constant_output(value: Value) -> Op:
    """Returns an op for an output that the weights and the inputs' shapes settle."""
    output = islands.edge_tensor(value).derived("constant")
    operands = named(value.name), call("shape", named(value.name))
    return Op("RESHAPE", operands, (output,), nodes=(value.node.name,))


def _bound_to_float(region: Region) -> dict[Node, FloatNode]:
    """Returns the nodes that stay float whatever kernels there are."""
    floats = {}
    for node in (node for clump in region.clumps for node in clump):
        is_loose = not region.loose.isdisjoint(control.results(node))
        if is_loose and region.loose.isdisjoint(node.inputs) and node.op not in _PLUMBING:
            floats[node] = FloatNode(node.name, node.op, "its result's size depends on the data")
        elif node.op in LOWERINGS or node.op in _PLUMBING:
            reason = "it is part of a loop or branch, or of work whose size depends on the data"
            floats[node] = FloatNode(node.name, node.op, reason, is_drawn_in=True)
    return floats


def _excluded(
    region: Region, settings: Settings, ops: Sequence[Op], floats: Iterable[Node]
) -> dict[Node, FloatNode]:
    """Returns what rules keep float: whole layers, with what would have been folded into them."""
    excluded = {}
    for names in dict.fromkeys([*(s.nodes for s in ops), *((node.name,) for node in floats)]):
        if (rule := settings.rule_for(*names)).keep_float:
            reason = f"the rule {rule.pattern!r} asks for it"
            for node in map(region.graph.node, names):
                if node.op != "Identity":  # Training may put dropout there.
                    excluded[node] = FloatNode(node.name, node.op, reason, is_requested=True)
    return excluded


def float_lines(floats: Iterable[FloatNode]) -> list[str]:
    """Describes what stays float, with a line for each reason."""
    kinds = collections.defaultdict(list)
    for node in floats:
        is_cause = not (node.is_requested or node.is_drawn_in)
        kinds[node.reason, is_cause and node.op].append(node)
    lines = []
    for (reason, _), nodes in kinds.items():
        ops = list(dict.fromkeys(node.op for node in nodes))
        lines.append(f"{listed(ops)} at {listed([node.name for node in nodes])}: {reason}")
    return lines


def refuse_floats(floats: Sequence[FloatNode], settings: Settings) -> None:
    """Raises one error for all that stays float without the user's consent."""
    unasked = [node for node in floats if not (node.is_requested or node.is_drawn_in)]
    if unasked and not (settings.allow_float or settings.has_float_activations):
        lines = [f"  {line}." for line in float_lines(unasked)]
        raise UnsupportedError(
            f"These ops cannot be made integer for the target {settings.target!r}:\n"
            + "\n".join(lines)
            + "\nChange them, cut them off with `inputs` and `outputs`, or let them stay float "
            "with `allow_float`." + control.unrolling_hint(node.op for node in unasked)
        )


def _check_rules(region: Region, settings: Settings) -> None:
    names = [node.name for node in region.nodes]
    for rule in settings.rules:
        if not any(map(rule.matches, names)):
            parts = sorted({part for name in names for part in name.split("/")})
            raise QuantizeError(
                f"The rule {rule.pattern!r} matches no layer.{suggestion(rule.pattern, parts)} "
                "`quantize inspect` lists the layers' names."
            )


def _finds_id(node: Node) -> bool:
    """Says whether a node compares floats with a whole number, as a padding mask does."""
    if node.op not in ("Equal", "NotEqual") or node.inputs[0].dtype != "float32":
        return False
    number = node.inputs[1].constant
    return number is not None and bool((number % 1 == 0).all())


class _Lowerer:
    def __init__(self, region: Region, settings: Settings, floats: dict[Node, FloatNode]) -> None:
        self.region = region
        self.settings = settings
        self.floats = floats
        region.taken = set(floats)
        self._is_float = settings.has_float_activations
        retypable = () if self._is_float else region.inputs
        self._retyped = {v: t for v in retypable if (t := self._retyped_input(v))}

    def _retyped_input(self, value: Value) -> Tensor | None:
        """Takes token ids that are declared float as integers, and the reverse for measurements."""
        declared = islands.edge_tensor(value)
        is_past_moves = declared.is_real and not self.floats
        readers = final_readers(value, self.region) if is_past_moves else self.region.readers(value)
        casts = [node for node in readers if node.op == "Cast"]
        if not casts or any(node in self.floats for node in readers):
            return None
        (dtype, *others) = {node.attr("DstT").name for node in casts}
        if not all(node in casts or (dtype == "int32" and _finds_id(node)) for node in readers):
            return None
        is_ids = declared.is_real and dtype in ("int32", "int64")
        later = (reader for node in casts for reader in final_readers(node.output(), self.region))
        is_cast_back = any(node.op == "Cast" and node.attr("DstT").is_integer for node in later)
        is_exact = is_cast_back or declared.dtype in ("uint8", "bool")
        is_measured = dtype == "float32" and not is_exact
        is_retyped = not others and (is_ids or is_measured)
        return dataclasses.replace(declared, dtype=dtype) if is_retyped else None

    def tensor(self, value: Value) -> Tensor:
        return self._retyped.get(value) or islands.edge_tensor(value)

    def _builder(self, node: Node, claim: Claim | None = None) -> Builder:
        kind = in_float.FloatBuilder if self._is_float else Builder
        builder = kind(self.region, node, self.settings, claim.nodes if claim else ())
        builder.stand_ins.update(self._retyped)
        return builder

    def _claims(self) -> dict[Node, Claim]:
        """Finds the patterns of several nodes, from the outputs back, so the longest wins."""
        claims = {}
        taken = self.region.taken
        for root in reversed(self.region.nodes):
            is_skipped = root in taken or (self._is_float and root.op in in_float.UNCLAIMED)
            recognisers = () if is_skipped else RECOGNISERS.get(root.op, ())
            found = [
                claim
                for recognise in recognisers
                if (claim := recognise(root, self._builder(root)))
                and taken.isdisjoint(claim.nodes)
                and not self._escapes(claim, root)
            ]
            if found:
                claims[root] = max(found, key=lambda claim: len(claim.nodes))
                taken.update(claims[root].nodes)
        return claims

    def _escapes(self, claim: Claim, root: Node) -> bool:
        inner = (
            value for node in claim.nodes if node is not root for value in control.results(node)
        )
        return any(r not in claim.nodes for value in inner for r in self.region.readers(value))

    def ops(self) -> tuple[Op, ...]:
        claims = self._claims()
        ops: list[Op] = []
        for node in self.region.nodes:
            claim = claims.get(node)
            if claim is None and node in self.region.taken:
                continue
            builder = self._builder(node, claim)
            try:
                ops += self._lower(node, claim, builder)
                self.region.taken.update(builder.nodes)
            except Declined as reason:
                for declined in claim.nodes if claim else [node]:
                    self.floats[declined] = FloatNode(declined.name, declined.op, str(reason))
        return tuple(ops)

    def _lower(self, node: Node, claim: Claim | None, builder: Builder) -> list[Op]:
        lower = claim.lower if claim else LOWERINGS.get(node.op)
        if self._is_float and not claim:
            lower = in_float.lowering_of(node, builder) or lower
        if is_random(node):
            raise Declined("it draws random numbers at inference")
        if node.op in _CONTROL:
            raise Declined(_CONTROL[node.op])
        if lower is None:
            raise Declined("LiteRT has no integer kernel for it")
        results = lower(node, builder)
        results = [results] if isinstance(results, Tensor) else results
        if any(
            v.index >= len(results) and self.region.readers(v)
            for v in control.results(builder.last)
        ):
            raise Declined("only its first output has an integer form")
        made = {tensor for op in builder.ops for tensor in op.outputs}
        names: dict[Tensor, Tensor] = {}
        for index, result in enumerate(results):
            result = result if result in made else builder.emit("IDENTITY", result)
            value = builder.last.output(index)
            names[result] = dataclasses.replace(tensor_of(value), dtype=result.dtype)
            if result.dtype != tensor_of(value).dtype:
                self._retyped[value] = names[result]
        nodes = tuple(covered.name for covered in builder.nodes)
        if _finds_id(node) and builder.tensor(node.inputs[0]).dtype == "int32":
            ids, wanted = builder.ops[-1].inputs
            builder.ops[-1] = builder.ops[-1].replace(inputs=(ids, call("int32", wanted)))
        return [op.renamed(names).replace(nodes=nodes) for op in builder.ops]
