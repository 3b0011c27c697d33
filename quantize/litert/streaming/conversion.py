"""Rewrites a graph operator by operator, from whole sequences to streams."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple, NoReturn

import numpy as np

from quantize.analysis.loops import MIN_STEPS
from quantize.errors import ExportError
from quantize.kernels.convolution import same_padding
from quantize.litert import scans, tidying
from quantize.litert.operators import FileGraph, FileTensor, Operator, constant, copying
from quantize.litert.scans import Rows, Scan, resized
from quantize.litert.streaming.axes import REDUCING, result_axis
from quantize.litert.streaming.frames import Stream, StreamWriter
from quantize.memory import windows

_SLIDING = ("CONV_2D", "DEPTHWISE_CONV_2D", *windows.POOLS)
_PADS_END = "it pads the end of the sequence, so it needs the future. Use causal or valid padding"


class Streamed(NamedTuple):
    graph: FileGraph  # Its last inputs and outputs are the states, in pairs.
    frames: int  # Of the inputs, in one call.
    length: int  # Of the whole sequence.
    inputs: list[bool]  # Whether each input of the model is a sequence.
    outputs: list[Stream | None]  # None for one that sums up a window, or all frames so far.

    def notes(self) -> list[str]:
        count = len(self.graph.inputs) - len(self.inputs)
        lines = [
            f"streams {self.frames} of {self.length} frames a call, with {count} states: start "
            "each at the real value 0 (its zero point), then give it what NAME_next returned"
        ]
        for y, stream in zip(self.graph.outputs, self.outputs):
            if stream is None:
                fact = f"is the whole sequence's once {self.length} frames are in, with no delay"
            elif stream.offset:
                fact = f"has a delay of {-stream.offset} of its frames: drop that many at the start"
            else:
                fact = "has no delay"
            lines.append(f"{y.name} {fact}")
        return lines


class _Uneven(Exception):
    """A call's frames are not a whole number of some layer's strides."""


def stream(graph: FileGraph, frames: Any, layers: Mapping[FileTensor, str]) -> Streamed:
    """Time is the axis after the batch. `layers` names the layer that makes each tensor."""
    if not isinstance(frames, numbers.Integral) or isinstance(frames, bool) or int(frames) < 1:
        raise ExportError(f"stream_frames is {frames!r}, but must be a positive integer.")
    scanned, least = scans.with_scans(graph), 1
    while True:  # Each round finds a factor that the number of frames must have.
        try:
            streamed = _Converter(scanned, least, layers).run()
            break
        except _Uneven as factor:
            least *= factor.args[0]
    if int(frames) % least:
        raise ExportError(
            f"stream_frames is {frames}, but the model's strides and pooling move on by {least} "
            f"frames at a time. Give a multiple of {least}."
        )
    return streamed if frames == least else _Converter(scanned, int(frames), layers).run()


class _Converter:
    def __init__(self, graph: FileGraph, frames: int, layers: Mapping[FileTensor, str]) -> None:
        self.graph, self.frames, self.layers = graph, frames, layers
        self.out = StreamWriter()
        self.streams: dict[FileTensor, Stream] = {}
        # Tensors that are known only at the end of the sequence, and the op that made them so.
        self.summaries: dict[FileTensor, Operator] = {}
        self.copies: dict[FileTensor, FileTensor] = {}  # Of the tensors that are no streams.
        first = max(graph.inputs, key=lambda x: min(len(x.shape), 3))
        self.length = first.shape[1] if len(first.shape) > 1 else 1
        if self.length < 2:
            raise ExportError(
                f"stream_frames needs a sequence along the axis after the batch, but the input "
                f"{first.name!r} has the shape {first.shape}. Export a whole sequence's shape."
            )

    def run(self) -> Streamed:
        graph = self.graph
        is_sequence = [x.shape[1:2] == (self.length,) for x in graph.inputs]
        for x in (x for x, is_one in zip(graph.inputs, is_sequence) if is_one):
            self.streams[x] = Stream(resized(x, 1, self.frames), 1, 0)
        inputs = [self.streams[x].tensor if x in self.streams else x for x in graph.inputs]
        for op in graph.operators:
            self._convert(op)
        results = [self._aligned([y])[y] if y in self.streams else None for y in graph.outputs]
        outputs = [s.tensor if s else self.copies.get(y, y) for y, s in zip(graph.outputs, results)]
        self.out.count_calls()
        states = self.out.states
        streamed = FileGraph(self.out.operators, [*inputs, *states], [*outputs, *states.values()])
        tidying.tidy(streamed)
        self._name_ports(streamed, list(states))
        return Streamed(streamed, self.frames, self.length, is_sequence, results)

    def _name_ports(self, streamed: FileGraph, states: Sequence[FileTensor]) -> None:
        taken, stem = [x.name for x in (*self.graph.inputs, *self.graph.outputs)], "state_"
        while any(name.startswith(stem) for name in taken):
            stem = f"stream_{stem}"
        for number, state in enumerate(states):
            state.name = f"{stem}{number}"
        names = [*(y.name for y in self.graph.outputs), *(f"{x.name}_next" for x in states)]
        for i, (y, name) in enumerate(zip(streamed.outputs, names)):
            if y in (*streamed.inputs, *streamed.outputs[:i]):
                streamed.outputs[i] = y.like(name)
                streamed.operators += copying(y, streamed.outputs[i])
            streamed.outputs[i].name = name

    def _refuse(self, op: Operator, reason: str) -> NoReturn:
        made = (
            [y for part in op.attrs["scan"].body for y in part.outputs] if op.code == "SCAN" else []
        )
        layer = next((self.layers[y] for y in (*made[::-1], *op.outputs) if y in self.layers), None)
        raise ExportError(
            f"The layer {layer or op.outputs[0].name!r} cannot be streamed: {reason}, or export "
            "without stream_frames."
        )

    def _convert(self, op: Operator) -> None:
        axes = {x: self.streams[x].axis for x in op.inputs if x in self.streams}
        summary = next((self.summaries[x] for x in op.inputs if x in self.summaries), None)
        if op.code == "SCAN" and not summary:
            self._recur(op, op.attrs["scan"])
        elif not axes and op.code != "SCAN":
            self._once(op, {}, summary)
        elif not summary and not op.tables and self._streamed(op, axes):
            pass
        elif op.code in REDUCING or (axes and all(self.streams[x].is_flattened for x in axes)):
            self._once(op, {x: self._latest(x, 0, x.shape[a]) for x, a in axes.items()}, op)
        elif summary:
            self._refuse(
                summary,
                "it sums up the whole sequence for later frame-wise layers, so they need the "
                "future. Take it out",
            )
        elif op.code == "UNPACK":
            self._refuse(
                op,
                "it takes the frames apart for steps that are not all alike. Build a recurrent "
                f"layer with a loop of at least {MIN_STEPS} steps, and one bit width",
            )
        else:
            self._refuse(
                op,
                f"its {op.code} needs future frames, or a frame's place in the sequence. Use a "
                "layer that looks a fixed number of frames back",
            )

    def _streamed(self, op: Operator, axes: Mapping[FileTensor, int]) -> bool:
        """Writes an op that keeps the time axis or reads a window of it, and says if it did."""
        if (axis := result_axis(op, axes)) is not None:
            aligned = self._aligned(list(axes))
            tensors = {x: stream.tensor for x, stream in aligned.items()}
            self._framewise(op, tensors, next(iter(aligned.values())), axis)
            return True
        if list(axes) != op.inputs[:1]:
            return False
        stream = self.streams[op.inputs[0]]
        if op.code in _SLIDING and stream.axis in (1, 2):
            self._slide(op, stream)
        elif op.code == "PAD":
            self._pad(op, stream)
        elif op.code == "RESHAPE":
            return self._reshape(op, stream)
        elif (ranges := scans.slice_ranges(op)) and ranges[stream.axis].step > 0:
            self._slice(op, stream, ranges[stream.axis])
        else:
            return False
        return True

    def _aligned(self, wholes: Sequence[FileTensor]) -> dict[FileTensor, Stream]:
        """Delays the streams to the slowest. Padding becomes real frames."""
        offset = min(0, *(self.streams[x].offset for x in wholes))
        return {x: self.out.delayed(self.streams[x], offset) for x in wholes}

    def _write(self, op: Operator, tensors: Mapping[FileTensor, FileTensor]) -> None:
        self.out.operators.append(scans.renamed(op, {**self.copies, **tensors}))

    def _once(self, op: Operator, tensors: Mapping[Any, Any], summary: Operator | None) -> None:
        """Writes an op whose results have no time axis."""
        self.copies.update((y, y.like(y.name)) for y in op.outputs)
        self.summaries.update(dict.fromkeys(op.outputs, summary) if summary else {})
        self._write(op, tensors)

    def _framewise(self, op: Operator, tensors: Mapping[Any, Any], like: Stream, axis: int) -> None:
        made = {y: resized(y, axis, like.size) for y in op.outputs}
        self.streams.update((y, like._replace(tensor=part, axis=axis)) for y, part in made.items())
        self._write(op, {**tensors, **made})

    def _end(self, stream: Stream) -> int:
        """Returns how many frames a stream has had once the whole sequence is in."""
        return stream.offset + stream.size * self.length // self.frames

    def _latest(self, whole: FileTensor, first: int, count: int) -> FileTensor:
        """Returns a window that slides, and is at `first` once the whole sequence is in."""
        stream = self.streams[whole]
        later = max(self._end(stream) - first - count, 0)
        return self.out.frames(stream, stream.offset + stream.size - later - count, count)

    def _windows(self, stream: Stream, size: int, stride: int) -> tuple[FileTensor, Stream]:
        """Returns the frames of the windows that a call completes, and the results' stream."""
        count = _whole(Fraction(stream.size, stride))
        offset = min((stream.offset + stream.size - size) // stride - count + 1, 0)
        frames = self.out.frames(stream, offset * stride, (count - 1) * stride + size)
        return frames, Stream(resized(frames, stream.axis, count), stream.axis, offset)

    def _slide(self, op: Operator, stream: Stream) -> None:
        x, axis = op.inputs[0], stream.axis
        size, stride = windows.filter_size(op, axis), windows.stride(op, axis)
        if op.attrs["padding"] == "SAME" and any(same_padding(x.shape[axis], size, stride)):
            self._refuse(op, _PADS_END)
        if op.outputs[0].shape[axis] == 1:
            window = self._latest(x, 0, size)
            self._once(op, {x: window}, op)
        else:
            frames, results = self._windows(stream, size, stride)
            self._framewise(op, {x: frames}, results, axis)

    def _slice(self, op: Operator, stream: Stream, kept: range) -> None:
        x, axis = op.inputs[0], stream.axis
        shifted = stream._replace(offset=stream.offset - kept.start)
        if len(kept) == 1:
            frames, results = self._latest(x, kept.start, 1), None
        else:
            frames, results = self._windows(shifted, 1, kept.step)
        bounds = [np.array(bound.data) for bound in op.inputs[1:]]
        bounds[0][axis], bounds[1][axis] = 0, frames.shape[axis]
        op = dataclasses.replace(op, inputs=[frames, *(constant("bounds", b) for b in bounds)])
        if results:
            shrunk = op.attrs.get("shrink_axis_mask", 0) % (1 << axis)
            self._framewise(op, {}, results, axis - shrunk.bit_count())
        else:
            self._once(op, {}, op)

    def _pad(self, op: Operator, stream: Stream) -> None:
        """Padding at the start needs no op: the states that stand there begin as zeros."""
        amounts = np.array(op.inputs[1].data)
        before, after = amounts[stream.axis].tolist()
        if after:
            self._refuse(op, _PADS_END)
        stream = self.out.zeroed(stream) if before else stream
        self.streams[op.outputs[0]] = stream = stream._replace(offset=stream.offset + before)
        amounts[stream.axis] = 0
        if amounts.any():
            tensors = {op.inputs[0]: stream.tensor, op.inputs[1]: constant("paddings", amounts)}
            self._framewise(op, tensors, stream, stream.axis)

    def _reshape(self, op: Operator, stream: Stream) -> bool:
        """A reshape may also split frames or join them."""
        before, (y,) = op.inputs[0].shape, op.outputs
        outer = math.prod(before[: stream.axis])
        axes = [i for i, n in enumerate(y.shape) if n > 1 and math.prod(y.shape[:i]) == outer]
        if not axes:
            return False
        rate = Fraction(y.shape[axes[0]], before[stream.axis])
        stream = self.out.delayed(stream, stream.offset - stream.offset % rate.denominator)
        shape = resized(y, axes[0], _whole(stream.size * rate)).shape
        is_flattened = axes[0] == len(shape) - 1 and (rate > 1 or len(before) > 2)
        part = self.out.reshape(stream.tensor, shape)
        self.streams[y] = Stream(part, axes[0], int(stream.offset * rate), is_flattened)
        return True

    def _recur(self, op: Operator, scan: Scan) -> None:
        """Runs a call's steps of a recurrence, from the states that the call before left."""
        streams = self._steps(op, scan)
        offset = min(0, *(s.offset for s in streams))
        if not all(isinstance(source, Rows) for source in scan.results.values()):
            offset -= max(
                min(self._end(s._replace(offset=offset)) for s in streams) - scan.length, 0
            )
        size, steps = streams[0].size, {}
        for stream, (_, rows) in zip(streams, scan.reads):
            parts = self._frames_apart(self.out.delayed(stream, offset))
            steps[rows.element] = [self.out.reshape(part, rows.element.shape) for part in parts]
        states = {x: x.like(x.name, data=None) for x in scan.carried}
        current, history = dict(states), []
        call, start = divmod(-offset, size)
        for step in range(size):
            for x in current if step == start else ():
                if offset or x.data is None or x.decode(x.data).any():
                    initial = self.copies.get(x, x)
                    current[x] = self.out.from_call(np.array([call + 1]), current[x], initial)
            tensors = {**self.copies, **current, **{x: rows[step] for x, rows in steps.items()}}
            self.out.operators += scan.step(tensors)
            current = {x: tensors[y] for x, y in scan.carried.items()}
            history.append(tensors)
        self.out.states.update((states[x], y) for x, y in current.items())
        for y, source in scan.results.items():
            if isinstance(source, Rows):
                part = self._joined([tensors[source.element] for tensors in history], source.axis)
                self.streams[y] = Stream(part, source.axis, offset)
            else:
                self.copies[y], self.summaries[y] = history[-1][source], op

    def _steps(self, op: Operator, scan: Scan) -> list[Stream]:
        """Returns the streams that a recurrence reads, with place 0 at its first step."""
        filled = [rows for rows in scan.results.values() if isinstance(rows, Rows)]
        if any(rows.places.step < 0 for rows in (*filled, *(rows for _, rows in scan.reads))):
            self._refuse(op, "it runs backwards, so it needs the future. Use a forward layer")
        streams = [
            stream._replace(offset=stream.offset - rows.places.start)
            for x, rows in scan.reads
            if (stream := self.streams.get(x)) and (stream.axis, 1) == (rows.axis, rows.places.step)
        ]
        others = [x for x in (*scan.carried, *scan.invariants) if x in self.streams]
        if others or not streams or len(streams) < len(scan.reads):
            self._refuse(
                op, "its steps do not each read one frame. Use a layer that runs over time"
            )
        return streams

    def _frames_apart(self, stream: Stream) -> list[FileTensor]:
        x, axis = stream.tensor, stream.axis
        if stream.size == 1:
            return [x]
        shape = (*x.shape[:axis], *x.shape[axis + 1 :])
        parts = [x.like(x.name, shape=shape) for _ in range(stream.size)]
        self.out.operators.append(Operator("UNPACK", [x], parts, {"num": len(parts), "axis": axis}))
        return parts

    def _joined(self, rows: list[FileTensor], axis: int) -> FileTensor:
        packing = scans.pack(rows, axis, rows[0].name)
        if len(rows) == 1:
            return self.out.reshape(rows[0], packing.outputs[0].shape)
        self.out.operators.append(packing)
        return packing.outputs[0]


def _whole(count: Fraction) -> int:
    if count.denominator > 1:
        raise _Uneven(count.denominator)
    return int(count)
