"""What a command does around its work: starting TensorFlow, and naming the model in errors."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator

from graph_transforms import commands
from graph_transforms.errors import GraphError
from quantize.errors import DataError, QuantizeError


@contextlib.contextmanager
def working_on(model: str | None) -> Iterator[None]:
    """Starts TensorFlow quietly and shows progress. An error about the model names its file."""
    commands.import_tensorflow_quietly()
    import tensorflow as tf

    from quantize import progress

    try:
        with progress.shown_on(sys.stderr):
            yield
    except tf.errors.OpError as error:
        raise QuantizeError(f"{model}: TensorFlow cannot run it: {error.message}") from None
    except (QuantizeError, GraphError) as error:
        if model is None or isinstance(error, DataError) or model.rstrip("/") in str(error):
            raise
        raise QuantizeError(f"{model}: {error}") from None
