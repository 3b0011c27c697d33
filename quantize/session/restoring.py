"""Lets `Saver.restore` read a checkpoint that lacks some ranges.

An eval graph cannot know which of its tensors the training graph had, and a Saver has no way to
mark a variable as optional. So `restore` is wrapped. The wrapper acts only after TensorFlow's own
attempt has failed, and only if ranges of a rewritten graph are all that the checkpoint lacks.
"""

from __future__ import annotations

import functools
import os
import pathlib
import re
import warnings
from typing import Any

import tensorflow as tf

from graph_transforms import checkpoints
from graph_transforms.graph import reachable
from quantize.ir.graph import listed
from quantize.session.ranges import COUNTS, FLAG, STEP
from quantize.session.records import read_records
from quantize.session.warm_starting import saved_values

# What numbers the second and later ranges of one kind in a scope.
_NUMBER = re.compile(r"_\d+(?=(/activation_\w+)?/(min|max)$)")


@functools.cache
def extend_saver() -> None:
    original = tf.compat.v1.train.Saver.restore

    @functools.wraps(original)
    def restore(self: Any, sess: Any, save_path: Any) -> None:
        try:
            original(self, sess, save_path)
        except (tf.errors.NotFoundError, tf.errors.InvalidArgumentError):
            if sess is None or not _restore_available(self.saver_def, sess, os.fsdecode(save_path)):
                raise

    tf.compat.v1.train.Saver.restore = restore


def _read_keys(restore: tf.Operation) -> dict[tf.Tensor, str]:
    """Returns each tensor that a restore op reads from the file, with its key there."""
    keys = {}
    for op in reachable([restore], lambda op: [*(x.op for x in op.inputs), *op.control_inputs]):
        if op.type == "RestoreV2":
            for tensor, name, part in zip(op.outputs, *map(tf.get_static_value, op.inputs[1:])):
                keys[tensor] = checkpoints.sliced_key(name.decode(), part.decode())
    return keys


def _restore_available(saver_def: Any, session: Any, path: str) -> bool:
    """Restores what the checkpoint has, and gives the other ranges their initial values."""
    graph, prefix = session.graph, pathlib.Path(path)
    records = read_records(graph)
    sites = {name: (r, site) for r in records for site in r.sites for name in site.variables}
    # `freeze_graph` restores into a copy of the ops, without the records.
    flagged = [op.name for op in graph.get_operations() if op.name.endswith(f"/{FLAG}")]
    optional = {name.removesuffix(FLAG) + end for name in flagged for end in ("min", "max")}
    if not (sites or optional) or not checkpoints.find(prefix):
        return False
    optional |= {STEP, *(name for name, (record, _) in sites.items() if record.is_training)}
    restore = graph.get_operation_by_name(saver_def.restore_op_name)
    keys = _read_keys(restore)
    values = saved_values(prefix, {key: key for key in keys.values()}, records)
    missing = set(keys.values()) - values.keys()
    if not missing <= optional | sites.keys():
        return False
    if required := sorted(missing - optional):
        message = (
            f"The checkpoint {path} has no range for {_listed_ranges(required)}. If it is from "
            "float training or from contrib.quantize, restore it with `quantize.warm_start("
            "session, checkpoint, feed_dict)`, which measures those ranges on a batch."
        )
        raise tf.errors.NotFoundError(None, None, message) from None
    if checkpoints.read_tensors(prefix, [COUNTS]):
        # One more op of a kind shifts the numbers of the others, so none of them can be trusted.
        stems = {_NUMBER.sub("", key) for key in missing}
        missing |= {key for key in optional & values.keys() if _NUMBER.sub("", key) in stems}
    initial = {key: graph.get_operation_by_name(f"{key}/Assign").inputs[1] for key in missing}
    values |= session.run(initial)
    feeds = {tensor: values[key] for tensor, key in keys.items()}
    session.run(restore, {saver_def.filename_tensor_name: path, **feeds})
    evaluated = {
        name for name, (record, site) in sites.items() if site.tensor and not record.is_training
    }
    if unrounded := sorted(missing & evaluated):
        warnings.warn(
            f"The checkpoint has no range for {_listed_ranges(unrounded)}, so this graph does "
            "not round there. `export_session` derives such ranges or calibrates them on `data`, "
            "and `quantize.warm_start` measures them on a batch.",
            stacklevel=3,
        )
    return True


def _listed_ranges(variables: list[str]) -> str:
    return listed(list(dict.fromkeys(name.rpartition("/")[0] for name in variables)))
