"""Reading arrays, files and streams once, in bounded memory and time."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import math
import operator
import os
import pathlib
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from graph_transforms.files import user_path
from quantize.data import files, layout, signatures, tables
from quantize.data.drawing import Draw
from quantize.data.layout import Layout
from quantize.data.ports import Slot
from quantize.data.samples import Samples, check_limit, choose
from quantize.errors import DataError
from quantize.ir.program import Port

# How far a stream is read, once there are `max_samples` to keep: in elements, samples and bytes. It
# may be sorted by class, so one that is known to end is read to its end, within reason.
_FINITE_SCAN = (math.inf, math.inf, 2**36)
_UNKNOWN_SCAN = (2**17, 2**22, 2**32)
_ENDLESS_SCAN = (2**15, 2**18, 2**30)
_MOST_EMPTY_BATCHES = 20_000

# With no model to go by, a longer list of arrays that are all alike is taken for batches.
_MAX_ALIKE_INPUTS = 4
_NO_SAMPLES = "The data has no samples. Give at least one; a generator can be read only once."

# Positions in the data, inputs, labels, and notes on what was not read.
Kept = tuple[np.ndarray, list[np.ndarray], Any, tuple[str, ...]]


def collect(data: Any, max_samples: int, keeps_extremes: bool = True) -> Collected:
    """Opens the user's data before the model is known.

    Args:
      data: an array, tensor or table; a list or dict of them, one per input; `(x, y)` or
        `(x, y, weights)`; a `tf.data.Dataset`, Keras `PyDataset`, iterable or generator of such
        batches or of single samples; or the path of an .npy, .npz or .csv file.
      max_samples: how many to keep, by a seeded choice.
      keeps_extremes: whether that choice also takes the most extreme rows, as ranges need. A
        measurement needs an even choice.
    """
    check_limit(max_samples)
    if isinstance(data, Collected):
        return data
    if isinstance(data, Samples):
        data = (list(data.inputs), data.labels)
    if isinstance(data, str | os.PathLike):
        path = os.fspath(user_path(data))
        with _naming(path):
            return Collected(
                files.read_arrays(pathlib.Path(path)), max_samples, keeps_extremes, path
            )
    return Collected(data() if _is_factory(data) else data, max_samples, keeps_extremes)


class Collected:
    """Data that waits for a model.

    Only the model can tell a batch from a sample, so a stream is read no further than its first
    element until `fit_to`. What is kept then serves later calls too.
    """

    def __init__(
        self, data: Any, max_samples: int, keeps_extremes: bool, path: str | None = None
    ) -> None:
        data = tables.with_table(data)
        if not (isinstance(data, Iterable) or _is_indexed(data) or layout.is_array(data)):
            raise DataError(
                f"A {type(data).__name__} is not data. Give an array of samples, a dataset, "
                "an iterable of batches, or the path of an .npy, .npz or .csv file."
            )
        self._data = data
        self._max_samples, self._keeps_extremes = max_samples, keeps_extremes
        self._path = path
        self._opened: tuple[Any, Iterator[Any]] | None = None
        self._was_read = False
        self._parts: dict[Any, Collected] = {}
        self._kept: dict[Layout, Kept] = {}

    def guess_specs(self) -> Any:
        """Returns a TensorSpec, or a list or dict of them, for a model that declares no inputs."""
        if isinstance(self._data, dict) and not all(map(_is_column, self._data.values())):
            return {key: self._part(key).guess_specs() for key in self._data}
        with _naming(self._path):
            is_stream = self._is_stream(None)
            first = self._first() if is_stream else tables.split(self._data, None)[0]
            inputs, labels = layout.guess_inputs(first)
            is_batch = not is_stream or _looks_batched(self._data, inputs, labels)

            def spec(array: np.ndarray, name: Any = None) -> tf.TensorSpec:
                if is_batch and not array.ndim:
                    raise DataError("The data holds a single number where samples should be.")
                shape = (None, *array.shape[is_batch:])
                return tf.TensorSpec(shape, _guess_dtype(array), name)

            if isinstance(inputs, dict) and all(map(layout.is_array, inputs.values())):
                return {key: spec(array, str(key)) for key, array in inputs.items()}
            return tf.nest.map_structure(spec, inputs)

    def fit_to(self, ports: Sequence[Port], batch_size: int | None) -> Samples:
        """Returns the samples in the ports' order, shapes and types, or raises a DataError.

        Args:
          ports: the model's inputs.
          batch_size: as in `Program`. Unless it is 0, a sample lacks its port's first axis.
        """
        if any(port.signature for port in ports):
            return signatures.side_by_side(
                self._data, ports, lambda name, own: self._part(name).fit_to(own, batch_size)
            )
        slots = [Slot.of(port, batch_size) for port in ports]
        with _naming(self._path):
            if not slots:
                raise DataError("The model has no inputs for the data. Name them with `inputs`.")
            is_stream = self._is_stream(len(slots))
            first, remarks = (self._first(), ()) if is_stream else tables.split(self._data, slots)
            found = layout.find_layout(first, slots, may_be_sample=is_stream)
            if found not in self._kept:
                elements = self._elements() if is_stream else [first]
                self._kept[found] = self._keep(elements, found, slots)
            positions, columns, labels, notes = self._kept[found]
            inputs = []
            for slot, rows in zip(slots, columns):
                sizes = _sample_sizes(slot, rows.shape, is_batch=True)
                inputs.append(slot.cast(rows.reshape(len(rows), *sizes), positions))
            is_by_position = found.keys is None and len(slots) > 1
            return Samples(tuple(inputs), labels, (*remarks, *notes), is_by_position=is_by_position)

    def _part(self, key: Any) -> Collected:
        """Returns one entry of a dict as data of its own, as for one of several signatures."""
        if key not in self._parts:
            self._parts[key] = collect(self._data[key], self._max_samples, self._keeps_extremes)
        return self._parts[key]

    def _is_stream(self, input_count: int | None) -> bool:
        """Tells a series of elements from data that is one element, whole."""
        data = self._data
        if layout.is_array(data) or isinstance(data, Mapping):
            return False
        if not isinstance(data, list | tuple) or not data:
            return True
        if isinstance(data, tuple) and len(data) <= 3:
            return False
        if not all(map(layout.is_array, data)):
            return True
        if input_count is not None:
            return input_count == 1
        shapes = [np.shape(item) for item in data]
        is_alike = len(set(shapes)) == 1 and len(data) > _MAX_ALIKE_INPUTS
        return is_alike or len({shape[:1] for shape in shapes}) > 1

    def _open(self) -> tuple[Any, Iterator[Any]]:
        data = self._data
        if _is_indexed(data):
            # A list is in memory already, but a PyDataset may have to decode each batch.
            most = len(data) if isinstance(data, list | tuple) else self._max_samples
            rest = (data[int(index)] for index in choose(len(data), most))
        else:
            rest = (element for element in data)
        for first in rest:
            return first, rest
        raise DataError(_NO_SAMPLES)

    def _first(self) -> Any:
        self._opened = self._opened or self._open()
        return self._opened[0]

    def _elements(self) -> Iterator[Any]:
        if self._was_read and isinstance(self._data, Iterator) and not _is_indexed(self._data):
            raise DataError("The generator was already read. Give a new one, or a list.")
        first, rest = self._opened if self._opened and not self._was_read else self._open()
        self._was_read = True
        return itertools.chain([first], rest)

    def _keep(self, elements: Iterable[Any], found: Layout, slots: Sequence[Slot]) -> Kept:
        choice = Draw(self._max_samples, len(slots), self._keeps_extremes)
        limits, notes = _scan_limits(self._data), []
        first_sizes: list[tuple[int, ...]] = []
        first_labels, label_sizes = None, []
        scanned_bytes = empty_batches = 0
        for count, element in enumerate(elements):
            scanned = count, choice.seen, scanned_bytes
            if choice.seen >= self._max_samples and any(map(operator.ge, scanned, limits)):
                notes.append(_stopped(choice.seen, is_endless=limits is _ENDLESS_SCAN))
                break
            arrays, labels = found.split(element)
            arrays = _as_batch(arrays, slots, found.is_batch)
            if not len(arrays[0]):
                empty_batches += 1
                if empty_batches > _MOST_EMPTY_BATCHES:
                    break
                continue
            labels = _batch_labels(labels, len(arrays[0]), found.is_batch)
            columns = [] if labels is None else tf.nest.flatten(labels)
            if not choice.seen:
                first_sizes = [array.shape[1:] for array in arrays]
                first_labels, label_sizes = labels, [column.shape[1:] for column in columns]
            _check_one_size(slots, first_sizes, arrays)
            if first_labels is not None and [c.shape[1:] for c in columns] != label_sizes:
                first_labels = None  # Such as boxes. Calibration does not need them.
                choice.drop_labels()
            choice.add(arrays if first_labels is None else [*arrays, *columns])
            scanned_bytes += sum(array.nbytes for array in arrays)
        if not choice.seen:
            raise DataError(_NO_SAMPLES)
        positions, columns = choice.result()
        if first_labels is not None:
            first_labels = tf.nest.pack_sequence_as(first_labels, columns[len(slots) :])
        return positions, columns[: len(slots)], first_labels, tuple(notes)


def _stopped(count: int, is_endless: bool) -> str:
    """Returns the note on data that was not read to its end."""
    if is_endless:
        return f"the dataset repeats for ever, so only its first {count:,} samples were read"
    message = (
        f"Reading the data stopped after {count:,} samples, before its end. If it is sorted, as by "
        "class, shuffle it or give an even part of it."
    )
    warnings.warn(message, stacklevel=5)
    return f"warning: {message}"


@contextlib.contextmanager
def _naming(path: str | None) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        if path is None:
            raise
        raise DataError(f"{path}: {error}") from error.__cause__


def _is_column(data: Any) -> bool:
    """Tells one input's values from what may be all of a signature's data, such as a path."""
    return layout.is_array(data) and not isinstance(data, str)


def _is_factory(data: Any) -> bool:
    """Tells a function that makes data, as the converter takes, from a model given by mistake."""
    try:
        inspect.signature(data).bind()
    except (TypeError, ValueError):
        return False
    return not isinstance(data, tf.Module) and not hasattr(data, "layers")


def _is_indexed(data: Any) -> bool:
    """Tells whether elements can be picked by position, as from a list or a PyDataset."""
    return hasattr(data, "__getitem__") and _has_length(data)


def _has_length(data: Any) -> bool:
    try:
        return len(data) >= 0
    except (TypeError, NotImplementedError):
        return False


def _scan_limits(data: Any) -> tuple[float, ...]:
    if isinstance(data, tf.data.Dataset):
        kinds = {
            tf.data.INFINITE_CARDINALITY: _ENDLESS_SCAN,
            tf.data.UNKNOWN_CARDINALITY: _UNKNOWN_SCAN,
        }
        return kinds.get(int(data.cardinality()), _FINITE_SCAN)
    if _is_indexed(data):
        return (math.inf,) * 3
    return _FINITE_SCAN if not isinstance(data, Iterator) and _has_length(data) else _UNKNOWN_SCAN


def _looks_batched(data: Any, inputs: Any, labels: Any) -> bool:
    """Guesses whether a stream's elements are batches. Without evidence, they are."""
    leaves = tf.nest.flatten(inputs) + [x for x in tf.nest.flatten(labels) if layout.is_array(x)]
    counts = {tuple(np.shape(leaf)[:1]) for leaf in leaves}
    if len(counts) > 1 or counts == {()}:
        return False
    if not isinstance(data, tf.data.Dataset):
        return True
    # tf.data has no public record of whether slices were batched again.
    while "Batch" not in type(data).__name__ and data._inputs():
        data = data._inputs()[0]
    return "TensorSlice" not in type(data).__name__


def _guess_dtype(array: np.ndarray) -> tf.DType:
    is_text = array.dtype.kind in "SU" or (array.size and isinstance(array.flat[0], str | bytes))
    if is_text:
        return tf.string
    if array.dtype.kind in "fO":
        return tf.float32
    return tf.as_dtype(array.dtype.newbyteorder("="))


def _sample_sizes(slot: Slot, shape: tuple[int, ...], is_batch: bool) -> tuple[int, ...]:
    sizes = slot.adapt(shape[is_batch:]) if shape or not is_batch else None
    if sizes is None:
        raise slot.mismatch(shape)
    return sizes


def _as_batch(arrays: list[np.ndarray], slots: Sequence[Slot], is_batch: bool) -> list[np.ndarray]:
    if is_batch and all(array.shape[:1] == (0,) for array in arrays):
        return arrays
    for slot, array in zip(slots, arrays):
        if 0 in _sample_sizes(slot, array.shape, is_batch):
            raise DataError(f"The samples for input {slot.port.name!r} are empty: {array.shape}.")
    if not is_batch:
        return [array[np.newaxis] for array in arrays]
    if len({len(array) for array in arrays}) > 1:
        counts = {slot.port.name: len(array) for slot, array in zip(slots, arrays)}
        raise DataError(f"The inputs have different numbers of samples: {counts}.")
    return arrays


def _check_one_size(
    slots: Sequence[Slot], sizes: Sequence[tuple[int, ...]], arrays: Sequence[np.ndarray]
) -> None:
    for slot, first, array in zip(slots, sizes, arrays):
        if array.shape[1:] != first:
            raise DataError(
                f"The samples for input {slot.port.name!r} differ in shape: {first} and "
                f"{array.shape[1:]}. Resize, crop or pad them to one shape."
            )


def _batch_labels(labels: Any, count: int, is_batch: bool) -> Any:
    """Returns a nest of arrays with `count` rows, or None for labels that are not arrays."""
    try:
        nest = layout.as_nest(labels)
    except DataError:
        return None
    if not is_batch:
        return tf.nest.map_structure(lambda array: array[np.newaxis], nest)
    leaves = tf.nest.flatten(nest)
    if all(leaf.shape[:1] == (count,) for leaf in leaves):
        return nest
    if isinstance(nest, list) and len(nest) == count:  # A label for each sample.
        return np.stack(leaves) if len({leaf.shape for leaf in leaves}) == 1 else None
    raise DataError(
        f"There are {count} samples, but the labels have shape {[x.shape for x in leaves]}. A "
        "tuple means (inputs, labels); give several inputs or batches as a list."
    )
