"""Progress bars, which the commands turn on. The library is silent."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import TextIO

import tqdm

_stream: contextvars.ContextVar[TextIO | None] = contextvars.ContextVar("progress", default=None)


@contextlib.contextmanager
def shown_on(stream: TextIO) -> Iterator[None]:
    """Draws bars on a stream, if it is a terminal."""
    token = _stream.set(stream if stream.isatty() else None)
    try:
        yield
    finally:
        _stream.reset(token)


@contextlib.contextmanager
def bar(description: str, total: int) -> Iterator[Callable[[int], object]]:
    """Yields a function that advances the bar."""
    stream = _stream.get()
    with tqdm.tqdm(
        desc=description, total=total, file=stream, disable=stream is None, leave=False
    ) as drawn:
        yield drawn.update
