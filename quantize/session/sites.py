"""Names the range variables as contrib did, and alike in a training graph and its eval graph."""

from __future__ import annotations

import collections
import re
from collections.abc import Mapping

from graph_transforms.graph import Node, reachable
from quantize.kernels.steps import Step, Tensor
from quantize.planning.plan import Plan
from quantize.session.inference import Inference
from quantize.session.network import Network
from quantize.simulation import in_place
from quantize.sources.stateless import VARIABLE_OPS

_LONE_TOWER = re.compile(r"((tower|clone|replica)_?\d*/)?")
_NUMBER = re.compile(r"_\d+$")
# contrib numbered the sites of one scope in this order, and within each in the graph's.
_BEFORE_SUM, _BEFORE_ACTIVATION, _BEFORE_NOTHING, _OTHER = range(4)


def _scope(name: str) -> str:
    """Returns a name's scope, with its slash."""
    return name[: name.rfind("/") + 1]


class Namer:
    """`names` gives each site's name, and the one that contrib gave it."""

    def __init__(
        self, plan: Plan, places: Mapping[Tensor, Tensor], form: Inference, network: Network
    ) -> None:
        self._nodes = form.view.nodes
        self._order = {name: i for i, name in enumerate(self._nodes)}
        self._network = network
        self._places = places
        self._producers: dict[Tensor, Step] = {}
        self._readers: dict[Tensor, list[Step]] = collections.defaultdict(list)
        self._origins: dict[Tensor, Tensor] = {}  # Looks through steps that change nothing.
        self._keys: dict[Tensor, int] = {}  # Equal where towers compute the same.
        self._layers: dict[Tensor, Step | None] = {}  # The nearest linear op before a tensor.
        self._numbers: dict[object, int] = {}
        self._twins: dict[int, list[Step]] = collections.defaultdict(list)
        for step in plan.steps:
            self._visit(step)
        self._prefixes = sorted(set(filter(None, map(self._tower, self._twins.values()))))
        self._ranks = self._rank_ops()

        wishes = [
            (x, *self._input_wish(x)) for x in plan.inputs if x in places and self._readers[x]
        ]
        for step in filter(in_place.has_own_range, plan.steps):
            for y in step.outputs:
                if y in places and not plan.range_of(y).fixed:
                    wishes.append((y, self._keys[y], *self._wish(step)))
        self.names: dict[Tensor, tuple[str, str]] = {}
        given: dict[object, tuple[str, str]] = {}
        counts: collections.Counter[str] = collections.Counter()
        for tensor, key, _, stem, contrib_stem in sorted(wishes, key=lambda wish: wish[2]):
            if key not in given:
                stem = self._without_tower(stem)
                suffix = f"_{counts[stem]}" if counts[stem] else ""
                counts[stem] += 1
                given[key] = stem + suffix, contrib_stem + suffix
            self.names[tensor] = given[key]

    def _visit(self, step: Step) -> None:
        inputs = [self._origins.get(x, x) for x in step.tensors]
        is_placed = step.outputs[0] == self._places.get(inputs[0])
        if step.kernel in ("IDENTITY", "QUANTIZE") or is_placed:
            self._origins[step.outputs[0]] = inputs[0]
            return
        parts = in_place.unfolded(step)
        weights = self._variables(in_place.source_of(parts[0])) if parts else ()
        sources = tuple(self._keys.get(x, -1) for x in inputs)
        layer = step if weights else next(filter(None, map(self._layers.get, inputs)), None)
        # Two like steps on one tensor, such as two slices, are not each other's twins.
        place = sum(
            other.kernel == step.kernel for other in self._readers[inputs[0]] if not weights
        )
        for x in dict.fromkeys(inputs):
            self._readers[x].append(step)
        for index, y in enumerate(step.outputs):
            key = (step.kernel, step.activation, weights, sources, place, index)
            self._keys[y] = self._numbers.setdefault(key, len(self._numbers))
            self._producers[y], self._layers[y] = step, layer
        if weights:
            self._twins[self._keys[step.outputs[0]]].append(step)

    def _variables(self, tensor: str) -> tuple[str, ...]:
        start = self._nodes[tensor.rpartition(":")[0]]
        found = reachable([start], lambda node: [value.node for value in node.inputs])
        return tuple(node.name for node in found if node.op in VARIABLE_OPS)

    def _linear(self, step: Step) -> Node:
        nodes = [self._nodes[name] for name in step.nodes]
        return next((node for node in nodes if node in self._network.layers), nodes[0])

    def _tower(self, twins: list[Step]) -> str:
        """Returns the scope that sets the first of several towers apart, unless the model's."""
        first, *others = sorted((self._linear(step).name for step in twins), key=self._order.get)  # type: ignore[arg-type]
        if not others:
            return ""
        depth = next(
            (i for i, (a, b) in enumerate(zip(first.split("/"), others[0].split("/"))) if a != b), 0
        )
        own, other = first.split("/")[depth:], others[0].split("/")[depth:]
        parts = in_place.unfolded(twins[0])
        assert parts
        variable = self._variables(in_place.source_of(parts[0]))[0]
        is_models = own[0] == _NUMBER.sub("", other[0]) or own[0] in variable.split("/")
        return "" if is_models or len(own) == 1 else "/".join(first.split("/")[: depth + 1]) + "/"

    def _without_tower(self, name: str) -> str:
        prefix = next((p for p in self._prefixes if name.startswith(p)), None)
        return name.removeprefix(prefix) if prefix else _LONE_TOWER.sub("", name, count=1)

    def _rank_ops(self) -> dict[str, str]:
        """Numbers sums and products as if the graph held no others, as in its preprocessing."""
        counts: collections.Counter[str] = collections.Counter()
        names = {}
        joins = (n.name for n in self._network.nodes if n.op in ("Add", "AddV2", "Mul"))
        for name in sorted(joins, key=self._order.__getitem__):
            stem = _NUMBER.sub("", name)
            is_automatic = stem.rpartition("/")[2].lower() in ("add", "mul")
            number = counts[stem.lower()]
            counts[stem.lower()] += 1
            names[name] = (f"{stem}_{number}" if number else stem) if is_automatic else name
        return names

    def _input_wish(self, x: Tensor) -> tuple[object, tuple[int, int], str, str]:
        step = reader = self._readers[x][0]
        key = self._keys[step.outputs[0]], [self._origins.get(t, t) for t in step.tensors].index(x)
        while not self._layers[step.outputs[0]] and self._readers[step.outputs[0]]:
            step = self._readers[step.outputs[0]][0]
        stem = self._layer_scope(step.outputs[0]) + "input_quant"
        return key, (_OTHER, self._order[reader.layer]), stem, stem

    def _layer_scope(self, tensor: Tensor) -> str:
        layer = self._layers.get(tensor)
        return _scope(self._linear(layer).name) if layer else ""

    def _is_activated(self, step: Step, *scopes: str) -> bool:
        """An Identity counts, as it did for contrib, unless only an eval graph may have it: as a
        dropout that is off, or to name an output."""

        def counts(node: Node) -> bool:
            scope = _scope(node.name)
            is_named = _NUMBER.sub("", node.name) != f"{scope}Identity"
            is_inside = any(reader in self._network.nodes for reader in node.consumers)
            return scope in scopes and "dropout" not in node.name and (is_inside or not is_named)

        readers = self._nodes[step.nodes[-1]].consumers
        return bool(step.activation) or any(n.op == "Identity" and counts(n) for n in readers)

    def _bypassed(self, step: Step) -> Step | None:
        """Returns the layer whose bias a sum reads, if an activation follows that sum."""
        if step.kernel != "ADD" or len(step.tensors) != 2:
            return None
        layers = (self._producers.get(self._origins.get(x, x)) for x in step.tensors)
        for layer in layers:
            if layer and in_place.unfolded(layer) and len(layer.nodes) > 1:
                scope = _scope(self._linear(layer).name)
                is_bare = not self._is_activated(layer, scope)
                if is_bare and self._is_activated(step, _scope(step.layer), scope):
                    return layer
        return None

    def _wish(self, step: Step) -> tuple[tuple[int, int], str, str]:
        """Returns a site's place in the numbering, the name that it asks for, and contrib's."""
        last = self._nodes[step.nodes[-1]]
        is_layer = bool(in_place.unfolded(step)) and last.op != "Mul"
        kind, stem = self._layer_wish(step) if is_layer else self._join_wish(step)
        place = kind, self._order[last.name]
        if stem:
            return place, stem, stem
        joins = [name for name in step.nodes if name in self._ranks]
        if step.activation or not joins or last.name != joins[-1] or step.kernel == "SUB":
            stem = f"{self._layer_scope(step.outputs[0])}{step.kernel.lower()}_quant"
            return place, stem, stem
        # In TensorFlow 1, `tf.add` made an Add and the operator an AddV2.
        op = "Add" if last.name.rpartition("/")[2].startswith("Add") else last.op
        ending = f"/activation_{op}_quant"
        return place, self._ranks[last.name] + ending, last.name + ending

    def _layer_wish(self, step: Step) -> tuple[int, str]:
        scope = _scope(self._linear(step).name)
        readers = self._readers[step.outputs[0]]
        if self._is_activated(step, scope):
            feeds_sum = any(r.kernel == "ADD" and len(r.tensors) == 2 for r in readers)
            return _BEFORE_SUM if feeds_sum else _BEFORE_ACTIVATION, scope + "act_quant"
        if step in map(self._bypassed, readers):
            return _BEFORE_ACTIVATION, scope + "conv_quant"
        if len(step.nodes) > 1 or step.kernel == "DEPTHWISE_CONV_2D":
            return _BEFORE_NOTHING, scope + "act_quant"
        return _OTHER, scope + "act_quant"

    def _join_wish(self, step: Step) -> tuple[int, str | None]:
        if layer := self._bypassed(step):
            return _BEFORE_ACTIVATION, _scope(_scope(self._linear(layer).name)[:-1]) + "act_quant"
        if step.kernel == "ADD" and len(step.tensors) == 2 and not step.activation:
            for x in step.tensors:
                layer = self._producers.get(self._origins.get(x, x))
                scope = _scope(self._linear(layer).name) if layer else ""
                if layer and in_place.unfolded(layer) and self._is_activated(layer, scope):
                    return _BEFORE_SUM, _scope(step.layer) + "post_activation_bypass_quant"
        return _OTHER, None


def spanned_sites(plan: Plan, names: Mapping[str, object]) -> list[list[str] | None]:
    """Returns, for each range, the tensors with variables that it must hold.

    None marks a range that they do not settle, since it also holds a tensor inside an op.
    """
    members: list[list[str] | None] = [[] for _ in plan.ranges]
    owners = [
        *plan.inputs,
        *(y for s in plan.steps if in_place.has_own_range(s) for y in s.outputs),
    ]
    for tensor in (tensor for tensor in owners if tensor.is_real):
        number = plan.range_numbers[tensor.name]
        known = members[number]
        members[number] = (
            [*known, tensor.name] if known is not None and tensor.name in names else None
        )
    for step in (step for step in plan.steps if step.kernel == "QUANTIZE"):
        source, result = (plan.range_numbers[t.name] for t in (step.tensors[0], step.outputs[0]))
        first, second = members[result], members[source]
        members[result] = None if first is None or second is None else [*first, *second]
    return members
