"""Gives a checked file of whole sequences its final form: loops rolled, or a stream."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from quantize.errors import ExportError
from quantize.litert import checking, flatbuffer, legalize, rolling, streaming
from quantize.litert.operators import FileGraph
from quantize.simulation.simulator import Simulator
from quantize.targets import TARGETS


class SequenceForm(NamedTuple):
    graph: FileGraph
    notes: Sequence[str] = ()


def rewritten(
    graph: FileGraph, whole: bytes, simulator: Simulator, stream_frames: Any, has_signatures: bool
) -> SequenceForm | None:
    """Returns a legal graph that LiteRT has run with the results of the file `whole`.

    `graph` is that file's before legalization. Returns None if there is nothing to change.
    """
    plan, streamed = simulator.plan, None
    is_open = any(x.open_axes for x in graph.inputs)
    if stream_frames is not None:
        if is_open or plan.states or has_signatures:
            raise ExportError(
                "stream_frames takes a model with one signature and no states of its own, at fixed "
                "sizes. Give every size in batch_size and input_shapes, or leave stream_frames out."
            )
        layers = {graph.simulated[y.name]: op.layer for y, op in reversed(plan.producers.items())}
        streamed = streaming.stream(graph, stream_frames, layers)
    form = streamed.graph if streamed else graph
    form = form if is_open else rolling.roll(form, TARGETS[plan.settings.target])
    if form is graph:
        return None
    legalize.legalize(form, plan.settings.target)
    inputs = [x.encode(simulator.values[t.name].numpy()) for x, t in zip(graph.inputs, plan.inputs)]
    content, expected = flatbuffer.encode(form), _runner(whole)(inputs)
    if not streamed:
        checking.invoke(content, inputs)  # As users will.
        _compare(graph, _runner(content)(inputs), expected)
        return SequenceForm(form)
    _compare(graph, *_stream_results(streamed, content, inputs, expected))
    return SequenceForm(form, streamed.notes())


def _runner(content: bytes) -> Callable[[Sequence[np.ndarray]], list[np.ndarray]]:
    """Uses the reference kernels: how the faster ones round depends on their operands' sizes."""
    kernels = OpResolverType.BUILTIN_REF
    interpreter = Interpreter(model_content=content, experimental_op_resolver_type=kernels)
    interpreter.allocate_tensors()
    sources, results = interpreter.get_input_details(), interpreter.get_output_details()

    def run(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        for port, x in zip(sources, inputs):
            interpreter.set_tensor(port["index"], x)
        interpreter.invoke()
        return [interpreter.get_tensor(port["index"]) for port in results]

    return run


def _stream_results(
    streamed: streaming.Streamed, content: bytes, inputs: list[Any], expected: list[Any]
) -> tuple[list[Any], list[Any]]:
    """Returns a stream's outputs and the whole file's, cut to the frames that both have."""
    size, count = streamed.frames, len(expected)
    states = [x.encode(np.zeros(x.shape)) for x in streamed.graph.inputs[len(inputs) :]]
    run, calls = _runner(content), []
    for first in range(0, streamed.length, size):
        places = range(first, first + size)
        frames = [
            x.take(places, 1, mode="clip") if s else x for x, s in zip(inputs, streamed.inputs)
        ]
        if not first:
            checking.invoke(content, [*frames, *states])
        results = run([*frames, *states])
        calls.append(results[:count])
        states = results[count:]
    pairs = []
    for stream, parts, whole in zip(streamed.outputs, zip(*calls), expected):
        if stream:
            joined = np.moveaxis(np.concatenate(parts, stream.axis), stream.axis, 0)[
                -stream.offset :
            ]
            whole = np.moveaxis(whole, stream.axis, 0)
            pairs.append((joined[: len(whole)], whole[: len(joined)]))
        else:  # Unless a call ends where the sequence does, no window is the whole file's.
            pairs.append((whole if streamed.length % size else parts[-1], whole))
    return [actual for actual, _ in pairs], [wanted for _, wanted in pairs]


def _compare(graph: FileGraph, actual: Sequence[Any], expected: Sequence[Any]) -> None:
    for y, got, wanted in zip(graph.outputs, actual, expected):
        # Float kernels order their sums by the size of the operands.
        slack = 1e-3 * np.abs(wanted).max(initial=0) if wanted.dtype.kind == "f" else 0
        if not np.allclose(got, wanted, rtol=0, atol=slack):
            raise ExportError(
                f"As a loop or a stream, the output {y.name!r} is not what the file with all its "
                "steps written out gives, so it was not written. batch_size=None keeps that form."
            )
