"""A float model in the one form that every source is brought to."""

from __future__ import annotations

import dataclasses
import hashlib
import pathlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from graph_transforms.attributes import Shape
from graph_transforms.graph import GraphDef


@dataclasses.dataclass(frozen=True)
class Port:
    """An input or output."""

    name: str  # As the model declares it.
    tensor: str  # In the graph, with its port. An input is a Placeholder.
    shape: Shape  # None marks a size that may vary.
    dtype: str
    signature: str = ""  # In a model with several. The port's name is then "signature/name".


@dataclasses.dataclass(frozen=True)
class Variable:
    """A Placeholder that is fed a weight."""

    tensor: str
    name: str  # The source's name for it.
    value: np.ndarray  # The source's value, as a copy.
    trainable: bool
    # What an optimizer does to the weight after each step: from the node "before" to "after".
    constraint: GraphDef | None = None


@dataclasses.dataclass(frozen=True)
class State:
    """A value that a stateful model carries from one call to the next."""

    name: str
    read: str  # A Placeholder that is not among the inputs or the variables.
    write: str  # The tensor that the next call reads.
    initial: np.ndarray


@dataclasses.dataclass(frozen=True)
class Training:
    """What training adds to inference. Its nodes hang off the inference graph, unused by it."""

    # Identity node on the inference path -> the tensor that it reads in training instead:
    # the result of dropout, noise or augmentation.
    detours: Mapping[str, str] = dataclasses.field(default_factory=dict)
    # Scalars to add to the loss.
    losses: tuple[str, ...] = ()
    # Variable tensor -> its value after a step, such as a random seed.
    updates: Mapping[str, str] = dataclasses.field(default_factory=dict)
    # The same two for live batch norm: the Identity after a moving statistic -> the batch's
    # statistic, and the moving statistics' updates.
    norm_detours: Mapping[str, str] = dataclasses.field(default_factory=dict)
    norm_updates: Mapping[str, str] = dataclasses.field(default_factory=dict)
    # Why the model cannot be trained as its source is, with the remedy; raised on first use.
    refusal: str | None = None
    # An output's position -> the Keras mask that says which of its steps count in the loss.
    masks: Mapping[int, str] = dataclasses.field(default_factory=dict)
    # Which of Keras's training methods, such as "train_step", the source replaces with its own.
    own_methods: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Origin:
    """What an exported file keeps of the `.tflite` file that was its source."""

    digest: str = ""  # Of the source's content.
    signature: str = ""  # The key, where one signature was read.
    # The inputs' and then the outputs' tensor names, which may differ from the signature's.
    tensor_names: tuple[str, ...] = ()
    metadata: Mapping[str, bytes] = dataclasses.field(default_factory=dict)
    files: Mapping[str, bytes] = dataclasses.field(default_factory=dict)  # Such as labels.

    def is_at(self, path: pathlib.Path) -> bool:
        is_possible = bool(self.digest) and path.is_file()
        return is_possible and hashlib.sha256(path.read_bytes()).hexdigest() == self.digest


@dataclasses.dataclass(frozen=True)
class Program:
    """A flat, stateless float32 graph with its weights beside it.

    Calls are inlined, fixed loops unrolled, constants folded and duplicates merged. No control
    edges, devices or stale shapes remain, and nodes are in execution order.
    """

    graph_def: GraphDef
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    # How the source nests its inputs and outputs: lists, tuples and dicts of indices into them.
    input_structure: Any
    output_structure: Any
    variables: tuple[Variable, ...]
    states: tuple[State, ...] = ()
    training: Training = dataclasses.field(default_factory=Training)
    # How many samples one run of the graph takes: None for any number along the first axis, a
    # number that is baked into that axis, or 0 for one sample with no batch axis.
    batch_size: int | None = None
    origin: Origin = dataclasses.field(default_factory=Origin)

    @property
    def signatures(self) -> list[str]:
        """The entry points, if there are several. They lie side by side, over shared variables."""
        return list(dict.fromkeys(port.signature for port in self.outputs if port.signature))
