"""Makes one file for any size out of the files for a few probe sizes.

A size that differs between the probes is left open. A stored operand that differs is explained by
the sizes of tensors that exist by then, and computed from them in the file.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence

import numpy as np

from graph_transforms.attributes import Shape
from quantize.errors import ExportError
from quantize.litert.growing_tables import diagonals, repeats_along
from quantize.litert.operators import FileGraph, FileTensor, Operator, constant, shape_of

Sizes = tuple[int, ...]
Series = tuple[int, ...]  # What one number is at each probe.
Twins = Sequence[FileTensor]  # What one tensor is at each probe.

_BATCHES = (3, 2, 4, 2, 5)
# What each probe adds to an open size. The rows are unrelated, and have various remainders.
_OFFSETS = ((1, 4, 6, 11, 3), (3, 7, 2, 8, 13), (5, 2, 8, 3, 6), (7, 10, 5, 4, 9))
_DIVISORS = (2, 3, 4, 8, 16, 32)


def probes(
    shapes: Sequence[Shape], usual: Sequence[Sizes], has_batch: bool
) -> Iterator[list[list[Sizes]]]:
    """Yields lists of input shapes to try. The last of a list is for the check alone.

    Later lists suit pickier models: their inputs have equal sizes, or multiples of a stride.
    """
    axes = [
        (i, axis)
        for i, shape in enumerate(shapes)
        for axis, size in enumerate(shape)
        if size is None and (axis or not has_batch)
    ]
    seen = []
    for unit, is_tied in itertools.product((1, 2, 4, 8, 16, 32, 64, -1), (False, True)):
        group = []
        for probe, batch in enumerate(_BATCHES):
            sizes = [[batch if n is None else n for n in shape] for shape in shapes]
            for row, (i, axis) in enumerate(axes):
                offsets = _OFFSETS[(axis - has_batch if is_tied else row) % len(_OFFSETS)]
                sizes[i][axis] = max(usual[i][axis] + unit * offsets[probe], 2)
            if (tried := list(map(tuple, sizes))) not in group:
                group.append(tried)
        if group not in seen and len(group) > 3:
            seen.append(group)
            yield group


def are_alike(graphs: Sequence[FileGraph]) -> bool:
    def outline(graph: FileGraph) -> list[tuple[str, list[int]]]:
        return [(op.code, [len(x.shape) for x in op.inputs]) for op in graph.operators]

    return all(outline(graph) == outline(graphs[0]) for graph in graphs[1:])


def generalise(
    graphs: Sequence[FileGraph],
    usual: Sequence[Sizes],
    entry_points: Collection[FileGraph] = (),
    tables: Sequence[np.ndarray] = (),
) -> FileGraph:
    """Turns the first graph into one for all sizes. Its inputs start out with `usual` shapes.

    `entry_points` are its parts, if it has several signatures. `tables` are the constants that
    grow with a length, at the greatest one.
    """
    graph, operators = graphs[0], list[Operator]()
    # A signature runs alone, so it must not take its sizes from another's tensors.
    mergers: dict[FileTensor | Operator, _Merger] = {}
    for part in entry_points or [graph]:
        merger = _Merger(operators, tables)
        mergers.update(dict.fromkeys([*part.inputs, *part.operators, *part.outputs], merger))
    for twins in zip(*(g.inputs for g in graphs)):
        mergers[twins[0]].admit(twins)
    for ops in zip(*(g.operators for g in graphs)):
        if ops[0] in mergers:
            mergers[ops[0]].add(ops)
    outputs = zip(*(g.outputs for g in graphs))
    graph.outputs = [mergers[y[0]].operand(y, y[0].name) for y in outputs]
    graph.operators = operators
    for tensor in graph.tensors:
        tensor.shape = tuple(1 if size is None else size for size in tensor.signature)
    for tensor, shape in zip(graph.inputs, usual):
        tensor.shape = shape
    return graph


def _size_series(twins: Twins) -> list[Series]:
    return list(zip(*(tensor.shape for tensor in twins)))


def _varies(series: Series) -> bool:
    return len(set(series)) > 1


def _line(series: Series, feature: np.ndarray) -> tuple[int, int] | None:
    """Returns the whole numbers a and b with which `a * feature + b` gives the series."""
    low, high = feature.argmin(), feature.argmax()
    slope = (series[high] - series[low]) // max(feature[high] - feature[low], 1)
    offset = series[low] - slope * feature[low]
    return (slope, offset) if tuple(slope * feature + offset) == series else None


class _Merger:
    def __init__(self, operators: list[Operator], tables: Sequence[np.ndarray]) -> None:
        self.operators, self._tables = operators, tables
        self._grown: dict[Hashable, FileTensor] = {}
        # For each series, the latest tensor that has it as a size, and the axis.
        self._sizes: dict[Series, tuple[FileTensor, int]] = {}
        self._computed: dict[Series, FileTensor] = {}
        self._vectors: dict[tuple[Series, ...], FileTensor] = {}

    def admit(self, twins: Twins) -> None:
        varying = {i: s for i, s in enumerate(_size_series(twins)) if _varies(s)}
        twins[0].open_axes = tuple(varying)
        self._sizes.update((series, (twins[0], axis)) for axis, series in varying.items())

    def add(self, ops: Sequence[Operator]) -> None:
        op, operands = ops[0], list(zip(*(twin.inputs for twin in ops)))
        if op.code == "RESHAPE":
            sizes = _size_series([twin.outputs[0] for twin in ops])
            if sum(map(_varies, sizes)) == 1:
                operands[1] = (constant("shape", [-1 if _varies(s) else s[0] for s in sizes]),)
        op.inputs = [self.operand(twins, op.outputs[0].name) for twins in operands]
        self.operators.append(op)
        for twins in zip(*(twin.outputs for twin in ops)):
            self.admit(twins)

    def operand(self, twins: Twins, reader: str) -> FileTensor:
        first = twins[0]
        arrays = [tensor.data for tensor in twins if tensor.data is not None]
        if all(np.array_equal(array, arrays[0]) for array in arrays[1:]):
            return first
        sizes = _size_series(twins)
        axes = tuple(axis for axis, series in enumerate(sizes) if _varies(series))
        if not axes and first.dtype in ("int32", "int64"):
            made = self._vector(list(zip(*(array.ravel().tolist() for array in arrays))), reader)
            if len(first.shape) != 1:
                made = self._emit("RESHAPE", [made, constant("shape", first.shape)], first.shape)
            return (
                made if first.dtype == "int32" else self._emit("CAST", [made], first.shape, "int64")
            )
        key = (*sizes, arrays[0].tobytes(), first.dtype, repr(first.scale), first.zero_point)
        if key not in self._grown:
            self._grown[key] = self._grow(twins, axes, reader)
        return self._grown[key]

    def _grow(self, twins: Twins, axes: Sequence[int], reader: str) -> FileTensor:
        """Cuts a constant out of its table, and repeats it along the axes where it is all alike."""
        first, sizes = twins[0], _size_series(twins)
        arrays = [x.data for x in twins if x.data is not None]
        repeated = [i for i in axes if all(repeats_along(array, i) for array in arrays)]
        corner = tuple(slice(1 if i in repeated else None) for i in range(len(sizes)))
        parts = [array[corner] for array in arrays]
        tables = (first.encode(t[corner]) for t in self._tables if t.ndim == len(sizes))
        for table in parts[:1] if len(repeated) == len(axes) else tables:
            is_corner = (np.array_equal(table[tuple(map(slice, p.shape))], p) for p in parts)
            if all(is_corner) and all(x.has_codes_of(first) for x in twins):
                break
        else:
            raise _refusal(reader, "a table that is no corner of a longer one, and changes")
        stored = first.like(first.name, shape=table.shape, data=table)
        made = self._cut(stored, list(zip(*(part.shape for part in parts))), reader)
        if not repeated:
            return made
        whole = first.like(f"{first.name}/repeated", data=None, open_axes=tuple(axes))
        self.operators.append(
            Operator("BROADCAST_TO", [made, self._vector(sizes, reader)], [whole])
        )
        return whole

    def _cut(self, table: FileTensor, sizes: Sequence[Series], reader: str) -> FileTensor:
        """Returns a table's first corner."""
        axes, shape = tuple(i for i, s in enumerate(sizes) if _varies(s)), [s[0] for s in sizes]
        if not axes:
            return table
        assert table.data is not None
        made = table.like(f"{table.name}/cut", shape=tuple(shape), data=None, open_axes=axes)
        last = len(sizes) - 1
        is_square = axes in ((last - 1,), (last - 1, last)) and shape[last] > 1
        if not is_square or (line := diagonals(table.data)) is None:
            bounds = constant("begin", [0] * len(sizes)), self._vector(sizes, reader)
            self.operators.append(Operator("SLICE", [table, *bounds], [made]))
            return made
        # A mask or a bias by distance takes one value for each diagonal, and not a square of them.
        (rows, columns), one = table.shape[-2:], (1,) * len(sizes[0])
        firsts = constant("diagonals", np.arange(rows)[::-1, None])
        steps = constant("steps", np.arange(columns))
        terms = [self._cut(firsts, [sizes[-2], one], reader), self._cut(steps, sizes[-1:], reader)]
        places = FileTensor("places", tuple(shape[-2:]), "int32", open_axes=(0, 1))
        stored = table.like(table.name, shape=line.shape, data=line)
        self.operators += [
            Operator("ADD", terms, [places]),
            Operator("GATHER", [stored, places], [made], {"axis": last - 1, "batch_dims": 0}),
        ]
        return made

    def _emit(
        self, code: str, inputs: list[FileTensor], shape: Sizes = (1,), dtype: str = "int32"
    ) -> FileTensor:
        made = FileTensor("sizes", shape, dtype)
        attrs = {"axis": 0, "batch_dims": 0} if code in ("GATHER", "CONCATENATION") else {}
        self.operators.append(Operator(code, inputs, [made], attrs))
        return made

    def _vector(self, entries: Sequence[Series], reader: str) -> FileTensor:
        key = tuple(entries)
        if key not in self._vectors:
            parts = [self._number(series, reader) for series in entries]
            is_whole = len(parts) == 1
            self._vectors[key] = (
                parts[0] if is_whole else self._emit("CONCATENATION", parts, (len(parts),))
            )
        return self._vectors[key]

    def _size(self, series: Series) -> FileTensor:
        if series not in self._computed:
            tensor, axis = self._sizes[series]
            self.operators.append(shape_of(tensor))
            inputs = [*self.operators[-1].outputs, constant("axis", [axis])]
            self._computed[series] = self._emit("GATHER", inputs)
        return self._computed[series]

    def _apply(self, code: str, x: FileTensor, number: int) -> FileTensor:
        is_neutral = number == (code != "ADD")
        return x if is_neutral else self._emit(code, [x, constant("number", [number])])

    def _features(self) -> Iterator[tuple[np.ndarray, Callable[[], FileTensor]]]:
        """Yields what a number may be a line in, the simplest first, with a way to compute it."""

        def product(factors: Sequence[Series]) -> Callable[[], FileTensor]:
            def compute() -> FileTensor:
                made, *rest = map(self._size, factors)
                for factor in rest:
                    made = self._emit("MUL", [made, factor])
                return made

            return compute

        def quotient(size: Series, extra: int, divisor: int) -> Callable[[], FileTensor]:
            return lambda: self._apply(
                "FLOOR_DIV", self._apply("ADD", self._size(size), extra), divisor
            )

        latest = list(reversed(self._sizes))
        for count in (1, 2, 3):
            for factors in itertools.combinations_with_replacement(latest, count):
                yield np.prod(factors, 0), product(factors)
        for size, divisor in itertools.product(latest, _DIVISORS):
            for extra in (0, divisor - 1):
                yield (np.array(size) + extra) // divisor, quotient(size, extra, divisor)

    def _number(self, series: Series, reader: str) -> FileTensor:
        if not _varies(series):
            return constant("number", series[:1])
        if series in self._sizes or series in self._computed:
            return self._size(series)
        for feature, compute in self._features():
            if line := _line(series, feature):
                scaled = self._apply("MUL", compute(), line[0])
                self._computed[series] = self._apply("ADD", scaled, line[1])
                return self._computed[series]
        raise _refusal(
            reader, "a number that is no multiple, product or quotient of sizes, and changes"
        )


def _refusal(reader: str, what: str) -> ExportError:
    return ExportError(
        f"{reader!r} reads {what} with the input's size, so the file cannot have that size open. "
        "Give it in `input_shapes`, and export a file for each size."
    )
