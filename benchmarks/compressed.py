"""Compares the gzipped files of a pruned and clustered classifier with the converter's.

python -m benchmarks.compressed --networks=FILE [--model=resnet18.a1_in1k] [--sparsity=0.5]

`--networks` is as for benchmarks.pretrained. Nothing is trained again after the weights change, so
predictions are compared with those of the compressed float model.
"""

from __future__ import annotations

import gzip
import runpy
import sys
from typing import Any

import numpy as np
from absl import flags

from benchmarks.files import converter_file
from benchmarks.pretrained import float_file, our_file, predictions
from graph_transforms import commands


def compress(kernel: Any, sparsity: float, clusters: int) -> None:
    """Zeroes the smallest weights, and moves the others to centres that k-means finds."""
    weights = kernel.numpy()
    is_kept = np.abs(weights) > np.quantile(np.abs(weights), sparsity)
    kept = weights[is_kept]
    centres = np.quantile(kept, np.linspace(0, 1, clusters - 1))
    for _ in range(20):
        nearest = np.searchsorted((centres[1:] + centres[:-1]) / 2, kept)
        counts = np.bincount(nearest, minlength=len(centres))
        sums = np.bincount(nearest, kept, len(centres))
        centres = np.where(counts, sums / np.maximum(counts, 1), centres)
    weights[:] = 0
    weights[is_kept] = centres[nearest]
    kernel.assign(weights)


def main() -> int:
    values = flags.FlagValues()
    flags.DEFINE_string("networks", None, "The file that builds the models.", values)
    flags.DEFINE_string("model", "resnet18.a1_in1k", "timm's name for it.", values)
    flags.DEFINE_float("sparsity", 0.5, "The share of zeros in each layer.", flag_values=values)
    flags.DEFINE_integer("clusters", 16, "Values in a layer, with zero.", flag_values=values)

    def run(_: list[str]) -> None:
        commands.require(values, "networks")
        commands.import_tensorflow_quietly()
        networks = runpy.run_path(values.networks)
        model = networks["image_classifier"](f"timm/{values.model}")
        calibration, x, _ = networks["photos"]()
        for kernel in (w for w in model.weights if w.name == "kernel"):
            compress(kernel, values.sparsity, values.clusters)
        exact = predictions(float_file(model), x)
        print("| File | Bytes | Gzipped | Changed |\n|---|--:|--:|--:|")
        for name, content in (
            ("converter", converter_file(model, [calibration])),
            ("ours", our_file(model, calibration)),
        ):
            sizes = f"{len(content):,} | {len(gzip.compress(content)):,}"
            print(f"| {name} | {sizes} | {np.mean(predictions(content, x) != exact):.1%} |")

    return commands.run(run, values, __doc__)


if __name__ == "__main__":
    sys.exit(main())
