"""Pretrained transformer encoders from the Hugging Face hub, as TensorFlow functions."""

from __future__ import annotations

import pathlib
import zipfile
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

TOKENS = 64
PATCH, SIDE = 14, 8  # A photo becomes SIDE x SIDE patches.
CALIBRATION, TEST = 256, 128


class Case(NamedTuple):
    function: Any  # A tf.function from a batch of inputs to their embeddings.
    calibration: list[np.ndarray]
    test: list[np.ndarray]


class _Checkpoint(tf.Module):
    """A checkpoint's tensors as variables, and the layers that read them by name."""

    def __init__(self, repository: str) -> None:
        from huggingface_hub import hf_hub_download
        from safetensors.numpy import load_file

        arrays = load_file(hf_hub_download(repository, "model.safetensors"))
        self.table = {}
        for name, array in arrays.items():
            is_kernel = array.ndim == 2 and "embeddings" not in name
            if array.dtype.kind == "f":
                self.table[name] = tf.Variable(np.float32(array.T if is_kernel else array))

    def count(self, suffix: str) -> int:
        return sum(name.endswith(suffix) for name in self.table)

    def dense(self, name: str, x: tf.Tensor) -> tf.Tensor:
        with tf.name_scope(name):
            return x @ self.table[f"{name}.weight"] + self.table[f"{name}.bias"]

    def norm(self, name: str, x: tf.Tensor, epsilon: float) -> tf.Tensor:
        centred = x - tf.reduce_mean(x, -1, keepdims=True)
        unit = centred * tf.math.rsqrt(tf.reduce_mean(tf.square(centred), -1, True) + epsilon)
        return unit * self.table[f"{name}.weight"] + self.table[f"{name}.bias"]

    def attention(self, name: str, x: tf.Tensor, heads: int, mask: Any = None) -> tf.Tensor:
        _, length, width = x.shape

        def split(part: str) -> tf.Tensor:
            y = tf.reshape(self.dense(f"{name}.{part}", x), [-1, length, heads, width // heads])
            return tf.transpose(y, [0, 2, 1, 3])

        scores = tf.matmul(split("query"), split("key"), transpose_b=True) * (heads / width) ** 0.5
        mixed = tf.nn.softmax(scores if mask is None else scores + mask) @ split("value")
        return tf.reshape(tf.transpose(mixed, [0, 2, 1, 3]), [-1, length, width])


def _case(function: Callable[..., tf.Tensor], inputs: list[np.ndarray]) -> Case:
    specs = [tf.TensorSpec((None, *x.shape[1:]), x.dtype, f"x{i}") for i, x in enumerate(inputs)]
    parts = [x[:CALIBRATION] for x in inputs], [x[CALIBRATION : CALIBRATION + TEST] for x in inputs]
    return Case(tf.function(function, input_signature=specs, autograph=False), *parts)


def bert(repository: str, data: pathlib.Path) -> Case:
    """A post-norm text encoder, which gives the mean of a passage's tokens."""
    from tokenizers import Tokenizer

    w = _Checkpoint(repository)

    def embed(ids: tf.Tensor, is_token: tf.Tensor) -> tf.Tensor:
        words, places, kinds = (
            w.table[f"embeddings.{name}_embeddings.weight"]
            for name in ("word", "position", "token_type")
        )
        rows = tf.reshape(tf.gather(words, tf.reshape(ids, [-1])), [-1, TOKENS, words.shape[1]])
        x = w.norm("embeddings.LayerNorm", rows + (places[:TOKENS] + kinds[0]), 1e-12)
        shares = tf.cast(is_token, tf.float32)
        mask = tf.reshape(shares * 1e9 - 1e9, [-1, 1, 1, TOKENS])
        for layer in (f"encoder.layer.{i}" for i in range(w.count("query.bias"))):
            y = w.attention(f"{layer}.attention.self", x, 12, mask)
            y = w.dense(f"{layer}.attention.output.dense", y)
            x = w.norm(f"{layer}.attention.output.LayerNorm", x + y, 1e-12)
            y = w.dense(
                f"{layer}.output.dense", tf.nn.gelu(w.dense(f"{layer}.intermediate.dense", x))
            )
            x = w.norm(f"{layer}.output.LayerNorm", x + y, 1e-12)
        return tf.reduce_sum(x * shares[:, :, None], 1) / tf.reduce_sum(shares, 1, keepdims=True)

    tokenizer = Tokenizer.from_pretrained(repository)
    tokenizer.enable_padding(length=TOKENS)
    tokenizer.enable_truncation(TOKENS)
    passages = (data / "text/passages.txt").read_text("utf-8").splitlines()
    rows = [(e.ids, e.attention_mask) for e in tokenizer.encode_batch(passages)]
    return _case(embed, [np.array(column, np.int32) for column in zip(*rows)])


def dinov2(repository: str, data: pathlib.Path) -> Case:
    """A pre-norm vision transformer, which gives its class token."""
    from PIL import Image

    w = _Checkpoint(repository)
    filters = tf.transpose(w.table["embeddings.patch_embeddings.projection.weight"], [2, 3, 1, 0])
    first, grid = tf.split(w.table["embeddings.position_embeddings"], [1, -1], 1)
    width, side = grid.shape[2], round(grid.shape[1] ** 0.5)
    grid = tf.image.resize(tf.reshape(grid, [1, side, side, width]), [SIDE, SIDE], "bicubic")
    places = tf.concat(
        [first + w.table["embeddings.cls_token"], tf.reshape(grid, [1, -1, width])], 1
    )
    w.table.update(filters=tf.Variable(filters), places=tf.Variable(places))

    def embed(images: tf.Tensor) -> tf.Tensor:
        x = tf.nn.conv2d(images, w.table["filters"], PATCH, "VALID")
        x = tf.nn.bias_add(x, w.table["embeddings.patch_embeddings.projection.bias"])
        x = (
            tf.pad(tf.reshape(x, [-1, SIDE**2, width]), [[0, 0], [1, 0], [0, 0]])
            + w.table["places"]
        )
        for layer in (f"encoder.layer.{i}" for i in range(w.count("query.bias"))):
            y = w.attention(f"{layer}.attention.attention", w.norm(f"{layer}.norm1", x, 1e-6), 6)
            y = w.dense(f"{layer}.attention.output.dense", y)
            x += y * w.table[f"{layer}.layer_scale1.lambda1"]
            y = tf.nn.gelu(w.dense(f"{layer}.mlp.fc1", w.norm(f"{layer}.norm2", x, 1e-6)))
            x += w.dense(f"{layer}.mlp.fc2", y) * w.table[f"{layer}.layer_scale2.lambda1"]
        return w.norm("layernorm", x[:, 0], 1e-6)

    with zipfile.ZipFile(data / "imagenet/photos.zip") as archive:
        names = np.random.default_rng(0).permutation(sorted(archive.namelist()))
        photos = (Image.open(archive.open(name)) for name in names[: CALIBRATION + TEST])
        pixels = np.stack([photo.resize((PATCH * SIDE,) * 2) for photo in photos]) / 255
    return _case(embed, [np.float32((pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225])])


MODELS = {
    "minilm": (bert, "sentence-transformers/all-MiniLM-L6-v2"),
    "e5": (bert, "intfloat/e5-small-v2"),
    "dinov2": (dinov2, "facebook/dinov2-small"),
}
