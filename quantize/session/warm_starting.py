"""Starts a quantized graph from a float checkpoint, or from one that contrib wrote."""

from __future__ import annotations

import os
import pathlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from graph_transforms import checkpoints
from graph_transforms.files import user_path
from quantize import tf_internals
from quantize.eager import eager_mode
from quantize.errors import DataError, ModelError
from quantize.session.records import Record, Site, by_name, read_records, variables_of
from quantize.simulation import observing

# The weight, in batches, of a restored range whose checkpoint does not say how many it has seen.
_SETTLED = round(1 / (1 - observing.DECAY))


def warm_start(
    session: tf.compat.v1.Session,
    checkpoint: str | os.PathLike[str],
    feed_dict: Mapping[Any, Any] | None = None,
) -> list[str]:
    """Restores what a checkpoint has, and initializes the rest. Returns the names of the rest.

    A range that the checkpoint lacks is taken from the first batch of training. An eval graph has
    no such batch, so it is taken from one now, for which `feed_dict` feeds the placeholders.

    Raises:
      ModelError: if the checkpoint lacks a trainable variable, or has it in another shape.
      FileNotFoundError: if there is no such checkpoint.
    """
    prefix = checkpoints.find(user_path(checkpoint))
    if prefix is None:
        raise FileNotFoundError(f"There is no checkpoint at {os.fspath(checkpoint)}.")
    graph = session.graph
    records, variables = read_records(graph), variables_of(graph)
    keys = {name: _key(variable) for name, variable in variables.items()}
    values = saved_values(prefix, keys, records)
    _check(variables, values, prefix)
    missing = [name for name in variables if name not in values]
    # Feeding the initializers adds no op, so this works on a finalized graph.
    _assign(session, variables, values)
    session.run([variables[name].initializer for name in missing])
    for record in records:
        lacking = [site for site in record.sites if site.tensor and site.variables[1] not in values]
        _observe(session, record, lacking, feed_dict)
    return missing


def saved_values(
    prefix: pathlib.Path, keys: Mapping[str, str], records: list[Record]
) -> dict[str, Any]:
    """Returns the values that a checkpoint has for some variables, whose keys in it are given.

    Ranges are also looked up under contrib's names, and the batch counts are made to match.
    """
    sites = by_name(site for record in records for site in record.sites)
    aliases = {
        name: name.replace(site.name, site.contrib_name)
        for site in sites.values()
        for name in site.variables
        if name in keys
    }
    steps = {name: f"{s.contrib_name}/{s.contrib_name}/max/local_step" for name, s in sites.items()}
    saved = checkpoints.read_tensors(prefix, [*keys.values(), *aliases.values(), *steps.values()])
    values = {name: saved[key] for name, key in [*aliases.items(), *keys.items()] if key in saved}
    for record in records:
        named, counts = by_name(record.sites), record.counts or ""
        if counts in keys and np.shape(values.get(counts, 0)) != (len(named),):
            usual = np.max(values.get(counts, _SETTLED))
            seen = [saved.get(steps[n], usual) if f"{n}/max" in values else 0 for n in named]
            values[counts] = np.array(seen, np.int64)
    return values


def _key(variable: Any) -> str:
    part = tf_internals.partition_of(variable)
    return checkpoints.sliced_key(part.full_name, part.spec) if part else variable.op.name


def _check(variables: Mapping[str, Any], values: Mapping[str, Any], prefix: pathlib.Path) -> None:
    if lacking := [
        n for n, v in variables.items() if v.trainable and v.dtype.is_floating and n not in values
    ]:
        raise ModelError(
            f"The checkpoint {prefix} lacks {len(lacking)} of the model's weights, such as "
            f"{lacking[0]!r}. Give one of the same model, built under the same names."
        )
    for name, value in values.items():
        if not variables[name].shape.is_compatible_with(np.shape(value)):
            raise ModelError(
                f"{name!r} has the shape {np.shape(value)} in {prefix}, but "
                f"{variables[name].shape} in the graph. Give a checkpoint of the same model."
            )


def _assign(session: Any, variables: Mapping[str, Any], values: Mapping[str, Any]) -> None:
    """Variables may share an initial value, and a tensor is fed once, so those take turns."""
    waiting = list(values)
    while waiting:
        turn = {variables[name].initializer.inputs[1].name: name for name in waiting}
        initializers = [variables[name].initializer for name in turn.values()]
        session.run(initializers, {tensor: values[name] for tensor, name in turn.items()})
        done = set(turn.values())
        waiting = [name for name in waiting if name not in done]


def _observe(session: Any, record: Record, sites: list[Site], feed_dict: Any) -> None:
    variables = variables_of(session.graph)
    order = {entry.tensor: i for i, entry in enumerate(record.quantizers)}
    # Each is measured behind the quantizers before it, so those must be right first.
    for site in () if record.is_training else sorted(sites, key=lambda s: order.get(s.tensor, 0)):
        try:
            x = session.run(site.tensor, feed_dict)
        except tf.errors.InvalidArgumentError as error:
            raise DataError(
                f"The checkpoint has no range for {site.name!r}. To measure it, give `warm_start` "
                "a `feed_dict` with a batch of typical inputs."
            ) from error
        ends = float(x.min(initial=0)), float(x.max(initial=0))
        if site.is_symmetric:
            with eager_mode():
                ends = tuple(map(float, observing.symmetric(*ends, site.bits)))  # type: ignore[assignment]
        _assign(session, variables, dict(zip(site.variables, ends)))
