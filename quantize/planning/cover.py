"""Covers a graph with kernels, leaving widths and ranges open."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Mapping, Sequence

from graph_transforms.errors import suggestion
from graph_transforms.graph import Graph, Node, Value
from quantize.errors import QuantizeError, UnsupportedError
from quantize.kernels import LOWERINGS
from quantize.kernels.builder import RECOGNISERS, Builder, Claim, Declined, tensor_of
from quantize.kernels.steps import Step, Tensor
from quantize.planning.region import Region, is_random
from quantize.settings import Settings


@dataclasses.dataclass(frozen=True)
class FloatNode:
    """A node that stays float, and why."""

    name: str
    op: str
    reason: str
    is_requested: bool = False  # By a rule.


@dataclasses.dataclass(frozen=True)
class Cover:
    steps: tuple[Step, ...]
    # A stateful model's last `states` inputs and outputs pair up.
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    states: int = 0
    floats: tuple[FloatNode, ...] = ()


def cover(
    graph: Graph, inputs: Sequence[str], outputs: Sequence[str], settings: Settings, states: int = 0
) -> Cover:
    """Returns the steps from inputs to outputs. `floats` lists the nodes that have none."""
    region = Region(graph, [graph.value(n) for n in inputs], [graph.value(n) for n in outputs])
    for value in region.outputs:
        if region.is_static(value):
            raise UnsupportedError(
                f"The output {value.name!r} does not depend on the inputs' values. "
                "Leave it out with `outputs`."
            )
    _check_rules(region, settings)
    coverer = _Coverer(region, settings)
    return Cover(
        coverer.steps(),
        tuple(coverer.tensor(graph.value(name)) for name in inputs),
        tuple(coverer.tensor(graph.value(name)) for name in outputs),
        states,
        tuple(coverer.floats[node] for node in region.nodes if node in coverer.floats),
    )


def refuse_floats(floats: Sequence[FloatNode], settings: Settings) -> None:
    """Raises one error for all that stays float without the user's consent."""
    kinds = collections.defaultdict(list)
    for node in floats:
        if not node.is_requested and not settings.allow_float:
            kinds[node.op, node.reason].append(node.name)
    if kinds:
        lines = [
            f"  {op} at {', '.join(names[:3])}"
            + (f" and {len(names) - 3} more" if len(names) > 3 else "")
            + f": {reason}."
            for (op, reason), names in kinds.items()
        ]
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


class _Coverer:
    def __init__(self, region: Region, settings: Settings) -> None:
        self.region = region
        self.settings = settings
        self.floats = {
            node: FloatNode(node.name, node.op, f"the rule {rule.pattern!r} asks for it", True)
            for node in region.nodes
            if (rule := settings.rule_for(node.name)).keep_float
        }
        region.taken.update(self.floats)
        self._retyped = {v: t for v in region.inputs if (t := self._retyped_input(v))}

    def _retyped_input(self, value: Value) -> Tensor | None:
        """Takes token ids that are declared float as integers, and the reverse for measurements."""
        readers = self.region.readers(value)
        if not readers or any(node.op != "Cast" or node in self.floats for node in readers):
            return None
        (dtype, *others) = {tensor_of(node.output()).dtype for node in readers}
        declared = tensor_of(value)
        is_ids = declared.is_real and dtype in ("int32", "int64")
        is_measured = dtype == "float32" and declared.dtype not in ("uint8", "bool")
        is_retyped = not others and (is_ids or is_measured)
        return dataclasses.replace(declared, dtype=dtype) if is_retyped else None

    def tensor(self, value: Value) -> Tensor:
        return self._retyped.get(value) or tensor_of(value)

    def _builder(self, node: Node) -> Builder:
        bits = self.settings.rule_for(node.name).activation_bits or self.settings.activation_bits
        builder = Builder(self.region, node, self.settings.target, bits)
        builder.stand_ins.update(self._retyped)
        return builder

    def _claims(self) -> dict[Node, Claim]:
        """Finds the patterns of several nodes, from the outputs back, so the longest wins."""
        claims = {}
        taken = self.region.taken
        for root in reversed(self.region.nodes):
            for recognise in () if root in taken else RECOGNISERS.get(root.op, ()):
                claim = recognise(root, self._builder(root))
                if claim and taken.isdisjoint(claim.nodes) and not self._escapes(claim, root):
                    claims[root] = claim
                    taken.update(claim.nodes)
                    break
        return claims

    def _escapes(self, claim: Claim, root: Node) -> bool:
        inner = (value for node in claim.nodes if node is not root for value in node.used_outputs)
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
            except Declined as reason:
                for declined in claim.nodes if claim else [node]:
                    self.floats[declined] = FloatNode(declined.name, declined.op, str(reason))
        return tuple(steps)

    def _lower(self, node: Node, claim: Claim | None, builder: Builder) -> list[Step]:
        lower = claim.lower if claim else LOWERINGS.get(node.op)
        if is_random(node):
            raise Declined("it draws random numbers at inference")
        if lower is None:
            raise Declined("LiteRT has no integer kernel for it")
        results = lower(node, builder)
        results = [results] if isinstance(results, Tensor) else results
        if any(
            v.index >= len(results) and self.region.readers(v) for v in builder.last.used_outputs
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
        return [step.renamed(names).replace(nodes=nodes) for step in builder.steps]


def readers_of(steps: Sequence[Step]) -> Mapping[Tensor, list[Step]]:
    readers = collections.defaultdict(list)
    for step in steps:
        for tensor in dict.fromkeys(step.tensors):
            readers[tensor].append(step)
    return readers


def producers_of(steps: Sequence[Step]) -> Mapping[Tensor, Step]:
    return {tensor: step for step in steps for tensor in step.outputs}
