"""Checks a command's paths before it does any work."""

from __future__ import annotations

import errno
import os
import pathlib
import tempfile
from collections.abc import Sequence

from graph_transforms.errors import GraphError
from graph_transforms.files import user_path

_CHECKPOINT_PARTS = (".meta", ".index", ".data-")
_FOLDER_PARTS = ("saved_model.pb", "fingerprint.pb", "variables", "checkpoint")


def _resolved(path: str) -> pathlib.Path:
    return pathlib.Path(os.path.realpath(user_path(path)))


def _belongs_to(target: pathlib.Path, source: pathlib.Path) -> bool:
    """Says whether `target` is `source`, or another file of the same SavedModel or checkpoint."""
    if target == source or not target.exists():
        return target == source
    stands_for_folder = source.name.startswith("saved_model.pb") or source.name == "checkpoint"
    folder = source.parent if stands_for_folder else source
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
            raise GraphError(f"{path} is an input. Write to another path.")
        if target in targets:
            raise GraphError(f"{path} is given for two outputs. Give each its own path.")
        if target.is_dir() or path.endswith(os.sep) or not target.parent.is_dir():
            raise GraphError(f"Cannot write {path}: give a file in a folder that exists.")
        if target.exists() and not os.access(target, os.W_OK):
            raise GraphError(f"Cannot write {path}: it is read-only. Give another path.")
        if target.is_file() or not target.exists():  # A pipe or a device is written in place.
            try:
                tempfile.TemporaryFile(dir=target.parent).close()
            except OSError as error:
                raise GraphError(f"Cannot write {path}: {error.strerror}.") from None
        targets.append(target)
