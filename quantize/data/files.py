"""Samples in .npy, .npz and .csv files."""

from __future__ import annotations

import contextlib
import pathlib
import tokenize
import zipfile
import zlib
from collections.abc import Iterator

import numpy as np

from quantize.data.csv_files import read_csv
from quantize.data.tables import Table
from quantize.errors import DataError

_READ_ERRORS = (
    *(ValueError, OSError, EOFError, zipfile.BadZipFile, zlib.error),
    *(tokenize.TokenError, SyntaxError, TypeError, RuntimeError, OverflowError),  # A bad header.
)


class Archive(dict[str, np.ndarray]):
    """The arrays of an .npz file. Unlike a dict's, its keys may name more than inputs."""


def read_arrays(path: pathlib.Path) -> np.ndarray | Archive | Table:
    """Maps an .npy file into memory, or loads another kind. Nothing is ever unpickled."""
    if not path.exists():
        raise FileNotFoundError(f"The data file {str(path)!r} does not exist.")
    if path.is_dir():
        raise DataError(
            "This is a folder. For images, state their size and scaling with "
            "quantize.read_images; otherwise give an .npy, .npz or .csv file."
        )
    if path.suffix.lower() in (".csv", ".tsv", ".txt"):
        return read_csv(path)
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".parquet"):
        raise DataError("This kind of table is not read. Save it as CSV, or give a DataFrame.")
    with _readable():
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:
            archive = Archive({key: _member(loaded, key) for key in loaded.files})
    if not archive:
        raise DataError("This file holds no arrays. Save the samples with numpy.savez(path, x=x).")
    return archive


def _member(archive: np.lib.npyio.NpzFile, key: str) -> np.ndarray:
    """Returns an array. One of Python objects is left unread, and refused only if it is used."""
    try:
        return np.asarray(archive[key])
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise
        return np.array(None)


@contextlib.contextmanager
def _readable() -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise DataError(
            f"This does not fit in memory ({error}). Save fewer samples, or use an .npy file, "
            "which is read in place."
        ) from error
    except _READ_ERRORS as error:
        # NumPy takes any unknown content for a pickle, and advises loading it as one.
        is_foreign = "pickle" in str(error) or "Python objects" in str(error)
        cause = "it holds other content, or pickled objects" if is_foreign else error
        raise DataError(
            f"This is not a complete .npy or .npz file of numbers ({cause}). Save the samples "
            "again with numpy.save or numpy.savez."
        ) from error
