"""Reading graph files, and writing any file so that a failure leaves the old one."""

from __future__ import annotations

import errno
import os
import pathlib
import secrets
import shutil
from typing import TYPE_CHECKING, Any

from graph_transforms.errors import GraphError

if TYPE_CHECKING:
    from tensorflow.compat.v1 import GraphDef

PathLike = str | os.PathLike[str]
MAX_PROTO_BYTES = 2**31 - 1


def user_path(path: PathLike) -> pathlib.Path:
    """Expands `~` as a shell does, and refuses a loop of links, which would pass for no file."""
    expanded = pathlib.Path(os.path.expanduser(path))
    try:
        expanded.stat()
    except OSError as error:
        if error.errno == errno.ELOOP:
            raise
    return expanded


def read_message(path: PathLike, message: Any, field: str) -> Any:
    """Fills a proto from a binary or text file, in which `field` must be set, and returns it."""
    from google.protobuf import message as protobuf
    from google.protobuf import text_format

    file = user_path(path)
    kind = message.DESCRIPTOR.name
    if not file.exists():
        raise FileNotFoundError(f"{file} does not exist.")
    if file.is_dir():
        raise GraphError(f"{file} is a folder; give the {kind} file in it.")
    if file.stat().st_size > MAX_PROTO_BYTES:
        raise GraphError(f"{file} is over the 2 GB limit of a {kind}; split the model.")
    data = file.read_bytes()

    def is_filled() -> bool:
        return any(descriptor.name == field for descriptor, _ in message.ListFields())

    try:
        message.ParseFromString(data)
        if is_filled():
            return message
    except protobuf.DecodeError:
        pass
    message.Clear()
    detail = ""
    try:
        if text_format.Parse(data.decode("utf-8-sig"), message) and is_filled():
            return message
    except text_format.ParseError as error:
        detail = f" Read as text: {str(error)[:200]}"
    except (UnicodeDecodeError, RecursionError):
        pass
    raise GraphError(
        f"{file} is not a {kind}, in binary or UTF-8 text: it is empty, truncated or of another "
        f"format. Export it again.{detail}"
    )


def read_graph(path: PathLike) -> GraphDef:
    """Reads a binary or text GraphDef."""
    import tensorflow as tf  # Commands that only write a file start without it.

    graph_def = read_message(path, tf.compat.v1.GraphDef(), "node")
    if not all(node.name and node.op for node in graph_def.node):
        raise GraphError(f"{path} is not a GraphDef: it has a node without a name or an op.")
    return graph_def


def write_graph(path: PathLike, graph_def: GraphDef, as_text: bool = False) -> None:
    """Writes a GraphDef. The same graph always gives the same bytes."""
    from google.protobuf import message, text_format

    try:
        data = graph_def.SerializeToString(deterministic=True)
    except message.EncodeError:
        data = None
    if data is None or len(data) > MAX_PROTO_BYTES:
        raise GraphError(f"Cannot write {path}: the graph is over the 2 GB limit of a GraphDef.")
    write_atomically(path, text_format.MessageToBytes(graph_def) if as_text else data)


def write_atomically(path: PathLike, data: bytes) -> None:
    """Writes a whole file or, on any failure, changes nothing. An OSError names `path`."""
    given = user_path(path)
    target = pathlib.Path(os.path.realpath(given))
    partial = target.parent / f".{secrets.token_hex(8)}.partial"
    try:
        if given.exists() and not given.is_file():  # A pipe or device must not be replaced.
            given.write_bytes(data)
            return
        try:
            with partial.open("xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, partial)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, os.fspath(path)) from None
