"""What a rewrite did, kept in the graph so that it survives in a `.meta` file."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterable, Mapping

import tensorflow as tf

COLLECTION = "quantize_records"
# contrib's first ranges. Here they also mark a range that has seen no data.
UNSEEN = 6.0


@dataclasses.dataclass(frozen=True)
class Site:
    """A tensor whose range is kept in the variables `name/min` and `name/max`."""

    name: str
    tensor: str  # Empty if the plan does not round it.
    activation: str | None
    bits: int
    is_symmetric: bool
    contrib_name: str  # Where contrib's name differs, since it depends on towers and the like.
    is_optional: bool = False  # Whether an eval graph can do without a trained range.

    @property
    def variables(self) -> tuple[str, str]:
        return f"{self.name}/min", f"{self.name}/max"

    @property
    def is_from_zero(self) -> bool:
        return self.activation in ("RELU", "RELU6") and not self.is_symmetric

    @property
    def is_saturated(self) -> bool:
        """Says whether the initial range is the right one, as it is after a ReLU6."""
        return self.is_from_zero and self.activation == "RELU6"

    def is_trained(self, values: Mapping[str, float]) -> bool:
        low, high = (values[name] for name in self.variables)
        return self.is_saturated or high != UNSEEN or low not in (0, -UNSEEN)


@dataclasses.dataclass(frozen=True)
class Quantizer:
    """A tensor that is rounded to the range that spans some sites."""

    tensor: str
    bits: int
    sites: list[str]
    fixed: tuple[float, float] | None = None  # The ends, where a kernel dictates them.


@dataclasses.dataclass(frozen=True)
class Record:
    is_training: bool
    weight_bits: int
    activation_bits: int
    nodes: list[str]  # Those that were quantized.
    added: list[str]  # The ops that were added.
    edits: list[tuple[str, int, str]]  # An op, an input slot, and the tensor that it read before.
    sites: list[Site]
    quantizers: list[Quantizer]
    counts: str | None  # The variable with the number of batches that each named site has seen.

    def add_to(self, graph: tf.Graph) -> None:
        graph.add_to_collection(COLLECTION, json.dumps(dataclasses.asdict(self)))


def read_records(graph: tf.Graph) -> list[Record]:
    records = []
    for fields in map(json.loads, graph.get_collection(COLLECTION)):
        fields["sites"] = [Site(**site) for site in fields["sites"]]
        fields["quantizers"] = [Quantizer(**entry) for entry in fields["quantizers"]]
        records.append(Record(**fields))
    return records


def by_name(sites: Iterable[Site]) -> dict[str, Site]:
    """Returns the first site of each name, in order. Towers repeat them."""
    named: dict[str, Site] = {}
    for site in sites:
        named.setdefault(site.name, site)
    return named


def variables_of(graph: tf.Graph) -> dict[str, tf.Variable]:
    found = graph.get_collection(tf.compat.v1.GraphKeys.GLOBAL_VARIABLES)
    return {variable.op.name: variable for variable in found}
