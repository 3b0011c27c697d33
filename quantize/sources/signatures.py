"""Reads several entry points of a model as one graph, in which they share the variables."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from graph_transforms.graph import Graph, GraphDef
from quantize.errors import ModelError
from quantize.ir.program import Port, Program, Variable
from quantize.sources import readers
from quantize.sources.source import End, Request, Source
from quantize.sources.tracing import node_name


def read(model: Any, request: Request, names: Sequence[str]) -> tuple[Source, Request]:
    """Returns a source whose inputs, outputs and nodes are "signature/name", and its request."""
    if not names or len(set(names)) < len(names) or not all(isinstance(n, str) for n in names):
        raise ModelError(f"signature is {names!r}, but must be a name or a list of distinct names.")
    if request.inputs or request.outputs:
        raise ModelError(
            "`inputs` and `outputs` cut one function, so they do not go with a list of signatures. "
            "Write each part as a tf.function of a tf.Module."
        )
    specs = request.data_specs
    if specs is not None and not (isinstance(specs, Mapping) and specs.keys() == set(names)):
        raise ModelError(
            f"Give the data as a dict with the samples for each of the signatures {list(names)}."
        )
    if not isinstance(request.input_shapes, Mapping | None):
        raise ModelError(f"Give `input_shapes` by name, as in {{'{names[0]}/x': (1, 8)}}.")
    sources: dict[str, Source] = {}
    joint_specs: dict[str, tf.TensorSpec | None] = {}
    for name in names:
        given = (request.input_shapes or {}).items()
        shapes = {k[len(name) + 1 :]: shape for k, shape in given if k.startswith(f"{name}/")}
        own = dataclasses.replace(
            request, signature=name, data_specs=specs and specs[name], input_shapes=shapes or None
        )
        sources[name] = readers.read(model, own)
        inputs = [end.name for end in sources[name].inputs]
        joint_specs.update((f"{name}/{x}", spec) for x, spec in zip(inputs, own.data_for(inputs)))
    return _joined(sources), dataclasses.replace(request, data_specs=joint_specs)


def labelled(program: Program) -> Program:
    """Tells each port of a program that came from `read` which signature it belongs to."""
    if program.states:
        raise ModelError(
            f"A signature assigns to the variable {program.states[0].name!r}, but the signatures "
            "of a file share no state. Make it an input and an output of each that uses it."
        )

    def label(ports: Sequence[Port], structure: Any) -> tuple[Port, ...]:
        owners = {i: name for name, nest in structure.items() for i in tf.nest.flatten(nest)}
        return tuple(dataclasses.replace(p, signature=owners[i]) for i, p in enumerate(ports))

    return dataclasses.replace(
        program,
        inputs=label(program.inputs, program.input_structure),
        outputs=label(program.outputs, program.output_structure),
    )


def _joined(sources: Mapping[str, Source]) -> Source:
    joint = _Joint()
    for name, source in sources.items():
        joint.add(name, source)
    parts = sources.values()

    def training() -> Source:
        return _joined({name: s.training() if s.training else s for name, s in sources.items()})

    return Source(
        joint.graph_def,
        joint.variables,
        _with_one_batch_size(joint.inputs),
        joint.outputs,
        joint.input_structure,
        joint.output_structure,
        joint.losses,
        joint.masks,
        training if any(source.training for source in parts) else None,
        next((source.refusal for source in parts if source.refusal), None),
        is_traced=any(source.is_traced for source in parts),
        takes_any_batch=all(source.takes_any_batch for source in parts),
        bound=[feed for source in parts for feed in source.bound],
    )


def _with_one_batch_size(inputs: list[End]) -> list[End]:
    """Where fixed batch sizes differ, a sample is a whole input, so an open batch holds one."""
    sizes = {end.shape[0] if end.shape else 0 for end in inputs if end.shape is not None} - {None}
    if len(sizes) < 2 and 0 not in sizes:
        return inputs
    return [
        dataclasses.replace(end, shape=(end.shape[0] or 1, *end.shape[1:])) if end.shape else end
        for end in inputs
    ]


def _is_same(first: Variable, second: Variable) -> bool:
    return first.value is second.value or np.array_equal(first.value, second.value)


class _Joint:
    def __init__(self) -> None:
        self.graph_def = GraphDef()
        self.variables: dict[str, Variable] = {}
        self.inputs: list[End] = []
        self.outputs: list[End] = []
        self.input_structure: dict[str, Any] = {}
        self.output_structure: dict[str, Any] = {}
        self.losses: list[str] = []
        self.masks: dict[int, str] = {}

    def add(self, signature: str, source: Source) -> None:
        ends = (*source.inputs, *source.outputs)
        named = [*(end.tensor for end in ends), *source.losses, *source.masks.values()]
        graph = Graph(source.graph_def, named)
        graph.prune()
        shared = self._rename(graph, node_name(signature), source.variables)
        added = graph.to_graph_def(node for node in graph if node.name not in shared)
        self.graph_def.node.extend(added.node)
        self.graph_def.versions.CopyFrom(added.versions)
        library = self.graph_def.library
        known = {function.signature.name for function in library.function}
        library.function.extend(f for f in added.library.function if f.signature.name not in known)

        moved = {name: value.name.removesuffix(":0") for name, value in zip(named, graph.outputs)}
        self.losses += [moved[name] for name in source.losses]
        self.masks.update((len(self.outputs) + i, moved[m]) for i, m in source.masks.items())
        for joint, structures, own, structure in (
            (self.inputs, self.input_structure, source.inputs, source.input_structure),
            (self.outputs, self.output_structure, source.outputs, source.output_structure),
        ):
            structures[signature] = tf.nest.map_structure(len(joint).__add__, structure)
            joint += [
                dataclasses.replace(end, name=f"{signature}/{end.name}", tensor=moved[end.tensor])
                for end in own
            ]

    def _rename(self, graph: Graph, scope: str, variables: Mapping[str, Variable]) -> set[str]:
        """Puts all but the variables into a scope. Returns those that are here already."""
        taken = Graph()
        for name in dict.fromkeys([*(node.name for node in self.graph_def.node), *variables]):
            taken.add("NoOp", name)
        names, shared = {}, set()
        for node in graph:
            variable, earlier = variables.get(node.name), self.variables.get(node.name)
            if variable and earlier and _is_same(variable, earlier):
                shared.add(node.name)
            elif variable is None or earlier:
                names[node] = taken.add("NoOp", f"{scope}/{node.name}").name
            if variable and node.name not in shared:
                name = names.get(node, node.name)
                self.variables[name] = dataclasses.replace(variable, tensor=name)
        graph.rename_all(names)
        return shared
