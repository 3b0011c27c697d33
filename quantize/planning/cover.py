"""Covers a graph with kernels, leaving widths and ranges open."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterable, Mapping, Sequence

from graph_transforms.errors import suggestion
from graph_transforms.graph import Graph, Node, Value
from quantize.errors import QuantizeError, UnsupportedError
from quantize.kernels import LOWERINGS
from quantize.kernels.builder import RECOGNISERS, Builder, Claim, Declined, tensor_of
from quantize.kernels.expressions import call, named
from quantize.kernels.logic import final_readers
from quantize.kernels.steps import Step, Tensor
from quantize.planning import control, islands
from quantize.planning.region import Region, is_random
from quantize.settings import Settings

_LOOP = "it is a loop that cannot be unrolled, as its length is open or depends on the data"
_BRANCH = "it is a branch that depends on the data"
_CONTROL = {
    **dict.fromkeys(["While", "StatelessWhile"], _LOOP),
    **dict.fromkeys(["If", "StatelessIf", "Case", "StatelessCase"], _BRANCH),
    "Merge": "it joins a loop or branch that depends on the data, and passes no gradient",
}
_PLUMBING = frozenset({"Const", "Enter", "Exit", "LoopCond", "NextIteration", "Switch"})


@dataclasses.dataclass(frozen=True)
class FloatNode:
    """A node that stays float, and why."""

    name: str
    op: str
    reason: str
    is_requested: bool = False  # By a rule.
    is_drawn_in: bool = False  # By another node that stays float, whose consent covers both.


@dataclasses.dataclass(frozen=True)
class Cover:
    steps: tuple[Step, ...]
    # A stateful model's last `states` inputs and outputs pair up.
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    states: int = 0
    floats: tuple[FloatNode, ...] = ()
    narrow_roots: tuple[str, ...] = ()  # The results of those RSQRT steps that 8 bits hold.
    is_revised: bool = False  # Whether revision 1 would have given other steps or variables.


def cover(
    graph: Graph, inputs: Sequence[str], outputs: Sequence[str], settings: Settings, states: int = 0
) -> Cover:
    """Returns the steps from inputs to outputs. `floats` lists the nodes that islands compute."""
    sources, results = ([graph.value(name) for name in names] for names in (inputs, outputs))
    region = Region(graph, sources, results)
    _check_rules(region, settings)
    coverer = _Coverer(region, settings, _bound_to_float(region))
    steps = coverer.steps()
    if kept := {**coverer.floats, **_excluded(region, settings, steps, coverer.floats)}:
        rest = [step for step in steps if graph.nodes[step.layer] not in kept]
        for node, reason in islands.drawn_in(region, rest, kept).items():
            kept[node] = FloatNode(node.name, node.op, reason, is_drawn_in=True)
        coverer = _Coverer(region, settings, kept)
        steps = coverer.steps()
    constants = {value: _constant_output(value) for value in results if region.is_static(value)}
    steps += tuple(constants.values())
    first = tuple(map(coverer.tensor, sources))
    last = tuple(constants[v].outputs[0] if v in constants else coverer.tensor(v) for v in results)
    if coverer.floats:
        steps = islands.merged(region, steps, coverer.floats, coverer.tensor)
        steps, first, last = islands.with_edges(steps, first, last, states)
    floats = tuple(coverer.floats[node] for node in region.nodes if node in coverer.floats)
    return Cover(steps, first, last, states, floats, is_revised=coverer.is_revised)


def _constant_output(value: Value) -> Step:
    """Returns a step for an output that the weights and the inputs' shapes settle."""
    output = dataclasses.replace(islands.edge_tensor(value), name=f"{value.name}#constant")
    operands = named(value.name), call("shape", named(value.name))
    return Step("RESHAPE", operands, (output,), nodes=(value.node.name,))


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
    region: Region, settings: Settings, steps: Sequence[Step], floats: Iterable[Node]
) -> dict[Node, FloatNode]:
    """Returns what rules keep float: whole layers, with what would have been folded into them."""
    excluded = {}
    for names in dict.fromkeys([*(s.nodes for s in steps), *((node.name,) for node in floats)]):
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


def listed(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def refuse_floats(floats: Sequence[FloatNode], settings: Settings) -> None:
    """Raises one error for all that stays float without the user's consent."""
    unasked = [node for node in floats if not (node.is_requested or node.is_drawn_in)]
    if unasked and not settings.allow_float:
        lines = [f"  {line}." for line in float_lines(unasked)]
        raise UnsupportedError(
            f"These ops cannot be made integer for the target {settings.target!r}:\n"
            + "\n".join(lines)
            + "\nChange them, cut them off with `inputs` and `outputs`, or let them stay float "
            "with `allow_float`."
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


class _Coverer:
    def __init__(self, region: Region, settings: Settings, floats: dict[Node, FloatNode]) -> None:
        self.region = region
        self.settings = settings
        self.floats = floats
        self.is_revised = False
        region.taken = set(floats)
        self._retyped = {v: t for v in region.inputs if (t := self._retyped_input(v))}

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

    def _builder(self, node: Node) -> Builder:
        builder = Builder(self.region, node, self.settings)
        builder.stand_ins.update(self._retyped)
        return builder

    def _claims(self) -> dict[Node, Claim]:
        """Finds the patterns of several nodes, from the outputs back, so the longest wins."""
        claims = {}
        taken = self.region.taken
        for root in reversed(self.region.nodes):
            recognisers = () if root in taken else RECOGNISERS.get(root.op, ())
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

    def steps(self) -> tuple[Step, ...]:
        claims = self._claims()
        steps: list[Step] = []
        for node in self.region.nodes:
            claim = claims.get(node)
            if claim is None and node in self.region.taken:
                continue
            builder = self._builder(node)
            if claim:
                builder.nodes = list(dict.fromkeys(claim.nodes))
            try:
                steps += self._lower(node, claim, builder)
                self.region.taken.update(builder.nodes)
                self.is_revised |= builder.is_revised
            except Declined as reason:
                for declined in claim.nodes if claim else [node]:
                    self.floats[declined] = FloatNode(declined.name, declined.op, str(reason))
        return tuple(steps)

    def _lower(self, node: Node, claim: Claim | None, builder: Builder) -> list[Step]:
        lower = claim.lower if claim else LOWERINGS.get(node.op)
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
        made = {tensor for step in builder.steps for tensor in step.outputs}
        names: dict[Tensor, Tensor] = {}
        for index, result in enumerate(results):
            result = result if result in made else builder.emit("IDENTITY", result)
            value = builder.last.output(index)
            names[result] = dataclasses.replace(tensor_of(value), dtype=result.dtype)
            if result.dtype != tensor_of(value).dtype:
                self._retyped[value] = names[result]
        nodes = tuple(covered.name for covered in builder.nodes)
        if _finds_id(node) and builder.tensor(node.inputs[0]).dtype == "int32":
            ids, wanted = builder.steps[-1].inputs
            builder.steps[-1] = builder.steps[-1].replace(inputs=(ids, call("int32", wanted)))
        return [step.renamed(names).replace(nodes=nodes) for step in builder.steps]


def replaced(cover: Cover, forms: Mapping[Step, Sequence[Step]]) -> Cover:
    """Puts each form in its step's place. With no forms, it returns the cover itself."""
    steps = tuple(part for step in cover.steps for part in forms.get(step, [step]))
    return dataclasses.replace(cover, steps=steps) if forms else cover


def readers_of(steps: Sequence[Step]) -> Mapping[Tensor, list[Step]]:
    readers = collections.defaultdict(list)
    for step in steps:
        for tensor in dict.fromkeys(step.tensors):
            readers[tensor].append(step)
    return readers


def producers_of(steps: Sequence[Step]) -> Mapping[Tensor, Step]:
    return {tensor: step for step in steps for tensor in step.outputs}
