"""Merges a model's training trace into its inference graph, by structure.

The merged graph is built along the training trace. A node that inference also has, its twin, is
copied once for each time that training runs it. Where the two modes feed a twin differently, an
Identity on that edge carries the inference value and has a detour to the training one. So the
graph computes inference as it stands and training with its detours, whatever the matching finds.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from graph_transforms.affine import SHAPE_READERS
from graph_transforms.duplicates import attribute_digest
from graph_transforms.graph import Graph, Node, Value, execution_order, reachable
from graph_transforms.signatures import output_types
from quantize.errors import ModelError
from quantize.ir.program import Training
from quantize.sources.source import Draft


class _Origin(NamedTuple):
    """The inference value that a training value equals or perturbs."""

    twin: Value  # In the inference graph.
    instance: Value  # In the merged graph.


def merge(inference: Draft, training: Draft) -> tuple[Draft, Training]:
    """Returns the merged graph, whose outputs are those of `inference`, and what training adds.

    Raises:
      ModelError: where the two modes use the weights differently.
    """
    if len(training.output_names) != len(inference.output_names):
        raise ModelError(
            f"it returns {len(training.output_names)} outputs in training and "
            f"{len(inference.output_names)} in inference. Return the same ones in both, and "
            "express the others with `add_loss`"
        )
    return _Merger(inference, training).run()


def _downstream(nodes: Iterable[Node]) -> dict[Node, None]:
    """Returns the nodes that depend on the numbers in `nodes`, and not just on their shapes."""
    return reachable(nodes, lambda n: [c for c in n.consumers if c.op not in SHAPE_READERS])


def _upstream(values: Iterable[Value]) -> dict[Node, None]:
    return reachable((value.node for value in values), lambda node: node.producers)


def _placeholders(graph: Graph, names: Iterable[str]) -> list[Node]:
    nodes = (graph.nodes.get(name) for name in names)
    return [node for node in nodes if node is not None and node.op == "Placeholder"]


def _operation(node: Node) -> Hashable:
    return node.name if node.op == "Placeholder" else (node.op, attribute_digest(node))


class _Merger:
    def __init__(self, inference: Draft, training: Draft) -> None:
        self.inference, self.training = inference, training
        graph = inference.graph
        self.merged = Graph()
        self.merged.versions = graph.versions
        libraries = (*graph.library.function, *training.graph.library.function)
        self.merged.library.function.extend({f.signature.name: f for f in libraries}.values())

        self.position = {node: index for index, node in enumerate(graph.sorted_nodes())}
        self.twins = {(_operation(node), *node.inputs): node for node in self.position}
        self.data = [*(end.tensor for end in inference.inputs), *inference.written]
        self.activations = _downstream(_placeholders(graph, self.data))
        self.per_sample = reachable(self.activations, lambda node: node.consumers)
        trainable = [name for name, variable in inference.variables.items() if variable.trainable]
        self.weights = self._parameters(trainable)
        self.parameters = self._parameters(inference.variables)

        count = len(training.output_names)
        first_write = count + training.loss_count
        self.outputs = training.graph.outputs[:count]
        first_mask = first_write - len(training.masked)
        self.losses = training.graph.outputs[count:first_mask]
        self.masks = dict(zip(training.masked, training.graph.outputs[first_mask:first_write]))
        self.writes = dict(zip(training.written, training.graph.outputs[first_write:]))
        self.on_path = _upstream(self.outputs)
        self.statistics = self._find_statistics()

        self.instances: dict[Node, Node] = {}  # Inference node -> its latest copy.
        self.copies: dict[Node, Node] = {}  # Training node -> its copy.
        self.twin_of: dict[Node, Node] = {}
        self.perturbs: dict[Value, _Origin] = {}
        self.detours: dict[tuple[Value, Value], Node] = {}
        self.live_statistics: dict[str, None] = {}

    def _parameters(self, variables: Iterable[str]) -> set[Node]:
        """Returns the nodes computed from these variables but not from the data."""
        derived = _downstream(_placeholders(self.inference.graph, variables))
        return {node for node in derived if node not in self.per_sample}

    def _find_statistics(self) -> dict[Value, str]:
        """Returns the batch statistics, each with the moving variable that it updates."""
        from_data = _downstream(_placeholders(self.training.graph, self.data))
        statistics = {}
        for name, write in self.writes.items():
            if self.inference.graph.nodes.get(name) not in self.parameters:
                continue
            pending, seen = [write], {write}
            while pending:
                value = pending.pop()
                if value.node in from_data and value.node in self.on_path:
                    statistics[value] = name
                elif value.node in from_data:
                    pending += [v for v in value.node.inputs if v not in seen]
                    seen.update(value.node.inputs)
        return statistics

    def run(self) -> tuple[Draft, Training]:
        for name in [*self.data, *self.inference.variables]:
            if name in self.inference.graph.nodes:  # First, so that they keep their names.
                self._instance(self.inference.graph.value(name))
        for node in self.training.graph.sorted_nodes():
            if (twin := self._twin(node) or self._twin_by_weight(node)) is not None:
                self._add_twin(node, twin)
            else:
                self._add_training_only(node)
        wanted = self.inference.graph.outputs
        # A SavedModel's signature may order the outputs in another way than its training call.
        by_twin = {origin.twin: v for v in self.outputs if (origin := self._origin(v))}
        outputs = [self._edge(by_twin.get(twin, v), twin) for v, twin in zip(self.outputs, wanted)]
        self.merged.set_outputs([*outputs, *map(self._instance, wanted[len(outputs) :])])
        return self._finish()

    def _origin(self, value: Value) -> _Origin | None:
        if twin := self.twin_of.get(value.node):
            return _Origin(twin.output(value.index), self._copy(value))
        return self.perturbs.get(value)

    def _copy(self, value: Value) -> Value:
        return self.copies[value.node].output(value.index)

    def _twin(self, node: Node) -> Node | None:
        if any(value.node not in self.copies for value in node.inputs):
            raise ModelError("it holds a TF1 loop that cannot be unrolled. Fix its length")
        if node.op == "Placeholder":  # Inference may have made a constant of it.
            return self.inference.graph.nodes.get(node.name)
        origins = [self._origin(value) for value in node.inputs]
        return self.twins.get((_operation(node), *(origin and origin.twin for origin in origins)))

    def _twin_by_weight(self, node: Node) -> Node | None:
        """Finds a layer whose input is prepared in two ways, such as a random or central crop."""
        origins = [origin and origin.twin for origin in map(self._origin, node.inputs)]
        weight = next((value for value in origins if value and value.node in self.weights), None)
        if weight is None or node not in self.on_path:
            return None
        candidates = [
            other
            for other in weight.consumers
            if other not in self.instances
            and _operation(other) == _operation(node)
            and all(
                theirs is ours or theirs.node not in self.parameters
                for theirs, ours in zip(other.inputs, origins)
            )
        ]
        return min(candidates, key=self.position.__getitem__, default=None)

    def _add_twin(self, node: Node, twin: Node) -> None:
        if twin.inputs or twin not in self.instances:
            inputs = [self._edge(value, wanted) for value, wanted in zip(node.inputs, twin.inputs)]
            self.instances[twin] = self.merged.add_copy(twin, twin.name, inputs)
        self.twin_of[node], self.copies[node] = twin, self.instances[twin]

    def _add_training_only(self, node: Node) -> None:
        name = node.name if node.op == "Placeholder" else f"{node.name}/training"
        self.copies[node] = self.merged.add_copy(node, name, map(self._copy, node.inputs))
        if node.op in SHAPE_READERS:
            return
        origins = [origin for value in node.inputs if (origin := self._origin(value))]
        if node in self.on_path and any(origin.twin.node in self.weights for origin in origins):
            raise ModelError(
                f"{node.name!r} ({node.op}) uses weights in a way that inference does not. Make "
                "that layer compute the same in both modes, apart from dropout and noise"
            )
        perturbed = [origin for origin in origins if origin.twin.node in self.activations]
        perturbed = perturbed or [origin for origin in origins if self._is_blank(origin.twin)]
        for value in node.used_outputs:
            if value in self.statistics:
                variable = self.inference.graph.value(self.statistics[value])
                self.perturbs[value] = _Origin(variable, self._instance(variable))
                self.live_statistics[variable.node.name] = None
            elif perturbed:
                self.perturbs[value] = max(perturbed, key=lambda o: self.position[o.twin.node])

    def _is_blank(self, value: Value) -> bool:
        """Says whether a value may be a recurrent layer's first state, which holds no data."""
        return value.node not in self.parameters and len(value.shape or ()) > 1

    def _edge(self, value: Value, wanted: Value) -> Value:
        """Returns what carries `wanted` in inference and `value` in training."""
        origin = self._origin(value)
        if origin is not None and origin.twin is wanted and value.node in self.twin_of:
            return origin.instance
        if (value, wanted) not in self.detours:
            base = origin.instance if origin and origin.twin is wanted else self._instance(wanted)
            name = f"{wanted.node.name}/detour"
            dtype = output_types(wanted.node, self.merged.library)[wanted.index]
            self.detours[value, wanted] = self.merged.add("Identity", name, [base], T=dtype)
        return self.detours[value, wanted].output()

    def _instance(self, value: Value) -> Value:
        """Returns an inference value in the merged graph, adding what only inference computes."""
        if value.node not in self.instances:
            missing = reachable(
                [value.node], lambda node: [p for p in node.producers if p not in self.instances]
            )
            for node in execution_order(missing):
                inputs = [self.instances[v.node].output(v.index) for v in node.inputs]
                self.instances[node] = self.merged.add_copy(node, node.name, inputs)
        return self.instances[value.node].output(value.index)

    def _finish(self) -> tuple[Draft, Training]:
        in_inference = _upstream(self.merged.outputs)
        detours: dict[str, str] = {}
        norm_detours: dict[str, str] = {}
        for (value, _), identity in self.detours.items():
            if value in self.statistics:
                norm_detours[identity.name] = self._copy(value).name
            elif identity in in_inference:
                detours[identity.name] = self._copy(value).name
            else:
                identity.output().replace_uses(self._copy(value))
        # A loss that touches nothing of the model belongs to layers that were cut off.
        shared = [node for node in self.twin_of if node.op == "Placeholder"]
        touched = reachable(shared, lambda node: node.consumers)
        losses = [loss for loss in self.losses if loss.node in touched]
        read = _upstream([*self.outputs, *losses])
        writes = {
            f"{name}:0": (name in self.live_statistics, self._copy(value).name)
            for name, value in self.writes.items()
            if name not in self.inference.written
            and getattr(self.merged.nodes.get(name), "op", "") == "Placeholder"
            and (self.training.graph.nodes.get(name) in read or name in self.inference.graph.nodes)
        }
        added = Training(
            detours,
            tuple(self._copy(loss).name for loss in losses),
            {name: value for name, (is_norm, value) in writes.items() if not is_norm},
            norm_detours,
            {name: value for name, (is_norm, value) in writes.items() if is_norm},
            masks={index: self._copy(mask).name for index, mask in self.masks.items()},
        )
        self.merged.prune(self.merged.value(name).node for name in training_tensors(added))
        variables = self.training.variables | self.inference.variables
        return dataclasses.replace(self.inference, graph=self.merged, variables=variables), added


def training_tensors(training: Training) -> Sequence[str]:
    """Returns the name of every node and tensor that training refers to."""
    maps = (training.detours, training.updates, training.norm_detours, training.norm_updates)
    paired = (name for pairs in maps for pair in pairs.items() for name in pair)
    return [*training.losses, *training.masks.values(), *paired]
