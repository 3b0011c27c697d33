"""Gives a checked file of whole sequences its final form: loops rolled, or a stream."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from quantize.errors import ExportError
from quantize.litert import checking, flatbuffer, legalize, rolling, streaming
from quantize.litert.operators import FileGraph
from quantize.litert.runtime import Runtime, RuntimeFailure
from quantize.simulation.model import QuantizedModel
from quantize.targets import TARGETS

Arrays = list[np.ndarray]
_REMEDY = (
    "The file was not written. That is a fault in tf-graph-quantize; without stream_frames, and "
    "with batch_size=None, every step is written out."
)


def rewritten(
    graph: FileGraph, whole: FileGraph, sample: Arrays, qmodel: QuantizedModel, frames: Any
) -> tuple[FileGraph, Arrays] | None:
    """Returns a legal graph that gave the results of the file `whole`, and its inputs for a call.

    `graph` is that file's before legalization. Returns None if there is nothing to change.
    """
    plan, streamed = qmodel.plan, None
    is_open = any(x.open_axes for x in graph.inputs)
    if frames is not None:
        if is_open or plan.states or qmodel.program.signatures:
            raise ExportError(
                "stream_frames takes a model with one signature and no states of its own, at fixed "
                "sizes. Give every size in batch_size and input_shapes, or leave stream_frames out."
            )
        layers = {graph.simulated[y.name]: op.layer for op in plan.ops[::-1] for y in op.outputs}
        streamed = streaming.stream(graph, frames, layers)
    form = streamed.graph if streamed else graph
    form = form if is_open else rolling.roll(form, TARGETS[plan.settings.target])
    if form is graph:
        return None
    legalize.legalize(form, plan.settings.target)
    try:
        # How the default kernels round depends on their operands' sizes.
        expected = checking.outputs_of(whole, sample, "reference")
        if not streamed:
            _compare(graph, zip(checking.outputs_of(form, sample, "reference"), expected))
            checking.outputs_of(form, sample)  # It must also run as users will run it.
            return form, sample
        calls = _calls(streamed, form, sample)
        checking.outputs_of(form, calls[-1][0])
    except RuntimeFailure as error:
        raise ExportError(
            f"LiteRT cannot run the file as a loop or a stream: {error} {_REMEDY}"
        ) from None
    _compare(graph, _paired(streamed, [outputs for _, outputs in calls], expected))
    notes = [*graph.notes, *streamed.notes()]
    return dataclasses.replace(form, notes=notes, metadata=graph.metadata), calls[-1][0]


def _compare(graph: FileGraph, pairs: Iterable[tuple[np.ndarray, np.ndarray]]) -> None:
    for y, (actual, wanted) in zip(graph.outputs, pairs):
        # Float kernels order their sums by the size of the operands.
        slack = 1e-3 * np.abs(wanted).max(initial=0) if wanted.dtype.kind == "f" else 0
        if not np.allclose(actual, wanted, rtol=0, atol=slack):
            raise ExportError(f"As a loop or a stream, the output {y.name!r} changes. {_REMEDY}")


def _calls(
    streamed: streaming.Streamed, graph: FileGraph, sample: Arrays
) -> list[tuple[Arrays, Arrays]]:
    """Feeds a whole sequence to a stream, and returns each call's inputs and outputs."""
    states = [x.encode(np.zeros(x.shape)) for x in graph.inputs[len(sample) :]]
    runtime, calls = Runtime(flatbuffer.encode(graph), "reference"), []
    results = list(map(graph.tensors.index, graph.outputs))
    for first in range(0, streamed.length, streamed.frames):
        places = range(first, first + streamed.frames)
        pairs = zip(sample, streamed.inputs)
        inputs = [
            *(x.take(places, 1, mode="clip") if is_cut else x for x, is_cut in pairs),
            *states,
        ]
        calls.append((inputs, runtime.run([dict(enumerate(inputs))], results)[0]))
        states = calls[-1][1][len(streamed.outputs) :]
    return calls


def _paired(
    streamed: streaming.Streamed, calls: Sequence[Arrays], expected: Arrays
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields a stream's outputs beside the whole file's, cut to the frames that both have."""
    for stream, parts, whole in zip(streamed.outputs, zip(*calls), expected):
        if stream:
            joined = np.moveaxis(np.concatenate(parts, stream.axis), stream.axis, 0)
            joined, whole = joined[-stream.offset :], np.moveaxis(whole, stream.axis, 0)
            yield joined[: len(whole)], whole[: len(joined)]
        else:  # Unless a call ends where the sequence does, no window is the whole file's.
            yield whole if streamed.length % streamed.frames else parts[-1], whole
