"""Lets a script that turned TensorFlow 2's behaviour off call the functions that need it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import tensorflow as tf

from quantize import tf_internals


@contextlib.contextmanager
def eager_mode() -> Iterator[None]:
    """Runs ops at once, and makes a shape's sizes plain numbers. It also serves as a decorator."""
    with contextlib.ExitStack() as stack:
        if not tf.executing_eagerly():
            stack.enter_context(tf_internals.eager_mode())
        if not isinstance(tf.TensorShape([1])[0], int):
            tf.compat.v1.enable_v2_tensorshape()
            stack.callback(tf.compat.v1.disable_v2_tensorshape)
        yield
