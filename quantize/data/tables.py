"""Gives a table's columns to a model's inputs, by name."""

from __future__ import annotations

import collections
import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from graph_transforms.errors import suggestion
from quantize.data.ports import Slot
from quantize.errors import DataError

_LABELS = ("y", "label", "labels", "target", "class")
_INDEX = re.compile(r"(unnamed\d+|index|id|)")  # What pandas and people call the rows' numbers.


@dataclasses.dataclass(frozen=True)
class Table:
    """Columns are converted only when they are used, so a column of remarks does no harm."""

    names: Sequence[str]
    cells: Callable[[int], np.ndarray]  # Returns a column, by its position, as it is stored.
    numbers: Callable[[int], np.ndarray]  # The same as numbers. It may raise a DataError.
    is_numeric: Callable[[int], bool]  # Says whether a column is meant to hold numbers.


def _of_frame(frame: Any) -> Table:
    def cells(column: int) -> np.ndarray:
        return frame.iloc[:, column].to_numpy()

    def numbers(column: int) -> np.ndarray:
        series = frame.iloc[:, column]
        try:
            if series.isna().any():
                raise ValueError(f"the row {series.index[series.isna()][0]!r} has no value")
            values = np.array(series.tolist()) if cells(column).dtype == object else cells(column)
            return values if values.dtype.kind in "biuf" else values.astype(object).astype(float)
        except (TypeError, ValueError) as error:
            raise DataError(
                f"The column {series.name!r} must hold numbers, but {error}. Fill or drop its "
                "gaps, and encode categories as in training."
            ) from None

    def is_numeric(column: int) -> bool:
        first = frame.iloc[:, column].dropna().head(1).tolist()
        return bool(first) and np.asarray(first[0]).dtype.kind in "biuf"

    return Table(list(map(str, frame.columns)), cells, numbers, is_numeric)


def with_table(data: Any) -> Any:
    """Returns a DataFrame, alone or with its labels, as `(table, labels)`. Other data stays."""
    first, labels = data[:2] if isinstance(data, tuple) and 2 <= len(data) <= 3 else (data, None)
    is_frame = hasattr(first, "iloc") and hasattr(first, "columns")
    if is_frame and not hasattr(labels, "columns"):  # Two frames may be two inputs.
        return _of_frame(first), labels
    return (first, labels) if isinstance(first, Table) else data


def _key(name: str) -> str:
    """Spreadsheets change the case of a name, and Keras its spaces."""
    return re.sub(r"[\W_]+", "", name.removesuffix(":0")).casefold()


def split(data: Any, slots: Sequence[Slot] | None) -> tuple[Any, tuple[str, ...]]:
    """Returns what `with_table` made as `(inputs, labels)`, and a note on unused columns.

    With no `slots`, the model is taken to have one input, of all features.
    """
    if not (isinstance(data, tuple) and data and isinstance(data[0], Table)):
        return data, ()
    table, labels = data
    keys = list(map(_key, table.names))
    own = {_key(slot.port.name) for slot in slots or ()}
    label = next((keys.index(key) for key in _LABELS if key in keys and key not in own), None)
    if slots is None:
        return (_matrix(table, _features(table, keys, label)[-1]), None), ()
    chosen = {slot: _named(keys, slot) for slot in slots}
    if len(slots) == 1 and not _fits(table, chosen[slots[0]], slots[0]):
        options = _features(table, keys, label)
        chosen = {slots[0]: next((x for x in reversed(options) if _fits(table, x, slots[0])), [])}
    inputs = {slot.port.name: _input(table, chosen[slot], slot) for slot in slots}
    used = {column for columns in chosen.values() for column in columns}
    if labels is None and label is not None and label not in used and table.is_numeric(label):
        labels, used = table.numbers(label), {*used, label}
    unused = [name or "(no name)" for i, name in enumerate(table.names) if i not in used]
    return (inputs, labels), (f"columns that no input takes: {_few(unused)}",) * bool(unused)


def _features(table: Table, keys: Sequence[str], label: int | None) -> list[list[int]]:
    """Returns ever fewer columns that may be one input's features."""
    numeric = [i for i in range(len(keys)) if table.is_numeric(i)]
    unlabelled = [i for i in numeric if i != label]
    counted = [i for i in unlabelled if not _INDEX.fullmatch(keys[i])]
    # A label or a row number would fill the place of a feature that is missing or misread.
    return [counted] if len(counted) < len(numeric) else [list(range(len(keys))), numeric]


def _named(keys: Sequence[str], slot: Slot) -> list[int]:
    """Returns the column with an input's name, or those with that name and a number."""
    name = _key(slot.port.name)
    if keys.count(name) > 1:
        raise DataError(f"Several columns are named {slot.port.name!r}. Rename or remove one.")
    if name in keys:
        return [keys.index(name)]
    numbered: dict[int, list[int]] = collections.defaultdict(list)
    for column, key in enumerate(keys):
        if match := re.fullmatch(rf"{re.escape(name)}(\d+)", key):
            numbered[int(match[1])].append(column)
    return [column for number in sorted(numbered) for column in numbered[number]]


def _matrix(table: Table, columns: Sequence[int]) -> np.ndarray:
    if not columns:
        raise DataError(f"None of the columns {_few(table.names)} holds numbers for the model.")
    arrays = list(map(table.numbers, columns))
    return arrays[0] if len(arrays) == 1 and arrays[0].ndim > 1 else np.column_stack(arrays)


def _fits(table: Table, columns: Sequence[int], slot: Slot) -> bool:
    if len(columns) == 1 and (cells := table.cells(columns[0])).size and np.ndim(cells[0]):
        return True  # A DataFrame's column of arrays.
    return bool(columns) and _size(slot) in (None, len(columns))


def _size(slot: Slot) -> int | None:
    """Returns how many values a sample has, unless that may vary."""
    return None if slot.shape is None else tf.TensorShape(slot.shape).num_elements()


def _input(table: Table, columns: Sequence[int], slot: Slot) -> np.ndarray:
    name, sizes = slot.port.name, slot.shape
    if not _fits(table, columns, slot):
        numeric = [x for i, x in enumerate(table.names) if table.is_numeric(i)]
        raise DataError(
            f"The input {name!r} takes samples of the shape {sizes}, and no columns fit it."
            f"{suggestion(name, table.names)} The table has {len(table.names)} columns, of which "
            f"{len(numeric)} hold numbers: {_few(numeric)}. Name its columns {name!r}, or "
            f"'{name}_0', '{name}_1' and so on, and the labels 'label'. For a model with one "
            "input, removing all other columns is enough."
        )
    if slot.port.dtype == "string":
        values = np.column_stack(list(map(table.cells, columns))).astype(object)
    else:
        values = _matrix(table, columns)
    is_flat = values[:1].size == _size(slot)
    return values.reshape(-1, *tf.TensorShape(sizes)) if is_flat else values


def _few(names: Sequence[str], most: int = 12) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
