"""What `export` says about a file."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping

import numpy as np

from quantize.analysis.scores import Accuracy
from quantize.ir.graph import FloatNode
from quantize.litert.interface import FilePort
from quantize.memory.footprint import Footprint
from quantize.passes.lowering.lower import float_lines
from quantize.targets.target import Release

_NOT_MEASURED = (
    "not measured against the float model, as this model holds no samples; `quantize.compare` "
    "takes some"
)


@dataclasses.dataclass(frozen=True)
class Latency:
    """The quickest of several runs in LiteRT, on one thread of this machine."""

    ms: float
    float_ms: float | None  # None if no float file could be made that takes the same inputs.
    # If the file is the slower: kinds of ops, each with its count and its share of the time.
    slowest: tuple[tuple[str, int, float], ...] = ()

    def lines(self) -> list[str]:
        beside = "" if self.float_ms is None else f", and {self.float_ms:.3g} ms for the float file"
        kinds = ", ".join(f"{share:.0%} in {count} {kind}" for kind, count, share in self.slowest)
        lines = [f"latency on one thread of this machine: {self.ms:.3g} ms{beside}"]
        return lines + [f"  slower than float here, with its time spent {kinds}"] * bool(kinds)


@dataclasses.dataclass(frozen=True)
class ExportReport:
    path: str
    bytes: int
    ops: Mapping[str, int]  # How many of each operator the file has.
    # The most integer levels by which one op was from the simulation, given the same inputs.
    mismatch: int
    # The mean levels by which the outputs were from it, from end to end.
    output_mismatch: float
    floats: tuple[FloatNode, ...] = ()  # What stayed float, and why.
    inputs: tuple[FilePort, ...] = ()
    outputs: tuple[FilePort, ...] = ()
    notes: tuple[str, ...] = ()  # What calibration left out or widened, and any warning.
    accuracy: Accuracy | None = None  # Against the float model. None if there were no samples.
    scheme: str = ""  # Such as "dynamic range", if the file is not meant to be full-integer.
    oldest_release: Release | None = None  # Every later one runs the file too. For LiteRT only.
    footprint: Footprint | None = None  # RAM and arithmetic. None if there are several signatures.
    # Times the file on its first call, so that an export whose report is not read does not wait.
    timer: Callable[[], Latency] | None = dataclasses.field(default=None, repr=False, compare=False)

    @property
    def latency(self) -> Latency | None:
        return self.timer() if self.timer else None

    @property
    def arena_bytes(self) -> int | None:
        """The size of tensor arena that tflite-micro needs, where it can run the file as it is."""
        return self.footprint.arena_bytes if self.footprint else None

    @property
    def macs(self) -> int | None:
        """The multiply-accumulates of one run."""
        return self.footprint.macs if self.footprint else None

    @property
    def min_runtime_version(self) -> str | None:
        """That release in TensorFlow's numbering, as the file's metadata gives it."""
        return self.oldest_release.runtime_version if self.oldest_release else None

    @property
    def sqnr(self) -> float | None:
        """Of the worst output, in decibels."""
        return self.accuracy.sqnr if self.accuracy else None

    @property
    def changed(self) -> float | None:
        """The share of predictions that differ from the float model's, if there are any."""
        return self.accuracy.changed if self.accuracy else None

    def _agreement(self) -> str:
        return (
            f"LiteRT against the simulation, in integer levels: each op alone is within "
            f"{self.mismatch}; carried through all ops, that moves the outputs by "
            f"{self.output_mismatch:.2f} on average"
        )

    def __str__(self) -> str:
        ops = ", ".join(f"{count} {name}" for name, count in self.ops.items())
        kind = f"{len(self.floats)} ops in float" if self.floats else "fully integer"
        kind = self.scheme or kind
        lines = [
            *(self.accuracy.lines() if self.accuracy else [_NOT_MEASURED]),
            *self.notes,
            *(self.latency.lines() if self.latency else ()),
            *(f"input {_described(port)}" for port in self.inputs),
            *(f"output {_described(port)}" for port in self.outputs),
            f"ops: {ops}",
            *(self.footprint.lines() if self.footprint else ()),
            *([f"runs on {self.oldest_release} and later"] if self.oldest_release else []),
            *([] if self.scheme else [self._agreement()]),
            *(f"float: {line}" for line in float_lines(self.floats)),
        ]
        return "\n  ".join([f"{self.path}: {self.bytes:,} bytes, {kind}", *lines])


def _described(port: FilePort) -> str:
    if not port.scale:
        return str(port)
    codes = np.iinfo(port.dtype)
    least, greatest = ((code - port.zero_point) * port.scale for code in (codes.min, codes.max))
    return f"{port}, holds {least:.4g} to {greatest:.4g}"
