"""Groups the nodes that stay float into islands, and joins those to the integer ops."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from graph_transforms import signatures
from graph_transforms.graph import Node, Value, reachable
from quantize.errors import UnsupportedError
from quantize.ir.expressions import named
from quantize.ir.ops import Op, Operand, Tensor
from quantize.kernels import KERNELS, island
from quantize.passes.lowering.control import results
from quantize.passes.lowering.region import Region

_CASTS = ("CAST", "FROM_INTEGER")
_SPECTRA = frozenset({"ComplexAbs", "Real", "Imag", "AudioSpectrogram"})
# What lies between a spectrum and its logarithm: powers, a filter bank, an offset and reshapes.
_FILTERING_NAMES = """
    Abs Add AddV2 BatchMatMulV2 ConcatV2 Einsum ExpandDims MatMul Maximum Minimum Mul Pad Pow
    RealDiv Reshape Sqrt Square Squeeze StridedSlice Transpose
"""
_FILTERING = frozenset(_FILTERING_NAMES.split())
# What lies between a detector's last layers and the suppression of its boxes.
_DECODING = _FILTERING | {"Exp", "GatherV2", "Identity", "Pack", "Slice", "Split", "Sub", "Unpack"}


def edge_tensor(value: Value) -> Tensor:
    """Is `tensor_of`, but takes an unknown rank: only islands and outputs see such a tensor."""
    assert value.dtype is not None
    return Tensor(value.name, (None,) if value.shape is None else value.shape, value.dtype.name)


def _readers(region: Region, node: Node) -> list[Node]:
    return [reader for value in results(node) for reader in region.readers(value)]


def _sources(region: Region, node: Node) -> list[Node]:
    values = (v for v in node.inputs if v not in region.inputs and not region.is_static(v))
    return [value.node for value in values]


def _between(
    region: Region, start: Sequence[Node], end: Callable[[Node], bool], ops: Collection[str] = ()
) -> list[Node]:
    """Returns the nodes on the paths from `start` to an `end`, through `ops` if any are given."""

    def forward(node: Node) -> list[Node]:
        return _readers(region, node) if not ops or node.op in ops else []

    after = reachable([reader for node in start for reader in _readers(region, node)], forward)
    ends = filter(end, after)
    return list(reachable(ends, lambda node: [n for n in _sources(region, node) if n in after]))


def drawn_in(region: Region, ops: Sequence[Op], floats: Collection[Node]) -> dict[Node, str]:
    """Returns the nodes that have integer kernels, but belong with an island. Each has a reason."""
    found: dict[Node, str] = {}

    def draw(nodes: Sequence[Node], reason: str) -> None:
        found.update((node, reason) for node in nodes if node not in floats and node not in found)

    for clump in region.clumps:
        draw(_between(region, clump, set(clump).__contains__), "it lies inside a float island")
    spectra = [node for node in floats if node.op in _SPECTRA]
    filters = _between(region, spectra, lambda node: node.op in ("Log", "Log1p"), _FILTERING)
    draw(filters, "a spectrum spans too many magnitudes for integers, up to its logarithm")

    stored = {
        name for op in ops if _has_weights(op) or op.kernel == "FAKE_QUANT" for name in op.nodes
    }

    def decoders(nodes: Iterable[Node]) -> list[Node]:
        return [node for node in nodes if node.name not in stored and node.op in _DECODING]

    boxes = (node.inputs[0] for node in floats if "NonMaxSuppression" in node.op)
    last = decoders(x.node for x in boxes if x not in region.inputs and not region.is_static(x))
    decoding = reachable(last, lambda node: decoders(_sources(region, node)))
    draw(list(decoding), "it decodes boxes, whose overlaps need more than 8 bits")

    layers = collections.defaultdict(list)
    for op in ops:
        layers[op.nodes].append(op)
    # Layers without weights that the input or an island reaches before anything is rounded.
    unrounded: set[Node] = {*floats, *found}
    candidates = []
    for names, members in layers.items():
        nodes = [region.graph.nodes[name] for name in names]
        sources = {source for node in nodes for source in _sources(region, node)} - set(nodes)
        if sources <= unrounded and not any(map(_has_weights, members)):
            unrounded.update(nodes)
            candidates.append((nodes, members, sources))
    wanting = {*floats, *found}
    for nodes, members, _ in reversed(candidates):
        if all(r in wanting or r in nodes for node in nodes for r in _readers(region, node)):
            wanting.update(nodes)
            if not _is_passage(members):
                draw(nodes, "only float ops come before and after it")
    ends = {*floats, *found}
    for nodes, members, sources in candidates:
        moves = all(KERNELS[op.kernel].keeps_range or op.kernel in _CASTS for op in members)
        is_last = set(_readers(region, nodes[-1])) == {region.graph.sink}
        if moves and is_last and sources and sources <= ends and not _is_passage(members):
            draw(nodes, "it only moves an island's results to an output")
        elif (
            sources and sources <= ends and not any(y.is_real for op in members for y in op.outputs)
        ):
            ends.update(nodes)  # Counts and indices are as exact as the island's own.
    return found


def _has_weights(op: Op) -> bool:
    is_table = KERNELS[op.kernel].gathers and not isinstance(op.inputs[0], Tensor)
    is_scale = getattr(op.inputs[1:2] and op.inputs[1], "op", None) == "broadcast"
    return is_table or (KERNELS[op.kernel].weights is not None and not is_scale)


def _is_passage(ops: Sequence[Op]) -> bool:
    """An Identity stays an op of its own, because training may put dropout there."""
    return all(op.attrs.get("in_place") for op in ops)


def _levels(region: Region, ops: Sequence[Op], floats: Collection[Node]) -> dict[Node, int]:
    """Numbers float nodes even and the others odd, as low as the order of execution allows.

    No path leaves the nodes of one level and comes back to them, so they can run as one island.
    """
    mates: dict[Node, Node] = {}
    for nodes in (*region.clumps, *([region.graph.nodes[n] for n in s.nodes] for s in ops)):
        mates.update(dict.fromkeys(nodes, nodes[0]))
    levels: dict[Node, int] = collections.defaultdict(int)
    # A group takes its latest member's level, which the readers of its other members then follow.
    for _ in range(2 * len(region.clumps) + 4):
        before = dict(levels)
        for node in region.nodes:
            level = max(levels[mates.get(n, n)] for n in [node, *_sources(region, node)])
            levels[mates.get(node, node)] = level + (level + (node not in floats)) % 2
        if levels == before:
            return {node: levels[mates.get(node, node)] for node in region.nodes}
    raise UnsupportedError(
        "Two loops or lists feed each other through integer layers. Keep those layers float with "
        "a rule."
    )


def merged(
    region: Region, ops: Sequence[Op], floats: Collection[Node], tensor: Callable[..., Tensor]
) -> tuple[Op, ...]:
    """Returns the ops with an island for each run of float nodes, in an order that can run."""
    levels = {node.name: level for node, level in _levels(region, ops, floats).items()}
    library = region.graph.library.function
    custom = {function.signature.name for function in library if signatures.is_opaque(function)}
    # A custom op is written as it is, so it is an island of its own between the others.
    stages: dict[Node, int] = {}
    groups = collections.defaultdict(list)
    for node in filter(floats.__contains__, region.nodes):
        stage = max((stages.get(n, 0) + (n.op in custom) for n in node.producers), default=0)
        stages[node] = stage = stage + (node.op in custom)
        groups[levels[node.name], stage, node.name * (node.op in custom)].append(node)
    made = [_island(region, groups[key], tensor) for key in sorted(groups)]
    return tuple(sorted([*ops, *made], key=lambda op: levels.get(op.layer, 0)))


def _island(region: Region, nodes: Sequence[Node], tensor: Callable[..., Tensor]) -> Op:
    inside = dict.fromkeys(nodes)
    inputs: dict[Value, Operand] = {}
    for value in (value for node in nodes for value in node.inputs):
        if value in region.inputs or value.node not in inside:
            inputs[value] = named(value.name) if region.is_static(value) else tensor(value)
    # Shape inference needs to see axes and sizes. Every op keeps at least one operand.
    for value, operand in list(inputs.items()):
        is_constant = value.node.op == "Const" and not isinstance(operand, Tensor)
        if is_constant and value.dtype != "float32" and len(inputs) > 1:
            inside[value.node] = None
            del inputs[value]
    outputs = [
        value
        for node in nodes
        for value in results(node)
        if any(reader not in inside for reader in region.readers(value))
    ]
    return Op(
        "FLOAT",
        tuple(inputs.values()),
        tuple(map(edge_tensor, outputs)),
        island.describe(region.graph, list(inside), list(inputs), outputs),
        # Training would take an Identity's dropout for one of the island's results.
        nodes=tuple(n.name for n in nodes if n.op != "Identity") or (nodes[0].name,),
    )


def _unrounded(tensor: Tensor) -> Tensor:
    return dataclasses.replace(tensor, dtype=island.UNROUNDED)


def _float_inputs(ops: Sequence[Op], inputs: Sequence[Tensor]) -> Mapping[Tensor, Tensor]:
    """Returns the model's inputs that an island reads, as they are to be given: in float."""
    wanted: set[Tensor] = set()
    for op in reversed(ops):
        if op.kernel == "FLOAT" or (_is_passage([op]) and op.outputs[0] in wanted):
            wanted.update(op.tensors)
    return {x: _unrounded(x) for x in inputs if x.is_real and x in wanted}


def with_edges(
    ops: Sequence[Op], inputs: Sequence[Tensor], outputs: Sequence[Tensor], states: int
) -> tuple[tuple[Op, ...], tuple[Tensor, ...], tuple[Tensor, ...]]:
    """Converts each tensor that passes between an island and an integer op, and no other.

    Returns the ops, the inputs and the outputs. A state is always an integer.
    """
    floats = dict(_float_inputs(ops, inputs[: len(inputs) - states]))
    converted: dict[Tensor, Tensor] = {}
    joined: list[Op] = []

    def as_read(x: Tensor, is_float: bool, nodes: tuple[str, ...]) -> Tensor:
        if not x.is_real or is_float == (x in floats):
            return floats.get(x, x)
        if x not in converted:
            rounded = x.derived("rounded")
            converted[x] = _unrounded(x.derived("float")) if is_float else rounded
            kernel = "TO_FLOAT" if is_float else "FROM_FLOAT"
            joined.append(Op(kernel, (floats.get(x, x),), (converted[x],), nodes=nodes))
        return converted[x]

    for op in ops:
        is_float = op.kernel == "FLOAT" or (_is_passage([op]) and op.tensors[0] in floats)
        names = {x: as_read(x, is_float, op.nodes) for x in op.tensors}
        floats.update((y, _unrounded(y)) for y in op.outputs if is_float and y.is_real)
        joined.append(op.renamed({**names, **{y: floats.get(y, y) for y in op.outputs}}))
    count = len(outputs) - states
    ends = [floats.get(y, y) for y in outputs[:count]]
    ends += [as_read(y, False, (y.name,)) for y in outputs[count:]]
    return tuple(joined), tuple(floats.get(x, x) for x in inputs), tuple(ends)
