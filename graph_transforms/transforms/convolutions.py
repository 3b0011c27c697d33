"""Transforms that make one convolution of several ops."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import tensorflow as tf

from graph_transforms import affine, dilation, editing, shapes
from graph_transforms.graph import Graph, Node, Value
from graph_transforms.patterns import Match, Pattern
from graph_transforms.registry import Context, register
from graph_transforms.rewriting import Rule

_RESIZE = Pattern("ResizeBilinear", "x", "size", name="resize")
_PADDED = Pattern("MirrorPad", "x", "paddings", name="pad")
_RESIZED_AND_PADDED = Pattern("MirrorPad", _RESIZE, "paddings", name="pad")
_TO_SPACE = Pattern("BatchToSpaceND")


def is_plain_convolution(conv: Node) -> bool:
    """Says whether a Conv2D keeps to what the fused and eight-bit kernels implement."""
    is_undilated = set(conv.attr("dilations")) == {1}
    return (
        is_undilated and conv.attr("data_format") == "NHWC" and conv.attr("padding") != "EXPLICIT"
    )


def _fuse(assume_batch_of_one: bool, graph: Graph, match: Match) -> Value | str:
    conv, x = match.root.node, match["x"]
    dtype = conv.attr("T")
    if not is_plain_convolution(conv):
        return "the fused op has no dilation, NCHW layout or explicit padding"
    batch = (x.shape or [None])[0]
    if batch != 1 and not (batch is None and assume_batch_of_one):
        return "TensorFlow's fused kernel is right only for a batch of one"
    if "resize" in match:
        resize = match["resize"].node
        if resize.attr("half_pixel_centers") or resize.attr("T") != dtype:
            return "the fused op neither resizes by half-pixel centres nor converts types"
    if dtype not in (tf.float16, tf.float32, tf.float64):
        return f"the fused op has no {dtype.name} kernel"
    depths = (x.shape or [None])[-1], (match["filter"].shape or [None] * 2)[-2]
    if None not in depths and depths[0] != depths[1]:
        return "the fused op has no groups"
    if "pad" in match:
        paddings, pad = match["paddings"], match["pad"].node
        if pad.attr("Tpaddings") != tf.int32:
            return "the fused op takes only int32 paddings"
        if paddings.constant is not None and paddings.constant[[0, 3]].any():
            return "the fused op pads only rows and columns"
        mode = pad.attr("mode")
    else:
        zeros = np.zeros((4, 2), np.int32)
        paddings = editing.constant_beside(
            graph, f"{conv.name}_dummy_paddings", zeros, match["size"]
        )
        mode = "REFLECT"
    attrs = {
        "T": dtype,
        "mode": mode,
        "padding": conv.attr("padding"),
        "strides": conv.attr("strides"),
    }
    if "resize" not in match:
        return graph.add(
            "FusedPadConv2D", conv.name, [x, paddings, match["filter"]], **attrs
        ).output()
    attrs["resize_align_corners"] = resize.attr("align_corners")
    inputs = [x, match["size"], paddings, match["filter"]]
    return graph.add("FusedResizeAndPadConv2D", conv.name, inputs, **attrs).output()


def _apply_with_shapes(graph: Graph, context: Context, rule: Rule) -> None:
    if any(rule.pattern.match(node) for node in graph if node.op in (rule.pattern.ops or ())):
        shapes.infer_where_possible(graph)
        context.rewrite(graph, [rule])


def _fusion(before: Pattern, assume_batch_of_one: bool) -> Rule:
    return Rule(
        "fuse_into_conv",
        Pattern("Conv2D", before, "filter"),
        functools.partial(_fuse, assume_batch_of_one),
    )


@register(hides_inputs=True)
def fuse_pad_and_conv(graph: Graph, context: Context, assume_batch_of_one: bool = False) -> None:
    """Makes a FusedPadConv2D of MirrorPad and Conv2D."""
    _apply_with_shapes(graph, context, _fusion(_PADDED, assume_batch_of_one))


@register(hides_inputs=True)
def fuse_resize_and_conv(graph: Graph, context: Context, assume_batch_of_one: bool = False) -> None:
    """Makes a FusedResizeAndPadConv2D of ResizeBilinear and Conv2D."""
    _apply_with_shapes(graph, context, _fusion(_RESIZE, assume_batch_of_one))


@register(hides_inputs=True)
def fuse_resize_pad_and_conv(
    graph: Graph, context: Context, assume_batch_of_one: bool = False
) -> None:
    """Makes a FusedResizeAndPadConv2D of ResizeBilinear, MirrorPad and Conv2D."""
    _apply_with_shapes(graph, context, _fusion(_RESIZED_AND_PADDED, assume_batch_of_one))


def _spread_filter(weights: np.ndarray, rates: list[int]) -> np.ndarray:
    sizes = [(size - 1) * rate + 1 for size, rate in zip(weights.shape, rates)]
    spread = np.zeros((*sizes, *weights.shape[2:]), weights.dtype)
    spread[:: rates[0], :: rates[1]] = weights
    return spread


def _undo_batching(fill: bool, depthwise: bool, graph: Graph, match: Match) -> Value | str | None:
    conv = match.root.node.inputs[0].node
    conv = conv.inputs[0].node if conv.op == "Squeeze" else conv
    if conv.op not in dilation.CONVOLUTIONS:
        return None
    if (dilated := dilation.match_dilated(conv)) is None:
        return "it is not exactly a dilated convolution, or its inner values are read elsewhere"
    if conv.op != "Conv2D" and not depthwise:
        return "TensorFlow has no CPU kernel for a dilated depthwise convolution"
    weights = conv.inputs[1]
    if fill and weights.constant is None:
        return "its weights are not constant; run fold_constants first"
    first = 1 if affine.channel_axis(conv, 4) == -1 else 2
    rates = list(dilated.rates)
    amounts = [] if isinstance(dilated.padding, str) else list(dilated.padding)
    x, is_flat = dilated.input, len(dilated.nodes) == 5
    if is_flat:
        expand = dilated.nodes[1]
        position = np.asarray(expand.inputs[1].constant).item() % 4 - first
        rates.insert(position, 1)
        amounts.insert(position, (0, 0))
        x = graph.add_copy(expand, expand.name, [x, expand.inputs[1]]).output()
    if fill:
        array = _spread_filter(np.asarray(weights.constant), rates)
        weights = editing.derived_constant(graph, f"{conv.name}/flat_filter", array, [weights])
    new = graph.add_copy(conv, conv.name, [x, weights])
    new.add_control_inputs(
        n for node in dilated.nodes for n in node.control_inputs if n not in dilated.nodes
    )

    def on_all_axes(spatial: list[Any], other: Any) -> list[Any]:
        return [other] * first + spatial + [other] * (2 - first)

    if not fill:
        new.set_attr("dilations", on_all_axes(rates, 1))
    new.set_attr("padding", dilated.padding if isinstance(dilated.padding, str) else "EXPLICIT")
    if not isinstance(dilated.padding, str):
        new.set_attr("explicit_paddings", np.ravel(on_all_axes(amounts, (0, 0))).tolist())
    if is_flat:
        new = graph.add_copy(dilated.nodes[3], dilated.nodes[3].name, [new.output()])
    for node in graph.added or ():
        node.remove_attr("_output_shapes")
    return new.output()


def dilation_rule(fill: bool = False, depthwise: bool = False) -> Rule:
    """Returns the rule that removes space-to-batch, by `dilations` or by a zero-filled filter."""
    return Rule(
        "undo_space_to_batch", _TO_SPACE, functools.partial(_undo_batching, fill, depthwise)
    )


@register(hides_inputs=True)
def flatten_atrous_conv(graph: Graph, context: Context) -> None:
    """Replaces a space-to-batch dilated convolution by a plain one with a zero-filled filter."""
    _apply_with_shapes(graph, context, dilation_rule(fill=True, depthwise=True))


@register(hides_inputs=True)
def recover_dilated_conv(graph: Graph, context: Context, depthwise: bool = False) -> None:
    """Replaces a space-to-batch dilated convolution by one with the `dilations` attribute."""
    _apply_with_shapes(graph, context, dilation_rule(depthwise=depthwise))
