"""A lowered graph: ops in execution order, with the use list of every tensor."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Self

from graph_transforms.graph import reachable
from quantize.ir.ops import Op, Tensor

# What takes the place of each of some ops. An empty sequence deletes the op.
Replacements = Mapping[Op, Sequence[Op]]


@dataclasses.dataclass(frozen=True)
class FloatNode:
    """A node that stays float, and why."""

    name: str
    op: str
    reason: str
    is_requested: bool = False  # By a rule.
    is_drawn_in: bool = False  # By another node that stays float, whose consent covers both.


@dataclasses.dataclass(frozen=True)
class LoweredGraph:
    """It is immutable, so its use lists cannot go stale: a rewrite makes a new graph."""

    ops: tuple[Op, ...]
    # A stateful model's last `states` inputs and outputs pair up.
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    states: int = 0
    floats: tuple[FloatNode, ...] = ()

    @functools.cached_property
    def producers(self) -> Mapping[Tensor, Op]:
        return producers_of(self.ops)

    @functools.cached_property
    def readers(self) -> Mapping[Tensor, list[Op]]:
        return readers_of(self.ops)

    @functools.cached_property
    def expression_uses(self) -> collections.Counter[str]:
        """How many of the ops' expressions read each variable or tensor, by its name."""
        expressions = (x for op in self.ops for x in op.expressions)
        return collections.Counter(name for x in expressions for name in set(x.tensors()))

    @property
    def tensors(self) -> list[Tensor]:
        return [*self.inputs, *self.producers]

    def before(self, op: Op) -> list[Op]:
        return [self.producers[x] for x in op.tensors if x in self.producers]

    def after(self, op: Op) -> list[Op]:
        return [reader for y in op.outputs for reader in self.readers.get(y, ())]

    def reads_shapes(self, op: Op) -> bool:
        """Says whether an op's expressions follow a tensor's size, which only a run gives."""
        return any(
            Tensor(name, ()) in self.producers for x in op.expressions for name in x.tensors()
        )

    def sole_reader(self, tensor: Tensor) -> Op | None:
        """Returns the op that reads a tensor, if no other op does and it is no output."""
        readers = self.readers.get(tensor, ())
        return readers[0] if len(readers) == 1 and tensor not in self.outputs else None

    def replaced(self, replacements: Replacements) -> Self:
        """Returns the graph itself if there is nothing to replace."""
        if not replacements:
            return self
        ops = tuple(part for op in self.ops for part in replacements.get(op, [op]))
        return dataclasses.replace(self, ops=ops)


def readers_of(ops: Sequence[Op]) -> Mapping[Tensor, list[Op]]:
    readers = collections.defaultdict(list)
    for op in ops:
        for tensor in dict.fromkeys(op.tensors):
            readers[tensor].append(op)
    return readers


def producers_of(ops: Sequence[Op]) -> Mapping[Tensor, Op]:
    return {tensor: op for op in ops for tensor in op.outputs}


def closure(start: Iterable[Op], neighbours: Callable[[Op], Iterable[Op]]) -> set[Op]:
    return set(reachable(start, neighbours))


def listed(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
