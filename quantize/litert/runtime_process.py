"""The program that runs LiteRT's interpreters for `runtime`. It imports nothing of this package.

It reads pickled requests from its parent on standard input, and answers on standard output.
"""

from __future__ import annotations

import os
import pickle
import signal
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

_KERNELS: dict[str, dict[str, Any]] = {
    "default": {},
    "reference": {"experimental_op_resolver_type": OpResolverType.BUILTIN_REF},
    "builtin": {
        "experimental_op_resolver_type": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
        "experimental_preserve_all_tensors": True,
    },
    "unfused": {
        "experimental_op_resolver_type": OpResolverType.BUILTIN,
        "experimental_preserve_all_tensors": True,
        "experimental_disable_delegate_node_fusion": True,
    },
}


class _Loaded:
    def __init__(self, content: bytes, kernels: str) -> None:
        self._interpreter = Interpreter(model_content=content, num_threads=1, **_KERNELS[kernels])
        self._shapes = {
            x["index"]: tuple(x["shape"]) for x in self._interpreter.get_input_details()
        }
        self._is_allocated = False

    def run(
        self, calls: Sequence[Mapping[int, np.ndarray]], read: Sequence[int]
    ) -> list[tuple[list[np.ndarray], float]]:
        results = []
        for inputs in calls:
            for number, array in inputs.items():
                if self._shapes[number] != array.shape:
                    self._interpreter.resize_tensor_input(number, array.shape)
                    self._shapes[number], self._is_allocated = array.shape, False
            if not self._is_allocated:
                self._interpreter.allocate_tensors()
                self._is_allocated = True
            for number, array in inputs.items():
                self._interpreter.set_tensor(number, array)
            start = time.perf_counter()
            self._interpreter.invoke()
            seconds = time.perf_counter() - start
            results.append((self.read(read), seconds))
        return results

    def read(self, numbers: Sequence[int]) -> list[np.ndarray]:
        return list(map(self._interpreter.get_tensor, numbers))


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what Ctrl-C ends.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # A kernel may print.
    loaded: dict[int, _Loaded] = {}
    while True:
        try:
            closed, key, source, method, arguments = pickle.load(sys.stdin.buffer)
        except EOFError:  # The parent has ended.
            return
        for old in closed:
            loaded.pop(old, None)
        try:
            if source:
                loaded[key] = _Loaded(*source)
            answer: tuple[Any, str | None] = getattr(loaded[key], method)(*arguments), None
        except (RuntimeError, ValueError, MemoryError) as error:
            answer = None, str(error)
        pickle.dump(answer, answers, pickle.HIGHEST_PROTOCOL)
        answers.flush()


if __name__ == "__main__":
    main()
