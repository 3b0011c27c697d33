"""Runs the simulation at the sizes that it takes to write a file whose sizes stay open."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from graph_transforms.attributes import Shape
from quantize.errors import ExportError
from quantize.litert import assembly, dynamic, growing_tables, signatures, tidying
from quantize.litert.dynamic import Sizes
from quantize.litert.operators import FileGraph
from quantize.simulation.executor import Executor
from quantize.simulation.simulator import Simulator


def for_any_size(
    executor: Executor,
    simulate: Callable[[Sequence[Sizes]], Simulator],
    first: Simulator,
    shapes: Sequence[Shape],
) -> tuple[FileGraph, Simulator]:
    """Returns a graph with open sizes, and a run at a size that played no part in making it.

    `first` is the run at the sizes that the file's inputs start out with.
    """
    has_batch = executor.program.batch_size is None
    usual = [tuple(first.values[x.name].shape) for x in first.plan.inputs[: len(shapes)]]
    lengths = [(shape[0] or 1, *shape[1:]) if has_batch else shape for shape in shapes]
    tables = None

    def run(sizes: Sequence[Sizes]) -> Simulator:
        nonlocal tables
        simulator = simulate(sizes)
        if tables is None:
            tables = growing_tables.find(executor, [first, simulator], lengths)
            tables.round_alike(first)
        tables.round_alike(simulator)
        return simulator

    failures = []
    for *probes, last in dynamic.probes(shapes, usual, has_batch):
        try:
            graphs = [assembly.assemble(run(probe)) for probe in probes]
            unprobed = run(last)
        except ExportError as error:
            failures.append(error)
            continue
        # Tidying turns on the remainders of an image's sizes, but a batch's has no such effect.
        if not any(None in shape for shape in lengths):
            tidied = [graph.copy() for graph in graphs]
            for graph in tidied:
                tidying.tidy(graph)
            graphs = tidied if dynamic.are_alike(tidied) else graphs
        assert tables is not None
        entry_points = signatures.split(graphs[0], executor.program).values()
        graph = dynamic.generalise(graphs, usual, entry_points, tables.arrays)
        if tables.arrays:
            graph.notes.append(f"its tables of positions reach a length of {tables.length:,}")
        return graph, unprobed
    raise ExportError(f"The sizes cannot be left open. {failures[0]}")
