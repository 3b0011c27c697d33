"""`prepare(model, resume=path)`: a quantized model from the plan that a checkpoint carries."""

from __future__ import annotations

import dataclasses
import pathlib
import zipfile
from collections.abc import Callable
from typing import Any

import h5py
import tensorflow as tf

from graph_transforms.files import PathLike, user_path
from quantize import sources, storage
from quantize.data import Collected
from quantize.data.examples import hold_out
from quantize.errors import ModelError
from quantize.ir.program import Program
from quantize.settings import Settings
from quantize.simulation.model import NO_PLAN, PLAN_KEY, QuantizedModel
from quantize.storage import encoding

_CHECKPOINT_KEY = f"{PLAN_KEY}/.ATTRIBUTES/py_state"
Saved = tuple[dict[str, Any], Callable[[QuantizedModel], Any]]  # With what restores the variables.


def resume(
    model: Any,
    path: PathLike,
    settings: Settings,
    data: Collected | None,
    schedule: Any,
    **loading: Any,
) -> QuantizedModel:
    """The file has the graph, the plan and the trained variables. `model` has the float weights.

    `data` only gives `export` samples to measure the file on.
    """
    file = user_path(path)
    content, restore = _read_weights(file) if file.is_file() else _read_checkpoint(file)
    for field in dataclasses.fields(Settings):
        given, saved = (getattr(each, field.name) for each in (settings, content["plan"].settings))
        if given not in (field.default, saved):
            raise ModelError(
                f"{path} was saved with {field.name}={saved!r}, so `resume` cannot have {given!r}. "
                "Leave that argument out."
            )
    content["program"] = _with_float_weights(content["program"], model, loading)
    qmodel = QuantizedModel.from_content(content)
    restore(qmodel)
    if data is not None:
        program = qmodel.program
        qmodel.examples = hold_out(
            data.fit_to(program.inputs, program.batch_size), "best", bool(program.states)
        )
    if schedule is not None:
        qmodel.schedule = schedule
    return qmodel


def _with_float_weights(saved: Program, model: Any, loading: dict[str, Any]) -> Program:
    specs = [
        tf.TensorSpec([None, *port.shape[saved.batch_size != 0 :]], port.dtype)
        for port in saved.inputs
    ]
    data_specs = tf.nest.map_structure(specs.__getitem__, saved.input_structure)
    given = sources.load(model, data_specs=data_specs, **loading).variables
    if [v.value.shape for v in given] != [v.value.shape for v in saved.variables]:
        raise ModelError(
            "The file in `resume` was saved for a model with other weights than this one has. Give "
            "the model that it was prepared from, with the same `inputs` and `outputs`."
        )
    variables = (dataclasses.replace(v, value=w.value) for v, w in zip(saved.variables, given))
    return dataclasses.replace(saved, variables=tuple(variables))


def _read_weights(file: pathlib.Path) -> Saved:
    if zipfile.is_zipfile(file) and (whole := storage.load(file)):
        content = encoding.from_config(whole.get_config())
        return content, lambda qmodel: qmodel.set_weights(whole.get_weights())
    if file.suffix == ".index":
        return _read_checkpoint(file.with_suffix(""))
    stem = file.name.removesuffix(".weights.json")
    shards = [file] if stem == file.name else sorted(file.parent.glob(f"{stem}_*.weights.h5"))
    for shard in shards:
        if not h5py.is_hdf5(shard):
            raise ModelError(f"{shard} is neither a weights file nor a checkpoint, or is damaged.")
        with h5py.File(shard) as store:
            if (header := store.get(f"vars/{PLAN_KEY}")) is not None:
                return encoding.from_bytes(header[()].tobytes()), lambda q: q.load_weights(file)
    raise ModelError(NO_PLAN)


def _read_checkpoint(place: pathlib.Path) -> Saved:
    prefix = tf.train.latest_checkpoint(place) if place.is_dir() else str(place)
    if prefix is None or not pathlib.Path(f"{prefix}.index").is_file():
        raise FileNotFoundError(f"There is no weights file or checkpoint at {place}.")
    try:
        reader = tf.train.load_checkpoint(prefix)
        keys = [key for key in reader.get_variable_to_shape_map() if key.endswith(_CHECKPOINT_KEY)]
        headers = list(map(reader.get_tensor, keys))
    except (tf.errors.OpError, IndexError) as error:
        raise ModelError(f"The checkpoint {prefix} is damaged: {error}") from None
    if len(keys) != 1:
        several = f"{prefix} holds {len(keys)} quantized models. Save each in its own checkpoint."
        raise ModelError(several if keys else NO_PLAN)

    def restore(root: Any) -> None:
        *owners, _ = keys[0].removesuffix(_CHECKPOINT_KEY).split("/")
        for name in reversed(owners):
            root = tf.train.Checkpoint(**{name.replace("..", ".").replace(".S", "/"): root})
        tf.train.Checkpoint(root).read(prefix).expect_partial()

    return encoding.from_bytes(headers[0]), restore
