"""Lets Keras write its files so that a failure leaves the earlier ones."""

from __future__ import annotations

import os
import pathlib
import tempfile
from collections.abc import Callable
from typing import Any


def save_atomically(save: Callable[[Any], Any], path: Any, overwrite: bool) -> Any:
    """Calls `save` with a path in a new folder, then moves what it wrote beside `path`."""
    target = pathlib.Path(os.path.realpath(path))
    # Keras asks before it overwrites, reaches remote paths, and makes or refuses a missing folder.
    if "://" in str(path) or not target.parent.is_dir() or (target.exists() and not overwrite):
        return save(path)
    with tempfile.TemporaryDirectory(".partial", ".", target.parent) as folder:
        staged = pathlib.Path(folder, os.path.basename(os.path.abspath(path)))
        result = save(os.fspath(staged))
        for file in [file for file in pathlib.Path(folder).rglob("*") if file.is_file()]:
            is_main = file.is_relative_to(staged)
            place = target / file.relative_to(staged) if is_main else target.with_name(file.name)
            place.parent.mkdir(exist_ok=True)
            file.replace(place)
    return result
