"""Pairs the float model's layers with a file's tensors, by name."""

from __future__ import annotations

import collections
import dataclasses
import re
from collections.abc import Iterator, Sequence

from quantize.inspection import tflite
from quantize.inspection.twins import Twins, squeezed
from quantize.kernels import KERNELS
from quantize.kernels.steps import Step, Tensor
from quantize.litert.operators import FileTensor, Operator
from quantize.planning.cover import readers_of


@dataclasses.dataclass(eq=False)
class Site:
    """A tensor that the model and the file both have, and what the file does to make it."""

    name: str  # The layer's, or the input's.
    tensor: Tensor
    stored: FileTensor
    step: Step | None  # None for an input.
    operators: list[Operator] = dataclasses.field(default_factory=list)  # Since the sites before.
    sources: list[Site] = dataclasses.field(default_factory=list)

    @property
    def weights(self) -> FileTensor | None:
        return next(filter(None, map(tflite.weights_of, self.operators)), None)

    @property
    def kernel(self) -> str:
        ranked = sorted(
            self.operators,
            key=lambda op: (
                tflite.weights_of(op) is None,
                op.code.endswith("QUANTIZE") or op.code == "RESHAPE",
            ),
        )
        return tflite.kernel_of(ranked[0]) if self.step and ranked else "input"


def _spellings(name: str) -> Iterator[str]:
    """Yields a name less and less exactly. Tracing adds outer scopes, and numbers to any part."""
    parts = name.split("/")
    for start in range(max(1, len(parts) - 1)):
        yield "/".join(parts[start:])


def _named(twins: Twins) -> dict[Tensor, FileTensor]:
    file = twins.file
    index: dict[str, list[FileTensor]] = collections.defaultdict(list)
    exact = {tensor.name: tensor for tensor in file.producers}
    for tensor in file.producers:
        # The converter joins the names of what it fuses, and numbers names that repeat.
        names = tensor.name.split(";")
        for name in dict.fromkeys([*names, re.sub(r"\d$", "", names[-1])]):
            for spelling in _spellings(name):
                index[spelling].append(tensor)

    def fits(y: Tensor, tensor: FileTensor) -> bool:
        is_real = tensor.is_quantized or tflite.is_float(tensor)
        shape, allowed = twins.shapes[y.name], file.open_shapes[tensor]
        is_open = len(shape) == len(allowed) and all(a in (None, n) for a, n in zip(allowed, shape))
        return is_real and (is_open or squeezed(shape) == squeezed(tensor.shape))

    # A name with "#" is a lowering's own, and stands for other values at other widths.
    tensors = [y for s in twins.cover.steps for y in s.outputs if y.is_real and "#" not in y.name]
    found = {y: t for y in tensors if (t := exact.get(y.name.removesuffix(":0"))) and fits(y, t)}
    taken = {*found.values(), *twins.outputs}
    for y in reversed(tensors):  # Of the layers that were fused, the last made the tensor.
        for spelling in () if y in found else _spellings(y.name.removesuffix(":0")):
            named = index.get(spelling, [])
            candidates = [t for t in named if fits(y, t)] if len(named) <= 4 else []
            if len(candidates) == 1 and candidates[0] not in taken:
                found[y] = candidates[0]
                taken.add(candidates[0])
            if named:
                break
    return found


def _as_read(file: tflite.File, tensor: FileTensor) -> FileTensor:
    """Follows a tensor through conversions, which are part of what its layer costs."""
    while len(file.readers[tensor]) == 1 and tensor not in file.outputs:
        if file.readers[tensor][0].code != "QUANTIZE":
            break
        tensor = file.readers[tensor][0].outputs[0]
    return tensor


def find_sites(twins: Twins) -> list[Site]:
    """Returns the sites in the order of execution."""
    program, cover, file = twins.program, twins.cover, twins.file
    stored = _named(twins)
    producers = {y: step for step in cover.steps for y in step.outputs}
    for y, tensor in zip(cover.outputs, twins.outputs):
        while y in producers and producers[y].kernel == "IDENTITY":
            y = producers[y].tensors[0]
        stored[y] = file.before_dequantize(tensor)
    names = [end.name for end in (*program.inputs, *program.states)]
    sites = [Site(*fields, None) for fields in zip(names, cover.inputs, twins.inputs)]
    sites += [Site(s.layer, y, stored[y], s) for y, s in producers.items() if y in stored]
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
        site.sources = [source for source in sources if source is not site]


class Neighbours:
    """Finds the layers that must be widened with a site for its tensor to stay wide."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self._readers = readers_of(steps)

    def around(self, site: Site) -> list[str]:
        names = dict.fromkeys([site.step.layer] if site.step else [])
        pending, seen = [site.tensor], set()
        while pending:
            for step in self._readers.get(pending.pop(), ()):
                if step not in seen:
                    seen.add(step)
                    if step.kernel != "IDENTITY" or site.step is None:
                        names[step.layer] = None
                    kernel = KERNELS.get(step.kernel)
                    pending += step.outputs if kernel and kernel.keeps_range else ()
        return list(names)
