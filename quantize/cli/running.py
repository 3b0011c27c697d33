"""What a command does around its work: checking paths first, and naming the model in errors."""

from __future__ import annotations

import contextlib
import errno
import os
import pathlib
import sys
import tempfile
from collections.abc import Iterator, Sequence

from graph_transforms import commands
from quantize.errors import DataError, QuantizeError

_CHECKPOINT_PARTS = (".meta", ".index", ".data-")
_FOLDER_PARTS = ("saved_model.pb", "fingerprint.pb", "variables", "checkpoint")


def _resolved(path: str) -> pathlib.Path:
    return pathlib.Path(os.path.realpath(os.path.expanduser(path)))


def _belongs_to(target: pathlib.Path, source: pathlib.Path) -> bool:
    """Says whether `target` is `source`, or another file of the same SavedModel or checkpoint."""
    if target == source or not target.exists():
        return target == source
    folder = source.parent if source.name.startswith("saved_model.pb") else source
    if folder in target.parents:
        part = target.relative_to(folder).parts[0]
        return part.startswith(_FOLDER_PARTS) or target.suffix.startswith(_CHECKPOINT_PARTS)
    is_part = target.suffix.startswith(_CHECKPOINT_PARTS)
    return is_part and target.with_suffix("") in (source, source.with_suffix(""))


def check_paths(model: str | None, read: Sequence[str | None], write: Sequence[str | None]) -> None:
    """Refuses a missing file, and an output that is an input or cannot be written."""
    for path in filter(None, read):
        if not _resolved(path).exists():
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
    sources = [_resolved(path) for path in (model, *read) if path]
    targets: list[pathlib.Path] = []
    for path in filter(None, write):
        target = _resolved(path)
        if any(_belongs_to(target, source) for source in sources):
            raise QuantizeError(f"{path} is an input. Write to another path.")
        if target in targets:
            raise QuantizeError(f"{path} is given for two outputs. Give each its own path.")
        if target.is_dir() or path.endswith(os.sep) or not target.parent.is_dir():
            raise QuantizeError(f"Cannot write {path}: give a file in a folder that exists.")
        if target.is_file() or not target.exists():  # A pipe or a device is written in place.
            try:
                tempfile.TemporaryFile(dir=target.parent).close()
            except OSError as error:
                raise QuantizeError(f"Cannot write {path}: {error.strerror}.") from None
        targets.append(target)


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
    except QuantizeError as error:
        if model is None or isinstance(error, DataError) or model.rstrip("/") in str(error):
            raise
        raise QuantizeError(f"{model}: {error}") from None
