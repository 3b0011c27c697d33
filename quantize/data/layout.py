"""Where the inputs and labels are in one element of the data: a batch, a sample or all of it."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from graph_transforms.errors import suggestion
from quantize.data.files import Archive
from quantize.data.ports import Slot
from quantize.errors import DataError

INPUT_KEY, LABEL_KEY = "x", "y"


@dataclasses.dataclass(frozen=True)
class Layout:
    """How to take every element of some data apart."""

    input_count: int
    is_labelled: bool  # The element is (x, y) or (x, y, weights).
    keys: tuple[Any, ...] | None  # Each input's key, where x is a dict.
    is_batch: bool = True

    def split(self, element: Any) -> tuple[list[np.ndarray], Any]:
        """Returns an array for each input, and the labels as they came."""
        x, labels = element[:2] if self.is_labelled else (element, None)
        if self.keys is None:
            return [as_array(part) for part in _parts(x, self.input_count)], labels
        x = _unwrapped(x)
        if not _is_keyed(x) or any(key not in x for key in self.keys):
            raise DataError(f"Some batches lack the keys {list(self.keys)}. Make them all alike.")
        if labels is None and LABEL_KEY not in self.keys and LABEL_KEY in x:
            labels = x[LABEL_KEY]
        return [as_array(x[key]) for key in self.keys], labels


def find_layout(element: Any, slots: Sequence[Slot], may_be_sample: bool) -> Layout:
    """Works out the layout from the first element and the model's inputs."""
    is_labelled = _is_labelled(element, len(slots))
    x = _unwrapped(element[0] if is_labelled else element)
    is_keyed = isinstance(x, Mapping) or (_is_keyed(x) and _names_all(x, slots))
    layout = Layout(len(slots), is_labelled, _find_keys(x, slots) if is_keyed else None)
    pairs = [(slot, array.shape) for slot, array in zip(slots, layout.split(element)[0])]
    # An exact fit wins over one that needs an axis of size 1 added or dropped.
    for fits in (Slot.takes, lambda slot, sizes: slot.adapt(sizes) is not None):
        if all(sizes and fits(slot, sizes[1:]) for slot, sizes in pairs):
            return layout
        if may_be_sample and all(fits(slot, sizes) for slot, sizes in pairs):
            return dataclasses.replace(layout, is_batch=False)
    return layout  # Reading it reports the shapes.


def guess_inputs(element: Any) -> tuple[Any, Any]:
    """Returns an element's inputs as a nest of arrays, and its labels, for an unknown model."""
    is_labelled = isinstance(element, tuple) and 2 <= len(element) <= 3 and not is_array(element)
    x, labels = element[:2] if is_labelled else (element, None)
    x = _unwrapped(x)
    if isinstance(x, Archive):
        keys = [INPUT_KEY] if INPUT_KEY in x else [key for key in x if key != LABEL_KEY]
        if len(keys) == 1 or keys == _unnamed_keys(len(keys)):
            x = _unwrapped([x[key] for key in keys])
        else:
            x = {key: x[key] for key in keys}
    return as_nest(x), labels


def is_array(data: Any) -> bool:
    """Tells an array, a tensor, a table or nested lists of numbers from a container of them."""
    while isinstance(data, list) and data:
        data = data[0]
        if isinstance(data, np.ndarray) or tf.is_tensor(data):
            return False
        if isinstance(data, tuple):  # Rows as tuples, but not (x, y) pairs.
            return all(isinstance(item, numbers.Number) for item in data)
    return hasattr(data, "__array__") or isinstance(data, numbers.Number | str | bytes)


def as_array(data: Any) -> np.ndarray:
    if isinstance(data, tf.RaggedTensor | tf.SparseTensor):
        raise DataError(f"The data holds a {type(data).__name__}. Make it a dense tensor.")
    if isinstance(data, np.ma.MaskedArray) and np.ma.is_masked(data):
        raise DataError(
            "The data is a masked array, and a model has no place for a mask. Give the values "
            "that it will really get, as with `filled`, or leave those samples out."
        )
    try:
        array = np.asarray(data)
    except (TypeError, ValueError, NotImplementedError) as error:
        raise DataError(
            f"A {type(data).__name__} in the data is not an array of one shape: {error}"
        ) from error
    if array.dtype.kind in "VMm" and array.dtype.name != "bfloat16":
        raise DataError(
            f"The data is of type {array.dtype}. Give arrays of plain numbers; for records, "
            "numpy.lib.recfunctions.structured_to_unstructured makes one."
        )
    if array.dtype == object and not array.ndim and not isinstance(array.item(), str | bytes):
        raise DataError(
            "The data holds Python objects where numbers should be, and pickles are never "
            "loaded. Give arrays of numbers."
        )
    return array


def as_nest(data: Any) -> Any:
    """Returns lists, tuples and dicts of arrays."""
    if isinstance(data, Mapping):
        return {key: as_nest(item) for key, item in data.items()}
    if isinstance(data, list | tuple) and not is_array(list(data)):
        items = [as_nest(item) for item in data]
        return items if isinstance(data, list) else tuple(items)
    return as_array(data)


def _is_labelled(element: Any, input_count: int) -> bool:
    if not isinstance(element, list | tuple) or not 2 <= len(element) <= 3:
        return False
    if input_count > 1:
        # A pair that starts with one array can only be the two inputs themselves.
        return isinstance(element, tuple) and (not is_array(element[0]) or _is_keyed(element[0]))
    if all(isinstance(item, numbers.Number) for item in element):
        return False
    return isinstance(element, tuple) or not is_array(element)


def _unwrapped(x: Any) -> Any:
    """Returns the item of `[x]` or `(x,)`."""
    is_wrapped = isinstance(x, list | tuple) and len(x) == 1 and not is_array(x)
    return x[0] if is_wrapped else x


def _parts(x: Any, count: int) -> list[Any]:
    x = _unwrapped(x)
    if count == 1:
        return [x]
    parts = list(x) if isinstance(x, list | tuple) else [x]
    if len(parts) != count and not is_array(x):
        parts = tf.nest.flatten(as_nest(x))
    if len(parts) != count:
        raise DataError(
            f"The model has {count} inputs, but the data gives {len(parts)}. Give a list or dict "
            "with an array for each input, and labels as (inputs, labels)."
        )
    return parts


def _is_keyed(x: Any) -> bool:
    return isinstance(x, Mapping) or hasattr(x, "columns")


def _names_all(table: Any, slots: Sequence[Slot]) -> bool:
    """Tells whether a table's columns are inputs of their own, not the features of one."""
    return len(slots) > 1 or (slots[0].port.name in table and slots[0].adapt(()) is not None)


def _unnamed_keys(count: int) -> list[str]:
    return [f"arr_{index}" for index in range(count)]


def _find_keys(x: Any, slots: Sequence[Slot]) -> tuple[Any, ...]:
    named = [next((name for name in slot.names if name in x), None) for slot in slots]
    if None not in named:
        return tuple(named)
    if len(slots) == 1:
        return (_only_input_key(x, slots[0]),)
    others = [key for key in x if key != LABEL_KEY]
    if others == _unnamed_keys(len(slots)):
        return tuple(others)
    missing = slots[named.index(None)].port.name
    raise DataError(
        f"The data has no key for input {missing!r}.{suggestion(missing, map(str, x))} Its keys "
        f"are {list(x)}, and the model's inputs are {[slot.port.name for slot in slots]}."
    )


def _only_input_key(x: Mapping[Any, Any], slot: Slot) -> Any:
    if INPUT_KEY in x:
        return INPUT_KEY
    keys = [key for key in x if key != LABEL_KEY]
    if len(keys) == 1:
        return keys[0]
    shapes = {key: tuple(np.shape(x[key])) for key in keys if is_array(x[key])}
    fitting = [key for key, sizes in shapes.items() if sizes and slot.adapt(sizes[1:]) is not None]
    if not fitting and not isinstance(x, Archive):
        fitting = [key for key, sizes in shapes.items() if slot.adapt(sizes) is not None]
    if len(fitting) == 1:
        return fitting[0]
    found = f"each of {fitting} fits" if fitting else f"none of {shapes} fits"
    raise DataError(
        f"It is unclear which array is for input {slot.port.name!r} of shape {slot.port.shape}: "
        f"{found}. Name the right one {INPUT_KEY!r} or {slot.port.name!r}."
    )
