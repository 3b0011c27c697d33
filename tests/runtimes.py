"""Runs files on tflite-micro's three builds and on older LiteRT wheels, each in its own process."""

import atexit
import functools
import pathlib
import pickle
import subprocess
import sys
import tempfile

import numpy as np

from tests.oracles import MODELS, decode, encode

BINARIES = MODELS.with_name("micro") / "bin"
BUILDS = ("reference", "cmsis-nn", "esp-nn")
WHEELS = ("tflite-runtime==2.14.0", "ai-edge-litert==1.2.0", "ai-edge-litert==2.1.0")
_CACHE = pathlib.Path.home() / ".cache" / "quantize-runtimes"
# Bytes go both ways, as the two processes have different versions of NumPy.
_WORKER = """
import pickle, sys
sys.path.insert(0, sys.argv[1])
import numpy as np
try:
    from ai_edge_litert.interpreter import Interpreter
except ImportError:
    from tflite_runtime.interpreter import Interpreter

def run(content, records):
    lite = Interpreter(model_content=content)
    lite.allocate_tensors()
    for record in records:
        for port, data in zip(lite.get_input_details(), record):
            codes = np.frombuffer(data, port["dtype"]).reshape(port["shape"])
            lite.set_tensor(port["index"], codes)
        lite.invoke()
        yield from (lite.get_tensor(port["index"]).tobytes() for port in lite.get_output_details())

while sys.stdin.buffer.peek(1):
    try:
        answer = b"".join(run(*pickle.load(sys.stdin.buffer)))
    except (RuntimeError, ValueError) as error:
        answer = str(error)
    pickle.dump(answer, sys.stdout.buffer)
    sys.stdout.buffer.flush()
"""


class RuntimeFailure(Exception):
    """A runtime refused a file, or aborted."""


def is_available(runtime):
    """A wheel is installed into a cache on its first use, where it exists for this Python."""
    if runtime in BUILDS:
        return (BINARIES / runtime).exists()
    return _install(runtime)


def available(test, names):
    """Returns those of some runtimes that are there, and skips a test if none is."""
    return list(filter(is_available, names)) or test.skipTest(f"None of {names} is available.")


@functools.cache
def _install(wheel):
    if not (_CACHE / wheel).exists():
        _CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=_CACHE) as scratch:
            folder = pathlib.Path(scratch, "wheel")
            command = [sys.executable, "-m", "pip", "install", "--target", folder, wheel, "numpy<2"]
            failed = subprocess.run(command, capture_output=True, check=False).returncode
            if not failed and not (_CACHE / wheel).exists():
                folder.rename(_CACHE / wheel)
    return (_CACHE / wheel).exists()


_workers = {}


@atexit.register
def _stop_workers():
    for worker in _workers.values():
        worker.communicate()


def _on_wheel(wheel, content, records):
    if wheel not in _workers:
        _workers[wheel] = subprocess.Popen(
            [sys.executable, "-S", "-c", _WORKER, _CACHE / wheel],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
    worker = _workers[wheel]
    pickle.dump((content, records), worker.stdin)
    worker.stdin.flush()
    try:
        answer = pickle.load(worker.stdout)
    except EOFError:
        _workers.pop(wheel).communicate()
        answer = f"the process ended with status {worker.returncode}"
    if isinstance(answer, str):
        raise RuntimeFailure(f"{wheel}: {answer}")
    return answer


def _on_build(build, content, records):
    with tempfile.TemporaryDirectory() as folder:
        model, given, results = (pathlib.Path(folder, name) for name in ("model", "in", "out"))
        model.write_bytes(content)
        given.write_bytes(b"".join(data for record in records for data in record))
        command = [BINARIES / build, model, given, results]
        done = subprocess.run(command, capture_output=True, errors="replace", check=False)
        if done.returncode:
            raise RuntimeFailure(f"{build}: status {done.returncode}. {done.stderr[:300]}")
        return results.read_bytes()


def run_on(runtime, file, *inputs):
    """Runs each sample on one of `BUILDS` or on a wheel, and returns real values as `File` does."""
    details = file.interpreter()
    ins, outs = details.get_input_details(), details.get_output_details()
    records = [[encode(*pair).tobytes() for pair in zip(ins, sample)] for sample in zip(*inputs)]
    answer = (_on_build if runtime in BUILDS else _on_wheel)(runtime, file.content, records)
    layout = np.dtype(
        [(str(i), port["dtype"], tuple(port["shape"])) for i, port in enumerate(outs)]
    )
    rows = np.frombuffer(answer, layout)
    return [
        decode(port, rows[str(i)].reshape(-1, *port["shape"][1:])) for i, port in enumerate(outs)
    ]
