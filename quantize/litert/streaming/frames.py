"""Streams of frames, and the states that hold their past."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from quantize.litert.operators import FileTensor, Operator, constant
from quantize.litert.scans import resized


class Stream(NamedTuple):
    """A tensor of the whole-sequence file, as each call makes a part of it."""

    tensor: FileTensor
    axis: int  # Time.
    # The place in the whole tensor of the first call's first frame. Frames before place 0 are
    # meaningless; frames that a positive offset skips are padding.
    offset: int
    is_flattened: bool = False  # Whether its time axis has taken in the channels.

    @property
    def size(self) -> int:
        return self.tensor.shape[self.axis]


class StreamWriter:
    """Collects one call's operators, and its states with the tensors that replace them."""

    def __init__(self) -> None:
        self.operators: list[Operator] = []
        self.states: dict[FileTensor, FileTensor] = {}
        self._joined: dict[tuple[FileTensor, int], FileTensor] = {}
        self._counted_calls = 0

    def emit(self, code: str, inputs: list[Any], y: FileTensor, **attrs: Any) -> FileTensor:
        operands = [x if isinstance(x, FileTensor) else constant("const", x) for x in inputs]
        self.operators.append(Operator(code, operands, [y], attrs))
        return y

    def reshape(self, x: FileTensor, shape: tuple[int, ...]) -> FileTensor:
        return self.emit("RESHAPE", [x, shape], x.like(x.name, shape=shape, data=None))

    def frames(self, stream: Stream, first: int, count: int) -> FileTensor:
        """Returns `count` frames that move on with each call, and are from `first` in the first."""
        x, axis, past = stream.tensor, stream.axis, max(stream.offset - first, 0)
        if past and (x, past) not in self._joined:
            state, joined = (resized(x, axis, past + extra) for extra in (0, stream.size))
            self._joined[x, past] = self.emit("CONCATENATION", [state, x], joined, axis=axis)
            self.states[state] = self._cut(joined, axis, stream.size, past)
        return self._cut(self._joined.get((x, past), x), axis, first - stream.offset + past, count)

    def _cut(self, x: FileTensor, axis: int, first: int, count: int) -> FileTensor:
        if count == x.shape[axis]:
            return x
        y, corner = resized(x, axis, count), [first * (i == axis) for i in range(len(x.shape))]
        return self.emit("SLICE", [x, corner, y.shape], y)

    def delayed(self, stream: Stream, offset: int) -> Stream:
        return stream._replace(tensor=self.frames(stream, offset, stream.size), offset=offset)

    def from_call(self, calls: np.ndarray, x: FileTensor, before: FileTensor) -> FileTensor:
        """Returns `x` wherever that many calls have gone before, and `before` elsewhere."""
        self._counted_calls = max(self._counted_calls, int(calls.max()))
        has_begun = FileTensor(f"{x.name}/has_begun", calls.shape, "bool")
        self.emit("GREATER_EQUAL", [self._counter, calls], has_begun)
        return self.emit("SELECT_V2", [has_begun, x, before], x.like(x.name))

    def zeroed(self, stream: Stream) -> Stream:
        """Clears the frames before the sequence's start, so that they can stand for padding."""
        if stream.offset >= 0:
            return stream
        x, places = stream.tensor, stream.offset + np.arange(stream.size)
        calls = -(places // stream.size).reshape(-1, *[1] * (len(x.shape) - stream.axis - 1))
        zero = x.like("zero", shape=(1,), data=x.encode(np.zeros(1)))
        return stream._replace(tensor=self.from_call(calls, x, zero))

    @functools.cached_property
    def _counter(self) -> FileTensor:
        return FileTensor("calls", (1,), "int32")

    def count_calls(self) -> None:
        """Adds the state that `from_call` reads, if needed. It stops, so it cannot overflow."""
        if self._counted_calls:
            calls = self._counter
            more = self.emit("ADD", [calls, [1]], calls.like("calls/more"))
            self.states[calls] = self.emit("MINIMUM", [more, [self._counted_calls]], more.like(""))
