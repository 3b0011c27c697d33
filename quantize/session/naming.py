"""Names the range variables as contrib did, and alike in a training graph and its eval graph."""

from __future__ import annotations

import collections
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

import tensorflow as tf

from graph_transforms.graph import Node, Value, reachable
from quantize.session.inference import Inference
from quantize.session.layers import KEEPS_RANGE, LINEAR, MOVES, OPAQUE, PASSAGE, Layer, find_layers
from quantize.session.network import Network
from quantize.sources.stateless import VARIABLE_OPS

_LONE_TOWER = re.compile(r"((tower|clone|replica)_?\d*/)?")
_NUMBER = re.compile(r"_\d+$")
# contrib numbered the ranges of one scope in this order, and within each in the graph's.
_BEFORE_SUM, _BEFORE_ACTIVATION, _BEFORE_NOTHING, _OTHER = range(4)


class RangeName(NamedTuple):
    own: str
    contrib: str  # It differs where it depends on towers and the like.
    is_optional: bool  # Whether an eval graph may have the tensor though training had not.


class _Request(NamedTuple):
    place: tuple[int, int]  # In the numbering.
    key: object  # Equal where towers compute the same.
    values: list[Value]
    stem: RangeName


def _scope(name: str) -> str:
    """Returns a name's scope, with its slash."""
    return name[: name.rfind("/") + 1]


class RangeNames:
    """`all` lists the ranges of some of a network's nodes, in the order of their numbering."""

    def __init__(self, form: Inference, network: Network, nodes: Collection[Node]) -> None:
        self._form, self._network = form, network
        self._order = {node: i for i, node in enumerate(form.view)}
        self._producers: dict[Value, Layer] = {}
        self._readers: dict[Value, list[Layer]] = collections.defaultdict(list)
        self._origins: dict[Value, Value] = {}  # Looks through ops that change nothing.
        self._keys: dict[Layer | None, int] = {None: -1}
        self._numbers: dict[object, int] = {}
        self._nearest: dict[Layer | None, Layer] = {}  # The last linear layer so far.
        self._twins: dict[int, list[Layer]] = collections.defaultdict(list)
        layers = [layer for layer in find_layers(network, nodes) if self._visit(layer)]
        self._towers = sorted(set(filter(None, map(self._tower, self._twins.values()))))
        self._join_names = self._number_joins()

        self._names: dict[Value, RangeName] = {}
        given: dict[object, RangeName] = {}
        counts: collections.Counter[str] = collections.Counter()
        for _, key, values, stem in sorted(self._requests(layers), key=lambda r: r.place):
            if key not in given:
                own = self._without_tower(stem.own)
                suffix = f"_{counts[own]}" if counts[own] else ""
                counts[own] += 1
                given[key] = stem._replace(own=own + suffix, contrib=stem.contrib + suffix)
            self._names.update(dict.fromkeys(values, given[key]))
        self.all = list(given.values())

    def find(self, value: Value) -> RangeName | None:
        """Returns the range that holds a value, or the one that was reshaped into it."""
        while value not in self._names and value.node.op in MOVES:
            value = value.node.inputs[value.index]
        return self._names.get(value)

    def _inputs(self, layer: Layer) -> list[Value]:
        return [self._origins.get(x, x) for x in layer.inputs]

    def _visit(self, layer: Layer) -> bool:
        """Links a layer to those before it. Says whether it is one that changes values."""
        inputs = self._inputs(layer)
        if layer.kind == PASSAGE:
            self._origins[layer.output] = inputs[0]
        if layer.kind in (PASSAGE, OPAQUE):
            return False
        weights = self._variables(layer)
        before = list(map(self._producers.get, inputs))
        # Two like ops on one tensor, such as two slices, are not each other's twins.
        place = sum(other.kind == layer.kind for other in self._readers[inputs[0]] if not weights)
        sources = tuple((self._keys[b], b and x.index) for b, x in zip(before, inputs))
        key = layer.kind, layer.is_activated, weights, sources, place
        self._keys[layer] = self._numbers.setdefault(key, len(self._numbers))
        if (
            nearest := layer
            if weights
            else next(filter(None, map(self._nearest.get, before)), None)
        ):
            self._nearest[layer] = nearest
        if weights:
            self._twins[self._keys[layer]].append(layer)
        for x in dict.fromkeys(inputs):
            self._readers[x].append(layer)
        self._producers.update(dict.fromkeys(layer.outputs, layer))
        return True

    def _variables(self, layer: Layer) -> tuple[str, ...]:
        if (slot := self._network.layers.get(linear := layer.nodes[0])) is None:
            return ()
        weights = linear.inputs[0 if slot == 1 else 1].node
        found = reachable([weights], lambda node: [value.node for value in node.inputs])
        return tuple(node.name for node in found if node.op in VARIABLE_OPS)

    def _tower(self, twins: list[Layer]) -> str:
        """Returns the scope that sets the first of several towers apart, unless the model's."""
        if len(twins) < 2:
            return ""
        linear_ops = sorted((layer.nodes[0] for layer in twins), key=self._order.__getitem__)
        first, second = (node.name.split("/") for node in linear_ops[:2])
        depth = next((i for i, (a, b) in enumerate(zip(first, second)) if a != b), 0)
        variable = self._variables(twins[0])[0].split("/")
        is_models = first[depth] in (_NUMBER.sub("", second[depth]), *variable)
        return "" if is_models or depth == len(first) - 1 else "/".join(first[: depth + 1]) + "/"

    def _without_tower(self, name: str) -> str:
        prefix = next((p for p in self._towers if name.startswith(p)), None)
        return name.removeprefix(prefix) if prefix else _LONE_TOWER.sub("", name, count=1)

    def _number_joins(self) -> dict[Node, str]:
        """Numbers sums and products as if the graph held no others, as in its preprocessing."""
        counts: collections.Counter[str] = collections.Counter()
        names = {}
        joins = (node for node in self._network.nodes if node.op in ("Add", "AddV2", "Mul"))
        for node in sorted(joins, key=self._order.__getitem__):
            stem = _NUMBER.sub("", node.name)
            is_automatic = stem.rpartition("/")[2].lower() in ("add", "mul")
            number = counts[stem.lower()]
            counts[stem.lower()] += 1
            names[node] = (f"{stem}_{number}" if number else stem) if is_automatic else node.name
        return names

    def _requests(self, layers: list[Layer]) -> Iterator[_Request]:
        def is_roundable(value: Value) -> bool:
            return value.dtype == tf.float32 and self._form.is_live(value.name)

        for x, readers in list(self._readers.items()):
            if readers and x not in self._producers and is_roundable(x):
                layer = reader = readers[0]
                while layer not in self._nearest and self._readers[layer.output]:
                    layer = self._readers[layer.output][0]
                stem = self._linear_scope(layer) + "input_quant"
                key = self._keys[reader], self._inputs(reader).index(x)
                place = _OTHER, self._order[reader.nodes[0]]
                yield _Request(place, key, [x], RangeName(stem, stem, True))
        for layer in layers:
            if layer.kind != KEEPS_RANGE and is_roundable(layer.output):
                rank, own, contrib = self._stem(layer)
                name = RangeName(own, contrib, layer.kind != LINEAR and not layer.is_join)
                place = rank, self._order[layer.nodes[-1]]
                yield _Request(place, self._keys[layer], list(layer.results()), name)

    def _linear_scope(self, layer: Layer) -> str:
        return _scope(self._nearest[layer].nodes[0].name) if layer in self._nearest else ""

    def _is_activated(self, layer: Layer, *scopes: str) -> bool:
        """An Identity counts, as it did for contrib, unless only an eval graph may have it: as a
        dropout that is off, or to name an output."""
        scopes = (_scope(layer.nodes[0].name), *scopes)

        def counts(node: Node) -> bool:
            scope = _scope(node.name)
            is_named = _NUMBER.sub("", node.name) != f"{scope}Identity"
            is_inside = any(reader in self._network.nodes for reader in node.consumers)
            return scope in scopes and "dropout" not in node.name and (is_inside or not is_named)

        readers = layer.nodes[-1].consumers
        return layer.is_activated or any(n.op == "Identity" and counts(n) for n in readers)

    def _summed(self, layer: Layer) -> list[Layer]:
        """Returns the linear layers that a layer adds up, if it is a residual sum."""
        terms = self._inputs(layer) if layer.kind == "add" and len(layer.inputs) == 2 else []
        return [term for term in map(self._producers.get, terms) if term and term.kind == LINEAR]

    def _bypassed(self, layer: Layer) -> Layer | None:
        """Returns the layer whose bias a sum reads, if an activation follows that sum."""
        for term in self._summed(layer):
            is_bare = len(term.nodes) > 1 and not self._is_activated(term)
            if is_bare and self._is_activated(layer, _scope(term.nodes[0].name)):
                return term
        return None

    def _stem(self, layer: Layer) -> tuple[int, str, str]:
        """Returns a range's rank in the numbering, the name that it asks for, and contrib's."""
        last = layer.nodes[-1]
        is_linear = layer.kind == LINEAR and last.op != "Mul"
        if found := self._linear_stem(layer) if is_linear else self._sum_stem(layer):
            return *found, found[1]
        if last not in self._join_names:
            stem = f"{self._linear_scope(layer)}{layer.kind}_quant"
            return _OTHER, stem, stem
        # In TensorFlow 1, `tf.add` made an Add and the operator an AddV2.
        op = "Add" if last.name.rpartition("/")[2].startswith("Add") else last.op
        ending = f"/activation_{op}_quant"
        return _OTHER, self._join_names[last] + ending, last.name + ending

    def _linear_stem(self, layer: Layer) -> tuple[int, str]:
        scope, readers = _scope(layer.nodes[0].name), self._readers[layer.output]
        if self._is_activated(layer):
            feeds_sum = any(map(self._summed, readers))
            return _BEFORE_SUM if feeds_sum else _BEFORE_ACTIVATION, scope + "act_quant"
        if layer in map(self._bypassed, readers):
            return _BEFORE_ACTIVATION, scope + "conv_quant"
        if len(layer.nodes) > 1 or layer.nodes[0].op == "DepthwiseConv2dNative":
            return _BEFORE_NOTHING, scope + "act_quant"
        return _OTHER, scope + "act_quant"

    def _sum_stem(self, layer: Layer) -> tuple[int, str] | None:
        if term := self._bypassed(layer):
            return _BEFORE_ACTIVATION, _scope(_scope(term.nodes[0].name)[:-1]) + "act_quant"
        if not layer.is_activated and any(map(self._is_activated, self._summed(layer))):
            return _BEFORE_SUM, _scope(layer.nodes[0].name) + "post_activation_bypass_quant"
        return None
