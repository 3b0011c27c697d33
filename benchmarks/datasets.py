"""Public data sets that the benchmarks read."""

from __future__ import annotations

import gzip
import os
import pathlib

import numpy as np

# Where Debian's dataset-fashion-mnist package puts it.
FASHION_MNIST = "/usr/share/datasets/fashion-mnist"

Labelled = tuple[np.ndarray, np.ndarray]


def fashion_mnist(folder: str | os.PathLike[str] = FASHION_MNIST) -> tuple[Labelled, Labelled]:
    """Returns `(x_train, y_train), (x_test, y_test)`. Images are float32 [28, 28, 1] in 0..1."""

    def read(name: str, header_bytes: int) -> np.ndarray:
        content = gzip.decompress(pathlib.Path(folder, name).read_bytes())
        return np.frombuffer(content, np.uint8, offset=header_bytes)

    def split(prefix: str) -> Labelled:
        images = read(f"{prefix}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28, 1)
        labels = read(f"{prefix}-labels-idx1-ubyte.gz", 8)
        return images.astype(np.float32) / 255, labels.astype(np.int32)

    return split("train"), split("t10k")
