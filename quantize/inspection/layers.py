"""Pairs the float model's layers with the tensors of a file."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from quantize.analysis.scores import energy
from quantize.inspection import tflite
from quantize.inspection.paired_runs import PairedRun
from quantize.ir.graph import readers_of
from quantize.ir.ops import Op, Tensor
from quantize.kernels import KERNELS, kernels_where
from quantize.litert.operators import FileTensor, Operator

_PASSING = kernels_where(lambda kernel: kernel.only_reshapes) | {"QUANTIZE", "DEQUANTIZE", "PAD"}
_MOST_CANDIDATES = 16
_FARTHEST = 0.7  # Of a tensor's energy. Unrelated values differ by 1 or more.


@dataclasses.dataclass(eq=False)
class Site:
    """A tensor that the model and the file both have, and what the file does to make it."""

    name: str  # The layer's, or the input's.
    tensor: Tensor
    stored: FileTensor
    op: Op | None  # None for an input.
    operators: list[Operator] = dataclasses.field(default_factory=list)  # Since the sites before.
    sources: list[Site] = dataclasses.field(default_factory=list)

    @property
    def weights(self) -> FileTensor | None:
        # A weight-only file widens its stored weights first.
        widening = (op.inputs[0] for op in self.operators if op.code == "DEQUANTIZE")
        stored = (x for x in widening if x.data is not None and len(x.shape) > 1)
        return next(filter(None, (*map(tflite.weights_of, self.operators), *stored)), None)

    @property
    def kernel(self) -> str:
        if self.op is None or not self.operators:
            return "input"
        code = self.op.kernel
        op = min(self.operators, key=lambda op: (op.code != code, op.code in _PASSING))
        return tflite.kernel_of(op)


def _spellings(name: str) -> Iterator[str]:
    """Yields a name less and less exactly, since tracing adds outer scopes."""
    parts = name.split("/")
    for start in range(max(1, len(parts) - 1)):
        yield "/".join(parts[start:])


class _Pairing:
    """Our files keep the model's names. The converter's join those of what it fuses, keep only one
    of them, or make up another; so there the values decide among the likely tensors."""

    def __init__(self, pair: PairedRun) -> None:
        self._pair, self._file = pair, pair.file
        # An internal tensor's name stands for other values at other widths.
        ops = pair.lowered.ops
        self._tensors = {y: s for s in ops for y in s.outputs if y.is_real and not y.is_internal}
        named = {tensor.name: tensor for tensor in self._file.producers}
        self.found = {
            y: tensor
            for y in self._tensors
            if (tensor := named.get(y.name.removesuffix(":0"))) and self._fits(y, tensor)
        }
        self._producers = pair.lowered.producers
        self._index = collections.defaultdict(list)
        for tensor in self._file.producers:
            for spelling in {s for name in tensor.name.split(";") for s in _spellings(name)}:
                self._index[spelling].append(tensor)

    def _fits(self, y: Tensor, tensor: FileTensor) -> bool:
        is_real = tensor.is_quantized or tflite.is_float(tensor)
        return is_real and self._file.takes(tensor, self._pair.shapes[y.name])

    def _by_name(self, op: Op) -> list[FileTensor]:
        nodes = op.nodes if len(op.nodes) <= _MOST_CANDIDATES else op.nodes[-1:]
        spelt = (next(filter(None, map(self._index.get, _spellings(n))), []) for n in nodes)
        return [tensor for named in spelt if len(named) <= _MOST_CANDIDATES for tensor in named]

    def _after(self, tensor: FileTensor | None) -> list[FileTensor]:
        found = [tensor] if tensor else []
        for x in found:
            if len(found) <= _MOST_CANDIDATES and (x is tensor or self._code(x) in _PASSING):
                found += [y for op in self._file.readers[x][:_MOST_CANDIDATES] for y in op.outputs]
        return found[1:]

    def _code(self, tensor: FileTensor) -> str:
        return self._file.producers[tensor].code

    def add_likely(self) -> None:
        pair, values = self._pair, dict[Tensor, Any]()
        batch, execution = next(pair.batches(np.arange(1))), pair.execution(keep_all=True)
        pair.executor().run(batch.inputs, values.__setitem__)
        pair.run_file(execution, batch, [])

        def distance(y: Tensor, tensor: FileTensor) -> float:
            wanted, held = np.ravel(values[y]), tensor.decode(execution.codes(tensor)).ravel()
            return energy(held - wanted) / (energy(wanted) or 1) if held.size == wanted.size else 1

        taken = set(self.found.values())
        nearest = dict(zip(pair.lowered.inputs, pair.inputs))  # The last that led to a tensor.
        for op in pair.lowered.ops:
            before = nearest.get(op.tensors[0]) if op.tensors else None
            for y in op.outputs:
                if y in self._tensors and y not in self.found:
                    likely = [*self._by_name(op), *self._after(before)]
                    gaps = {
                        t: distance(y, t) for t in likely if t not in taken and self._fits(y, t)
                    }
                    close = [t for t in gaps if gaps[t] < _FARTHEST and self._does(op, t)]
                    if close:
                        self.found[y] = min(close, key=gaps.__getitem__)
                        taken.add(self.found[y])
                if tensor := self.found.get(y, before):
                    nearest[y] = tensor

    def _does(self, planned: Op, tensor: FileTensor) -> bool:
        op = self._file.producers[tensor]
        is_same = op.code == planned.kernel or {op.code, planned.kernel} <= _PASSING
        if "#" in tensor.name and planned.kernel not in _PASSING:
            return False  # A pass made it, so it has other values or another order.
        if is_same and "#" in tensor.name:
            # Where a scale was folded into the next layer, a reshape holds the values before it.
            return self._does_before(planned, op.inputs[0])
        return is_same and op.code != "DEQUANTIZE" and op.activation == planned.activation

    def _does_before(self, op: Op, tensor: FileTensor) -> bool:
        before = self._producers.get(op.tensors[0])
        return before is not None and tensor in self._file.producers and self._does(before, tensor)


def _as_read(file: tflite.File, tensor: FileTensor) -> FileTensor:
    """Follows a tensor through conversions that narrow it, which its layer is to pay for."""
    while len(file.readers[tensor]) == 1 and tensor not in file.outputs:
        (op,) = file.readers[tensor]
        if op.code != "QUANTIZE" or tflite.bits_of(op.outputs[0]) > tflite.bits_of(tensor):
            break
        tensor = op.outputs[0]
    return tensor


def _main_ops(ops: Sequence[Op], paired: Collection[Tensor]) -> dict[Tensor, Op]:
    """Returns the op that stands for each tensor: one with weights, if it has no site itself."""
    main: dict[Tensor, Op] = {}
    for op in ops:
        hidden = [main[x] for x in op.tensors if x in main and x not in paired]
        weighted = (s for s in (op, *hidden) if KERNELS[s.kernel].weights)
        main.update(dict.fromkeys(op.outputs, next(weighted, op)))
    return main


def find_sites(pair: PairedRun) -> list[Site]:
    """Returns the sites in the order of execution."""
    lowered, file = pair.lowered, pair.file
    pairing = _Pairing(pair)
    pairing.add_likely()
    stored = pairing.found
    producers = {y: op for op in lowered.ops for y in op.outputs}
    for y, tensor in zip(lowered.outputs, pair.outputs):
        while y in producers and producers[y].kernel == "IDENTITY":
            y = producers[y].tensors[0]
        stored[y] = file.before_dequantize(tensor)
    sites = [Site(*fields, None) for fields in zip(pair.input_names, lowered.inputs, pair.inputs)]
    # The rows of a selection do not pair up.
    selecting = {name.partition(":")[0] for name in pair.selected}
    unpaired = {y for op in lowered.ops if selecting.intersection(op.nodes) for y in op.outputs}
    unpaired.update(lowered.outputs[i] for i in pair.selections)
    stored = {y: tensor for y, tensor in stored.items() if y not in unpaired}
    main = _main_ops(lowered.ops, stored)
    sites += [Site(op.layer, y, stored[y], op) for y, op in main.items() if y in stored]
    by_tensor: dict[FileTensor, Site] = {}
    for site in sites:
        site.stored = _as_read(file, site.stored)
        if site.tensor.is_real:
            by_tensor.setdefault(site.stored, site)
    _link(file, by_tensor)
    return list(by_tensor.values())


def _link(file: tflite.File, sites: dict[FileTensor, Site]) -> None:
    """Gives each operator to the first site that needs it."""
    owners: dict[Operator, Site] = {}
    for site in sites.values():
        pending, sources = [site.stored], {}
        while pending:
            op = file.producers.get(pending.pop())
            if op is None or op in owners:
                # What an earlier site took was made from that site's sources.
                sources.update(dict.fromkeys(owners[op].sources[:2] if op else ()))
                continue
            owners[op] = site
            site.operators.append(op)
            sources.update(dict.fromkeys(sites[x] for x in op.inputs if x in sites))
            pending += [x for x in op.inputs if x not in sites]
        if not site.operators and site.stored in file.producers:  # One of an op's several results.
            site.operators.append(file.producers[site.stored])
        site.sources = [source for source in sources if source is not site]


class Neighbours:
    """Finds the layers that must be widened with a site for its tensor to stay wide."""

    def __init__(self, ops: Sequence[Op]) -> None:
        self._readers = readers_of(ops)

    def around(self, site: Site) -> list[str]:
        names = dict.fromkeys([site.op.layer] if site.op else [])
        pending, seen = [site.tensor], set()
        while pending:
            for op in self._readers.get(pending.pop(), ()):
                if op not in seen:
                    seen.add(op)
                    if op.kernel != "IDENTITY" or site.op is None:
                        names[op.layer] = None
                    pending += op.outputs if KERNELS[op.kernel].keeps_range else ()
        return list(names)
