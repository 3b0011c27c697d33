"""Gives pools and dilated convolutions back the padding that exporters spell as other operators."""

from __future__ import annotations

import dataclasses

import numpy as np

from quantize.kernels.convolution import same_padding
from quantize.kernels.linear import MASKED
from quantize.litert.operators import FileGraph, Operator
from quantize.sources.tflite.constants import constant
from quantize.sources.tflite.translation import RESHAPES, Producers


def restore(graph: FileGraph) -> list[Operator]:
    producers = {y: op for op in graph.operators for y in op.outputs}
    for op in graph.operators:  # Cancelled transposes leave these.
        if op.code == "IDENTITY" and not op.activation and op.inputs[0] in producers:
            producers[op.outputs[0]] = producers[op.inputs[0]]
    rules = {"MAX_POOL_2D": _padded_pool, "BATCH_TO_SPACE_ND": _dilated}
    operators = []
    for op in graph.operators:
        replacement = rules[op.code](op, producers) if op.code in rules else None
        operators += replacement or [op]
    return operators


def _padded_pool(pool: Operator, producers: Producers) -> list[Operator] | None:
    """PyTorch pads a max pool with minus infinity, which no range holds."""
    pad = producers.get(pool.inputs[0])
    if not pad or pad.code != "PADV2" or pool.attrs["padding"] != "VALID":
        return None
    x, amounts, value = pad.inputs
    if amounts.data is None or value.data is None or value.data.item() > MASKED:
        return None
    window = [1, pool.attrs["filter_height"], pool.attrs["filter_width"], 1]
    strides = [1, pool.attrs["stride_h"], pool.attrs["stride_w"], 1]
    is_fixed = None not in x.signature[1:3]
    if is_fixed and amounts.data.tolist() == list(map(same_padding, x.shape, window, strides)):
        return [dataclasses.replace(pool, inputs=[x], attrs=pool.attrs | {"padding": "SAME"})]
    if (2 * amounts.data.max(1) > window).any():
        return None
    # Zeros never win after a ReLU. Mirrored values are in the same window already.
    before, y = producers.get(x), pool.inputs[0].like(pad.outputs[0].name)
    if before and (before.activation or before.code) in ("RELU", "RELU6"):
        padding = Operator("PAD", [x, amounts], [y])
    else:
        padding = Operator("MIRROR_PAD", [x, amounts], [y], {"mode": "SYMMETRIC"})
    return [padding, dataclasses.replace(pool, inputs=[y])]


def _dilated(last: Operator, producers: Producers) -> list[Operator] | None:
    """Finds a 1-D or 2-D convolution between SPACE_TO_BATCH_ND and `last`."""
    (y,), rank = last.outputs, len(last.outputs[0].shape)

    def source(op: Operator | None) -> Operator | None:
        found = op and producers.get(op.inputs[0])
        is_passed = found and rank == 3 and found.code in RESHAPES
        return producers.get(found.inputs[0]) if found and is_passed else found

    first = source(conv := source(last))
    if not (conv and first and first.code == "SPACE_TO_BATCH_ND"):
        return None
    x, rates, paddings = first.inputs[0], first.inputs[1].data, first.inputs[2].data
    steps = [n for key, n in conv.attrs.items() if key.startswith(("stride", "dilation"))]
    is_plain = conv.code in ("CONV_2D", "DEPTHWISE_CONV_2D") and conv.attrs["padding"] == "VALID"
    if not is_plain or set(steps) != {1} or rates is None or paddings is None:
        return None
    crops, unit = last.inputs[2].data, [1] * (4 - rank)
    is_undone = crops is not None and np.array_equal(rates, np.asarray(last.inputs[1].data))
    is_image = conv.inputs[0].shape[1:] == (*unit, *first.outputs[0].shape[1:])
    if not (is_undone and is_image) or len(rates) != rank - 2 or (paddings < crops).any():
        return None
    height, width = unit + rates.tolist()
    attrs = conv.attrs | {"dilation_h_factor": height, "dilation_w_factor": width}
    chain = [
        Operator("PAD", [x, constant(np.pad(paddings - crops, [[1, 1], [0, 0]]))], []),
        *(Operator("EXPAND_DIMS", [x, constant(1)], []) for _ in unit),
        dataclasses.replace(conv, attrs=attrs),
        *(Operator("SQUEEZE", [y], [], {"squeeze_dims": [1]}) for _ in unit),
    ]
    chain = chain if (paddings > crops).any() else chain[1:]
    for op in chain:
        result = y if op is chain[-1] else x.like(conv.outputs[0].name)
        op.inputs, op.outputs, x = [x, *op.inputs[1:]], [result], result
    return chain
