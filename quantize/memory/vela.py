"""Asks Arm's Vela compiler what a file will cost on an Ethos-U."""

from __future__ import annotations

import csv
import dataclasses
import importlib.util
import pathlib
import re
import subprocess
import sys
import tempfile


@dataclasses.dataclass(frozen=True)
class VelaEstimate:
    accelerator: str
    cycles: int = 0
    sram_bytes: int = 0
    flash_bytes: int = 0
    cpu_ops: int = 0  # Their cycles are not counted.
    failure: str = ""  # Why there are no figures, if Vela could not compile the file.

    def __str__(self) -> str:
        if self.failure:
            return f"Vela cannot compile the file for {self.accelerator}: {self.failure}"
        left = f", and {self.cpu_ops} ops on the CPU" * bool(self.cpu_ops)
        return (
            f"Vela, for {self.accelerator}: {self.cycles:,} cycles, {self.sram_bytes:,} bytes of "
            f"SRAM, {self.flash_bytes:,} bytes of flash{left}"
        )


def estimate(content: bytes, accelerator: str, system: str) -> VelaEstimate | None:
    """Returns None if Vela is not installed. The weights are in flash, and all else is in SRAM."""
    if not importlib.util.find_spec("ethosu") or not importlib.util.find_spec("ethosu.vela"):
        return None
    with tempfile.TemporaryDirectory() as name:
        folder = pathlib.Path(name)
        (folder / "model.tflite").write_bytes(content)
        # In a process of its own, since it prints, and may abort.
        command = [sys.executable, "-m", "ethosu.vela", "model.tflite", "--output-dir=."]
        command += [f"--accelerator-config={accelerator}", "--config=Arm/vela.ini"]
        command += [f"--system-config={system}", "--memory-mode=Shared_Sram"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
        summary = next(folder.glob("*.csv"), None)
        if done.returncode or not summary:
            said = (done.stderr.strip() or done.stdout.strip() or "it crashed").splitlines()
            return VelaEstimate(accelerator, failure=said[-1])
        row = next(csv.DictReader(summary.read_text().splitlines()))
    on_cpu = re.search(r"CPU operators = (\d+)", done.stdout)
    return VelaEstimate(
        accelerator,
        cycles=round(float(row["cycles_total"])),
        sram_bytes=round(1024 * float(row["sram_memory_used"])),
        flash_bytes=round(1024 * float(row["off_chip_flash_memory_used"])),
        cpu_ops=int(on_cpu[1]) if on_cpu else 0,
    )
