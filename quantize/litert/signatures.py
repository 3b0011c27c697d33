"""A model with several signatures is one graph until it is written, and again once it is read."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ai_edge_litert import schema_py_generated as schema

from graph_transforms.graph import reachable
from quantize.ir.program import Port, Program
from quantize.litert.flatbuffer import DESCRIPTION, SIGNATURE, pack
from quantize.litert.operators import FileGraph, FileTensor


def split(graph: FileGraph, program: Program) -> dict[str, FileGraph]:
    """Returns each signature's operators. They have only constants in common."""
    producers = {y: op for op in graph.operators for y in op.outputs}

    def part(name: str) -> FileGraph:
        def own(tensors: Sequence[FileTensor], ports: Sequence[Port]) -> list[FileTensor]:
            return [tensor for tensor, port in zip(tensors, ports) if port.signature == name]

        outputs = own(graph.outputs, program.outputs)
        needed = reachable(outputs, lambda y: producers[y].inputs if y in producers else ())
        operators = [op for op in graph.operators if any(y in needed for y in op.outputs)]
        return FileGraph(operators, own(graph.inputs, program.inputs), outputs)

    return {name: part(name) for name in program.signatures}


def joined(content: bytes) -> bytes:
    """Returns a file of ours with its signatures side by side in its first subgraph.

    One call then runs them all, as the simulation does. Any other file is returned as it is.
    """
    view = schema.Model.GetRootAs(content)
    keys = [view.SignatureDefs(i).SignatureKey() for i in range(view.SignatureDefsLength())]
    if view.Description() != DESCRIPTION.encode() or keys in ([], [SIGNATURE.encode()]):
        return content
    first = view.Subgraphs(0)
    if not first.Tensors(first.Outputs(0)).Name().startswith(keys[0] + b"/"):
        return content  # One signature, under the name that its source file gave it.
    model = schema.ModelT.InitFromObj(view)
    main, *others = (model.subgraphs[entry.subgraphIndex] for entry in model.signatureDefs)
    for other in others:
        _append(main, other)
    model.signatureDefs = None  # The tensors' own names have the signatures' in them.
    return pack(model)


def _append(main: Any, other: Any) -> None:
    def moved(numbers: Sequence[int]) -> list[int]:
        return [int(n) + len(main.tensors) if n >= 0 else -1 for n in numbers]

    for op in other.operators:
        op.inputs, op.outputs = moved(op.inputs), moved(op.outputs)
    for tensor in other.tensors:
        if blocks := getattr(tensor.quantization, "details", None):
            blocks.scales, blocks.zeroPoints = moved([blocks.scales, blocks.zeroPoints])
    main.inputs = [*main.inputs, *moved(other.inputs)]
    main.outputs = [*main.outputs, *moved(other.outputs)]
    main.tensors += other.tensors
    main.operators += other.operators
    other.tensors, other.operators, other.inputs, other.outputs = [], [], [], []
