"""Compares tflite-micro's arena for our files with that for TFLiteConverter's.

python -m benchmarks.arena [--models=plain_cnn,keyword_spotting] [--repeats=3]

It needs the three builds of tflite-micro in ../shared/micro. An arena is the most that any of them
used. Times are this machine's, with CMSIS-NN's portable kernels.
"""

from __future__ import annotations

import resource
import statistics
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from absl import flags

from benchmarks.files import converter_file
from graph_transforms import commands

_TIMED_MACS = 2e8  # Enough to outweigh the start of a process.
_HEADINGS = (
    *("Model", "Converter's arena", "Default", "`least`", "Ratio", "Reported / used"),
    *("More MACs", "More flash", "Time"),
)


def _seconds(content: bytes, inputs: Sequence[Any], runs: int) -> float:
    from tests.quantize.memory.support import on_builds

    start = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime
    on_builds(content, inputs, ["cmsis-nn"], runs)
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime - start


def measure(name: str, model: Any, repeats: int) -> float:
    """Prints a row, and returns the ratio of the least arena to the converter's."""
    import quantize
    from benchmarks.published import machine_sounds
    from tests.oracles import File, encode, normal
    from tests.quantize.memory.support import on_builds

    samples = normal(4, *model.input_shape[1:])
    if name == "anomaly_detection":  # It answers all noise alike, which only 16 bits could show.
        samples = machine_sounds(samples.shape[1:], 128).copy()
    qmodel = quantize.prepare(model, samples, target="tflite-micro", effort="fast")
    whole, tiled = (File.export(qmodel, max_arena=budget) for budget in (None, "least"))
    inputs = [encode(whole.interpreter().get_input_details()[0], samples[0])]
    contents = converter_file(model, [samples]), whole.content, tiled.content
    outputs, arenas = zip(*(on_builds(content, inputs, runs=1) for content in contents))
    assert outputs[1] == outputs[2], f"Tiling changed the outputs of {name}."
    theirs, default, least = map(max, arenas)
    reported = [
        f.report.arena_bytes / n for f, used in zip((whole, tiled), arenas[1:]) for n in used
    ]
    runs = int(_TIMED_MACS / whole.report.macs) + 1
    seconds = [[_seconds(c, inputs, runs) for c in contents[1:]] for _ in range(repeats)]
    cells = [
        *(name, f"{theirs:,}", f"{default:,}", f"{least:,}", f"{least / theirs:.2f}"),
        f"{min(reported):.3f}-{max(reported):.3f}",
        f"{tiled.report.macs / whole.report.macs - 1:.1%}",
        f"{len(tiled.content) - len(whole.content):,}",
        f"{np.min(seconds, 0)[1] / np.min(seconds, 0)[0]:.2f}" if repeats else "",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)
    return least / theirs


def main() -> int:
    values = flags.FlagValues()
    flags.DEFINE_list(
        "models", [], "Names from arena_models.py; all by default.", flag_values=values
    )
    flags.DEFINE_integer("repeats", 3, "Timed runs of each file.", flag_values=values)

    def run(_: list[str]) -> None:
        commands.import_tensorflow_quietly()
        import keras

        from benchmarks import arena_models
        from tests import oracles, zoo

        for group in (arena_models.NETWORKS, arena_models.MLPERF_TINY):
            if not (names := [name for name in group if name in (values.models or group)]):
                continue
            print(f"| {' | '.join(_HEADINGS)} |\n|---|{'--:|' * (len(_HEADINGS) - 1)}")
            ratios = []
            for name in names:
                keras.utils.set_random_seed(0)
                model = group[name]()
                if group is arena_models.NETWORKS:  # Untrained batch norms would leave no signal.
                    zoo.settle(model, [oracles.normal(2, *model.input_shape[1:])])
                ratios.append(measure(name, model, values.repeats))
            print(f"\nThe ratios' geometric mean is {statistics.geometric_mean(ratios):.3f}.\n")

    return commands.run(run, values, __doc__)


if __name__ == "__main__":
    sys.exit(main())
