"""LiteRT's interpreter in a process of its own, so that a kernel's abort cannot end the caller.

One child process serves all files. It starts in a tenth of a second, since it needs no TensorFlow.
"""

from __future__ import annotations

import atexit
import contextlib
import itertools
import os
import pathlib
import pickle
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

# As users run a file; on the kernels that tflite-micro shares; or with every tensor kept, on the
# built-in kernels or on XNNPACK's.
Kernels = Literal["default", "reference", "builtin", "unfused"]
_PROGRAM = pathlib.Path(__file__).with_name("runtime_process.py")


class RuntimeFailure(Exception):
    """LiteRT refused the file, or failed while it ran."""


class _Child:
    def __init__(self) -> None:
        self._parent = os.getpid()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - It lasts as long as the process.
        self._process = subprocess.Popen(
            [sys.executable, "-P", _PROGRAM],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))},
        )
        self.closed: list[int] = []  # Files that the child may drop with the next request.
        atexit.register(self.stop)

    @property
    def is_usable(self) -> bool:
        return self._parent == os.getpid() and self._process.poll() is None

    def request(self, *message: Any) -> tuple[Any, str | None]:
        """Returns a result, or why there is none."""
        process, start = self._process, os.fstat(self._log.fileno()).st_size
        assert process.stdin and process.stdout
        closed = [self.closed.pop() for _ in range(len(self.closed))]
        try:
            pickle.dump((closed, *message), process.stdin, pickle.HIGHEST_PROTOCOL)
            process.stdin.flush()
            return pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            status = process.wait()
            self._log.seek(start)
            lines = self._log.read().decode(errors="replace").splitlines()
            last = [line for line in lines if line and not line.startswith("INFO")][-1:]
            self.stop()
            return None, " ".join([f"It crashed, with the exit status {status}.", *last])
        except BaseException:  # Such as Ctrl-C. The answer would be taken for the next one's.
            self.stop()
            raise

    def stop(self) -> None:
        atexit.unregister(self.stop)
        if self._parent == os.getpid():
            self._process.kill()
            with contextlib.suppress(OSError), self._process, self._log:
                pass  # Leaving them closes the pipes and waits.


_LOCK = threading.Lock()
_KEYS = itertools.count()
_child: _Child | None = None


class Runtime:
    """One file in the interpreter, on one thread. Tensors go by their numbers in the file."""

    def __init__(self, content: bytes, kernels: Kernels = "default") -> None:
        self.seconds: list[float] = []  # What each call took, in the interpreter alone.
        self._source, self._key = (content, kernels), next(_KEYS)
        self._home: _Child | None = None

    def run(
        self, calls: Sequence[Mapping[int, np.ndarray]], read: Sequence[int] = ()
    ) -> list[list[np.ndarray]]:
        """Runs the file on each set of inputs, and returns the tensors `read` after each."""
        results = self._request("run", calls, read)
        self.seconds.extend(seconds for _, seconds in results)
        return [tensors for tensors, _ in results]

    def read(self, numbers: Sequence[int]) -> list[np.ndarray]:
        """Returns tensors as the last call left them."""
        return self._request("read", numbers)

    def _request(self, method: str, *arguments: Any) -> Any:
        global _child
        with _LOCK:
            if _child is None or not _child.is_usable:
                _child = _Child()
            source = None if self._home is _child else self._source
            if source:
                weakref.finalize(self, _child.closed.append, self._key)
            result, failure = _child.request(self._key, source, method, arguments)
            self._home = _child if failure is None else None
        if failure is not None:
            raise RuntimeFailure(failure)
        return result
