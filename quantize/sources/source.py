"""What a reader is asked for, and what it hands to the one path that all models share."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from graph_transforms.attributes import Shape
from graph_transforms.errors import suggestion
from graph_transforms.graph import Graph, GraphDef, Node
from quantize.errors import ModelError
from quantize.ir.program import Variable

PLACEHOLDERS = ("Placeholder", "PlaceholderV2")


@dataclasses.dataclass(frozen=True)
class Request:
    """The keywords of `load`."""

    data_specs: Any = None
    inputs: Sequence[str] = ()
    input_shapes: Any = None
    outputs: Sequence[str] = ()
    feeds: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    signature: str | None = None
    custom_objects: Mapping[str, Any] | None = None
    # The variables that traces have met, by the id of their handles. Signatures share them.
    traced: dict[int, Variable] = dataclasses.field(default_factory=dict)

    def shapes_for(self, names: Sequence[str]) -> list[Shape | None]:
        """Returns the shape that the user gave for each named input, or None."""
        given = self.input_shapes
        if given is None:
            return [None] * len(names)
        if isinstance(given, Mapping):
            given = {key.removesuffix(":0"): shape for key, shape in given.items()}
            for key in given:
                if key not in names:
                    raise ModelError(
                        f"`input_shapes` names {key!r}, but the inputs are {list(names)}."
                        + suggestion(key, names)
                    )
            given = [given.get(name) for name in names]
        elif any(isinstance(size, int) for size in given):
            given = [given]
        if len(given) != len(names):
            raise ModelError(
                f"`input_shapes` has {len(given)} shapes for the inputs {list(names)}. "
                "Give one for each."
            )
        return [
            None if shape is None else tuple(None if n in (None, -1) else int(n) for n in shape)
            for shape in given
        ]

    def data_for(self, names: Sequence[str]) -> list[tf.TensorSpec | None]:
        """Returns the data's spec for each named input, or None."""
        specs = self.data_specs
        if isinstance(specs, Mapping) and any(name in specs for name in names):
            return [specs.get(name) for name in names]
        flat = [] if specs is None else tf.nest.flatten(specs)
        return flat if len(flat) == len(names) else [None] * len(names)


@dataclasses.dataclass(frozen=True)
class End:
    """An input or output as a model declares it."""

    name: str
    tensor: str
    shape: Shape | None = None  # Where it says more than the graph does.
    dtype: tf.DType | None = None


@dataclasses.dataclass(frozen=True)
class Source:
    """A model as it was traced or read. Files that declare no inputs or outputs have none."""

    graph_def: GraphDef
    # By the name of the node that stands for the variable.
    variables: Mapping[str, Variable] = dataclasses.field(default_factory=dict)
    inputs: Sequence[End] = ()
    outputs: Sequence[End] = ()
    input_structure: Any = None
    output_structure: Any = None
    losses: Sequence[str] = ()
    masks: Mapping[int, str] = dataclasses.field(default_factory=dict)  # By output position.
    # Gives the same model in training mode, with the same names for inputs and variables.
    training: Callable[[], Source] | None = None
    refusal: str | None = None  # Why the graph does not train as the model does.
    own_methods: tuple[str, ...] = ()
    is_traced: bool = False
    has_batch_axis: bool = False  # For certain, as a Keras model does.
    takes_any_batch: bool = False  # The trace left the batch size open, whatever `inputs` say.
    bound: Sequence[str] = ()  # The feeds that went into the trace as Python values.


@dataclasses.dataclass
class Draft:
    """A graph on its way to a Program. Its outputs are the model's, the losses, then the writes."""

    graph: Graph
    variables: dict[str, Variable]
    inputs: list[End]  # Each is a Placeholder's node name.
    output_names: list[str]
    input_structure: Any
    output_structure: Any
    loss_count: int = 0
    written: list[str] = dataclasses.field(default_factory=list)  # Variables that a run assigns.
    # The outputs that have a Keras mask. The masks are the last of the losses.
    masked: Sequence[int] = ()

    @property
    def input_shapes(self) -> list[Shape]:
        return [end.shape or () for end in self.inputs]


def is_entry(node: Node) -> bool:
    """Says whether values enter the graph here, from a feed or from an input pipeline."""
    return node.op in PLACEHOLDERS or node.op.startswith(("IteratorGetNext", "QueueDequeue"))


def leaves(nest: Any) -> list[Any]:
    """Is `tf.nest.flatten`, but takes an outer dict in its own order, and not by sorted keys."""
    return tf.nest.flatten(list(nest.values()) if isinstance(nest, Mapping) else nest)


def packed(nest: Any, items: Sequence[Any]) -> Any:
    """Undoes `leaves`."""
    if not isinstance(nest, Mapping):
        return tf.nest.pack_sequence_as(nest, items)
    by_key = dict(zip(nest, tf.nest.pack_sequence_as(list(nest.values()), items)))
    return tf.nest.pack_sequence_as(nest, tf.nest.flatten(by_key))


def index_structure(nest: Any) -> Any:
    """Returns a nest of plain lists, tuples and dicts that numbers the leaves of `nest`."""

    def plain(item: Any) -> Any:
        if isinstance(item, Mapping):
            return {key: plain(value) for key, value in item.items()}
        if isinstance(item, tuple):
            return tuple(map(plain, item))
        return list(map(plain, item)) if isinstance(item, list) else item

    return plain(packed(nest, range(len(leaves(nest)))))


def flat_structure(count: int) -> Any:
    """Returns the structure of unnested values: one alone, or a list."""
    return 0 if count == 1 else list(range(count))
