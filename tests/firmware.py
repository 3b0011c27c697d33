"""Builds examples/firmware around a model's header, and runs it on the host or in QEMU."""

import fcntl
import pathlib
import shutil
import subprocess

from tests.oracles import MODELS

EXAMPLE = pathlib.Path(__file__).resolve().parents[1] / "examples" / "firmware"
ARCHIVE = MODELS.with_name("micro") / "sources.tar.xz"
_CACHE = pathlib.Path.home() / ".cache" / "quantize-firmware"
_TOOLS = {"host": ["make", "g++"], "cortex-m4": ["make", "arm-none-eabi-g++", "qemu-system-arm"]}
_KERNELS = (
    "add concatenation conv depthwise_conv dequantize fully_connected pad pooling quantize reduce "
    "reshape slice softmax strided_slice"
)


def can_build(board):
    return ARCHIVE.exists() and all(map(shutil.which, _TOOLS[board]))


def run(folder, board):
    """Takes a folder that holds model.h. The library is compiled once, into a cache."""
    _CACHE.mkdir(parents=True, exist_ok=True)
    with open(_CACHE / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (_CACHE / "sources").exists():
            shutil.unpack_archive(ARCHIVE, _CACHE / "unpacking", filter="data")
            (_CACHE / "unpacking").rename(_CACHE / "sources")
        settings = {
            "BOARD": board,
            "BUILD": _CACHE,
            "KERNELS": _KERNELS,
            "OPTIMIZE": "-O0" if board == "host" else "-O1",
            "TFLM": _CACHE / "sources/tflite-micro",
            "CMSIS_NN": _CACHE / "sources/CMSIS-NN",
            "THIRD_PARTY": _CACHE / "sources/esp-tflite-micro/third_party",
        }
        command = ["make", "-s", "-f", EXAMPLE / "Makefile"]
        command += [f"{name}={value}" for name, value in settings.items()]
        return subprocess.run(
            command, cwd=folder, input="", capture_output=True, text=True, timeout=1800, check=False
        )
