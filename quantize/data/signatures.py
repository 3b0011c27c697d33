"""Samples for a model with several signatures: each has its own, and they run side by side."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from quantize.data.samples import Samples
from quantize.errors import DataError
from quantize.ir.program import Port


def side_by_side(
    data: Any, ports: Sequence[Port], read: Callable[[str, Sequence[Port]], Samples]
) -> Samples:
    """`read` fits a signature's data to its inputs. One with fewer samples repeats them."""
    names = list(dict.fromkeys(port.signature for port in ports))
    if not isinstance(data, Mapping) or any(name not in data for name in names):
        raise DataError(f"Give the data as a dict with the samples for each of {names}.")
    parts = []
    for name in names:
        own = [
            dataclasses.replace(port, name=port.name.removeprefix(f"{name}/"), signature="")
            for port in ports
            if port.signature == name
        ]
        try:
            parts.append(read(name, own))
        except DataError as error:
            raise DataError(f"In the signature {name!r}: {error}") from error.__cause__
    rows = np.arange(max(map(len, parts)))
    parts = [part if len(part) == len(rows) else part.take(rows % len(part)) for part in parts]
    labels = {name: part.labels for name, part in zip(names, parts)}
    return Samples(
        tuple(x for part in parts for x in part.inputs),
        None if any(y is None for y in labels.values()) else labels,
        tuple(f"{name}: {note}" for name, part in zip(names, parts) for note in part.notes),
    )


def by_port(inputs: Mapping[str, Any], ports: Sequence[Port]) -> dict[str, Any]:
    """Turns {signature: its inputs, in order or by name} into a dict by the ports' own names."""
    flat = {}
    for name, given in inputs.items():
        own = [port.name for port in ports if port.signature == name]
        if not own:
            flat[name] = given
        elif isinstance(given, Mapping) and len(own) > 1:
            flat.update((f"{name}/{key}", x) for key, x in given.items())
        else:
            flat.update(zip(own, tf.nest.flatten(given)))
    return flat
