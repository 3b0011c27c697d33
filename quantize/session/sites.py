"""Names the range variables as contrib did, and alike in a training graph and its eval graph."""

from __future__ import annotations

import collections
import re
from collections.abc import Mapping

from graph_transforms.graph import Node, reachable
from quantize.ir.ops import Op, Tensor
from quantize.ir.plan import Plan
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
        self._producers: dict[Tensor, Op] = {}
        self._readers: dict[Tensor, list[Op]] = collections.defaultdict(list)
        self._origins: dict[Tensor, Tensor] = {}  # Looks through ops that change nothing.
        self._keys: dict[Tensor, int] = {}  # Equal where towers compute the same.
        self._layers: dict[Tensor, Op | None] = {}  # The nearest linear op before a tensor.
        self._numbers: dict[object, int] = {}
        self._twins: dict[int, list[Op]] = collections.defaultdict(list)
        for op in plan.ops:
            self._visit(op)
        self._prefixes = sorted(set(filter(None, map(self._tower, self._twins.values()))))
        self._ranks = self._rank_ops()

        wishes = [
            (x, *self._input_wish(x)) for x in plan.inputs if x in places and self._readers[x]
        ]
        for op in filter(in_place.has_own_range, plan.ops):
            for y in op.outputs:
                if y in places and not plan.range_of(y).fixed:
                    wishes.append((y, self._keys[y], *self._wish(op)))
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

    def _visit(self, op: Op) -> None:
        inputs = [self._origins.get(x, x) for x in op.tensors]
        is_placed = op.outputs[0] == self._places.get(inputs[0])
        if op.kernel in ("IDENTITY", "QUANTIZE") or is_placed:
            self._origins[op.outputs[0]] = inputs[0]
            return
        parts = in_place.unfolded(op)
        weights = self._variables(in_place.source_of(parts[0])) if parts else ()
        sources = tuple(self._keys.get(x, -1) for x in inputs)
        layer = op if weights else next(filter(None, map(self._layers.get, inputs)), None)
        # Two like ops on one tensor, such as two slices, are not each other's twins.
        place = sum(other.kernel == op.kernel for other in self._readers[inputs[0]] if not weights)
        for x in dict.fromkeys(inputs):
            self._readers[x].append(op)
        for index, y in enumerate(op.outputs):
            key = (op.kernel, op.activation, weights, sources, place, index)
            self._keys[y] = self._numbers.setdefault(key, len(self._numbers))
            self._producers[y], self._layers[y] = op, layer
        if weights:
            self._twins[self._keys[op.outputs[0]]].append(op)

    def _variables(self, tensor: str) -> tuple[str, ...]:
        start = self._nodes[tensor.rpartition(":")[0]]
        found = reachable([start], lambda node: [value.node for value in node.inputs])
        return tuple(node.name for node in found if node.op in VARIABLE_OPS)

    def _linear(self, op: Op) -> Node:
        nodes = [self._nodes[name] for name in op.nodes]
        return next((node for node in nodes if node in self._network.layers), nodes[0])

    def _tower(self, twins: list[Op]) -> str:
        """Returns the scope that sets the first of several towers apart, unless the model's."""
        first, *others = sorted((self._linear(op).name for op in twins), key=self._order.get)  # type: ignore[arg-type]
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
        op = reader = self._readers[x][0]
        key = self._keys[op.outputs[0]], [self._origins.get(t, t) for t in op.tensors].index(x)
        while not self._layers[op.outputs[0]] and self._readers[op.outputs[0]]:
            op = self._readers[op.outputs[0]][0]
        stem = self._layer_scope(op.outputs[0]) + "input_quant"
        return key, (_OTHER, self._order[reader.layer]), stem, stem

    def _layer_scope(self, tensor: Tensor) -> str:
        layer = self._layers.get(tensor)
        return _scope(self._linear(layer).name) if layer else ""

    def _is_activated(self, op: Op, *scopes: str) -> bool:
        """An Identity counts, as it did for contrib, unless only an eval graph may have it: as a
        dropout that is off, or to name an output."""

        def counts(node: Node) -> bool:
            scope = _scope(node.name)
            is_named = _NUMBER.sub("", node.name) != f"{scope}Identity"
            is_inside = any(reader in self._network.nodes for reader in node.consumers)
            return scope in scopes and "dropout" not in node.name and (is_inside or not is_named)

        readers = self._nodes[op.nodes[-1]].consumers
        return bool(op.activation) or any(n.op == "Identity" and counts(n) for n in readers)

    def _bypassed(self, op: Op) -> Op | None:
        """Returns the layer whose bias a sum reads, if an activation follows that sum."""
        if op.kernel != "ADD" or len(op.tensors) != 2:
            return None
        layers = (self._producers.get(self._origins.get(x, x)) for x in op.tensors)
        for layer in layers:
            if layer and in_place.unfolded(layer) and len(layer.nodes) > 1:
                scope = _scope(self._linear(layer).name)
                is_bare = not self._is_activated(layer, scope)
                if is_bare and self._is_activated(op, _scope(op.layer), scope):
                    return layer
        return None

    def _wish(self, planned: Op) -> tuple[tuple[int, int], str, str]:
        """Returns a site's place in the numbering, the name that it asks for, and contrib's."""
        last = self._nodes[planned.nodes[-1]]
        is_layer = bool(in_place.unfolded(planned)) and last.op != "Mul"
        kind, stem = self._layer_wish(planned) if is_layer else self._join_wish(planned)
        place = kind, self._order[last.name]
        if stem:
            return place, stem, stem
        joins = [name for name in planned.nodes if name in self._ranks]
        if planned.activation or not joins or last.name != joins[-1] or planned.kernel == "SUB":
            stem = f"{self._layer_scope(planned.outputs[0])}{planned.kernel.lower()}_quant"
            return place, stem, stem
        # In TensorFlow 1, `tf.add` made an Add and the operator an AddV2.
        op = "Add" if last.name.rpartition("/")[2].startswith("Add") else last.op
        ending = f"/activation_{op}_quant"
        return place, self._ranks[last.name] + ending, last.name + ending

    def _layer_wish(self, op: Op) -> tuple[int, str]:
        scope = _scope(self._linear(op).name)
        readers = self._readers[op.outputs[0]]
        if self._is_activated(op, scope):
            feeds_sum = any(r.kernel == "ADD" and len(r.tensors) == 2 for r in readers)
            return _BEFORE_SUM if feeds_sum else _BEFORE_ACTIVATION, scope + "act_quant"
        if op in map(self._bypassed, readers):
            return _BEFORE_ACTIVATION, scope + "conv_quant"
        if len(op.nodes) > 1 or op.kernel == "DEPTHWISE_CONV_2D":
            return _BEFORE_NOTHING, scope + "act_quant"
        return _OTHER, scope + "act_quant"

    def _join_wish(self, op: Op) -> tuple[int, str | None]:
        if layer := self._bypassed(op):
            return _BEFORE_ACTIVATION, _scope(_scope(self._linear(layer).name)[:-1]) + "act_quant"
        if op.kernel == "ADD" and len(op.tensors) == 2 and not op.activation:
            for x in op.tensors:
                layer = self._producers.get(self._origins.get(x, x))
                scope = _scope(self._linear(layer).name) if layer else ""
                if layer and in_place.unfolded(layer) and self._is_activated(layer, scope):
                    return _BEFORE_SUM, _scope(op.layer) + "post_activation_bypass_quant"
        return _OTHER, None


def spanned_sites(plan: Plan, names: Mapping[str, object]) -> list[list[str] | None]:
    """Returns, for each range, the tensors with variables that it must hold.

    None marks a range that they do not settle, since it also holds a tensor inside an op.
    """
    members: list[list[str] | None] = [[] for _ in plan.ranges]
    owners = [
        *plan.inputs,
        *(y for s in plan.ops if in_place.has_own_range(s) for y in s.outputs),
    ]
    for tensor in (tensor for tensor in owners if tensor.is_real):
        number = plan.range_numbers[tensor.name]
        known = members[number]
        members[number] = (
            [*known, tensor.name] if known is not None and tensor.name in names else None
        )
    for op in (op for op in plan.ops if op.kernel == "QUANTIZE"):
        source, result = (plan.range_numbers[t.name] for t in (op.tensors[0], op.outputs[0]))
        first, second = members[result], members[source]
        members[result] = None if first is None or second is None else [*first, *second]
    return members
