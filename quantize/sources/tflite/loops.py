"""Gives a recurrent loop back its lists, which the converter turned into slices of one tensor."""

from __future__ import annotations

import dataclasses

from quantize.litert.operators import FileGraph, FileTensor, Operator


def restore_lists(graph: FileGraph) -> list[Operator]:
    """Unrolled as it is, the loop would copy all its results at every step."""
    operators = []
    for op in graph.operators:
        if op.code != "WHILE":
            operators.append(op)
            continue
        body, inputs, outputs = op.calls["body"].copy(), list(op.inputs), list(op.outputs)
        condition, stacks = op.calls["cond"], []
        tested = {x for test in condition.operators for x in test.inputs}
        for slot, (x, y) in enumerate(zip(body.inputs, body.outputs)):
            if condition.inputs[slot] in tested or not (edits := _accesses(body, x, y)):
                continue
            body.operators = [edits.get(inner, inner) for inner in body.operators]
            inputs[slot], outputs[slot] = x.like(x.name), y.like(y.name)
            operators.append(Operator("LIST_FROM_TENSOR", [op.inputs[slot]], [inputs[slot]]))
            stacks.append(Operator("LIST_STACK", [outputs[slot]], [op.outputs[slot]]))
        calls = {"cond": condition, "body": body}
        operators += [dataclasses.replace(op, inputs=inputs, outputs=outputs, calls=calls), *stacks]
    return operators


def _accesses(body: FileGraph, x: FileTensor, y: FileTensor) -> dict[Operator, Operator]:
    """Returns a list operator for each use of a loop variable, if it is only used as a list."""
    readers = [op for op in body.operators if x in op.inputs]
    if x is y:
        is_list = all(
            op.code == "GATHER"
            and op.inputs[0] is x
            and not op.inputs[1].shape
            and not op.attrs.get("axis")
            for op in readers
        )
        return {op: Operator("LIST_READ", op.inputs, op.outputs) for op in readers if is_list}
    writer = next((op for op in body.operators if y in op.outputs), None)
    if writer is None or len(writer.inputs) != 3 or any(y in op.inputs for op in body.operators):
        return {}
    before, item, after = writer.inputs
    if writer.code == "DYNAMIC_UPDATE_SLICE" and readers == [writer]:
        places = after
    elif (
        writer.code == "CONCATENATION"
        and not writer.attrs.get("axis")
        and [(op.code, *op.outputs) for op in readers] == [("SLICE", before), ("SLICE", after)]
    ):
        places = readers[0].inputs[2]  # As many rows come before the item as its index says.
    else:
        return {}
    is_row = item.signature == (1, *x.signature[1:])
    return {writer: Operator("LIST_WRITE", [x, places, item], [y])} if is_row else {}
