"""The commands: transform_graph, summarize_graph and compare_graphs.

TensorFlow is imported only once the command line has been accepted.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import itertools
import runpy
import sys
from collections.abc import Iterator, Sequence

from absl import flags

from graph_transforms import commands, files, paths, recipes
from graph_transforms.errors import GraphError

_FAILURE_STATUS = 255  # The original tools': compare_graphs needs 1 for "different".
_MAX_DIFFERENCES = 50
_MODEL_HELP = "A binary or text GraphDef, a SavedModel, or a TF1 checkpoint."
_TRANSFORM_USAGE = """
usage: transform_graph --in_graph=model.pb --out_graph=out.pb --inputs=x --outputs=y \\
           --transforms='optimize_for_inference quantize_weights(minimum_size=256)'

Applies transforms to a graph, in order. A SavedModel or a checkpoint is frozen first.
"""
_SUMMARIZE_USAGE = """
usage: summarize_graph --in_graph=model.pb

Prints a graph's likely inputs and outputs, its parameter counts and its op types.
"""
_COMPARE_USAGE = """
usage: compare_graphs FIRST SECOND

Compares two graphs, SavedModels or checkpoints, whatever the order of their nodes.
Exits with 0 if they are equal, 1 if they differ, and 255 on an error.
"""


def _refuse_arguments(arguments: Sequence[str]) -> None:
    if arguments:
        raise commands.UsageError(
            f"Unexpected argument {arguments[0]!r}; quote values with spaces."
        )


def _load_plugin(name: str) -> None:
    if name.endswith(".py"):
        runpy.run_path(str(files.user_path(name)))
        return
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise GraphError(f"Cannot import the plugin {name!r}: {error}.") from None


def _list_transforms() -> None:
    from graph_transforms import registry

    for name, transform in sorted(registry.TRANSFORMS.items()):
        keys = ", ".join(p.name + "*" * p.repeats for p in transform.parameters)
        purpose = (transform.function.__doc__ or "").partition("\n")[0]
        print(f"{name}({keys})" if keys else name, purpose, sep="\n    ")


@contextlib.contextmanager
def _naming(path: str) -> Iterator[None]:
    """Puts a file's name before an error about its graph."""
    try:
        yield
    except GraphError as error:
        if path.rstrip("/") in str(error):
            raise
        raise GraphError(f"{path}: {error}") from None


def _transform(options: flags.FlagValues, arguments: list[str]) -> None:
    _refuse_arguments(arguments)
    if not options.list_transforms:
        commands.require(options, "in_graph", "out_graph", "transforms")
        recipes.parse_recipe(options.transforms)
        paths.check_paths(options.in_graph, read=[], write=[options.out_graph])
    commands.import_tensorflow_quietly()
    from graph_transforms import models, pipeline
    from graph_transforms.inspection import drawing

    for plugin in options.plugins:
        _load_plugin(plugin)
    if options.list_transforms:
        _list_transforms()
        return
    calls = pipeline.plan(options.transforms)
    model = models.open_model(options.in_graph)
    # The signature's inputs need not be those of other outputs.
    default_inputs, default_outputs = ([], []) if options.outputs else model.default_ends()
    inputs, outputs = options.inputs or default_inputs, options.outputs or default_outputs
    if model.checkpoint and not outputs:
        raise GraphError(
            f"Give --outputs to freeze {options.in_graph}; summarize_graph lists them."
        )
    with _naming(options.in_graph):
        before = model.freeze(inputs, outputs) if model.checkpoint else model.graph_def
        after = pipeline.run(before, inputs, outputs, calls, print if options.explain else None)
    if options.dump_graphviz:
        folder = files.user_path(options.dump_graphviz)
        folder.mkdir(parents=True, exist_ok=True)
        for name, graph_def in (("before.dot", before), ("after.dot", after)):
            files.write_atomically(folder / name, drawing.to_dot(graph_def).encode())
    files.write_graph(options.out_graph, after, options.output_as_text)
    counts = f"{len(after.node)} nodes, from {len(before.node)}"
    ends = f"; inputs {','.join(inputs)}; outputs {','.join(outputs)}" if default_outputs else ""
    print(f"Wrote {options.out_graph}: {counts}{ends}", file=sys.stderr)


def transform_graph(argv: Sequence[str] | None = None) -> int:
    """Runs the transform_graph command, and returns its exit status."""
    options = flags.FlagValues()
    text = functools.partial(flags.DEFINE_string, default="", flag_values=options)
    names = functools.partial(flags.DEFINE_list, default="", flag_values=options)
    switch = functools.partial(flags.DEFINE_bool, default=False, flag_values=options)
    text("in_graph", help=_MODEL_HELP)
    text("out_graph", help="The GraphDef file to write.")
    names("inputs", help="The nodes or tensors that will be fed, with commas between them.")
    names("outputs", help="The nodes or tensors that will be fetched.")
    text("transforms", help="The transforms, as in 'a b(key=value) c'.")
    switch("output_as_text", help="Write a text GraphDef.")
    switch("explain", help="Print what each rule did, or why it declined.")
    text("dump_graphviz", help="A folder for before.dot and after.dot.")
    names("plugins", help="Python files or modules that register transforms.")
    switch("list_transforms", help="List the transforms and their parameters, and exit.")
    main = functools.partial(_transform, options)
    return commands.run(main, options, _TRANSFORM_USAGE, argv, _FAILURE_STATUS)


def summarize_graph(argv: Sequence[str] | None = None) -> int:
    """Runs the summarize_graph command, and returns its exit status."""
    options = flags.FlagValues()
    flags.DEFINE_string("in_graph", "", _MODEL_HELP, flag_values=options)
    flags.DEFINE_bool("print_structure", False, "Also list every node.", flag_values=options)

    def main(arguments: list[str]) -> None:
        _refuse_arguments(arguments)
        commands.require(options, "in_graph")
        commands.import_tensorflow_quietly()
        from graph_transforms import models
        from graph_transforms.inspection import summary

        model = models.open_model(options.in_graph)
        with _naming(options.in_graph):
            print(*summary.summarize(model, options.in_graph), sep="\n")
        if options.print_structure:
            print(*summary.structure(model.graph_def), sep="\n")

    return commands.run(main, options, _SUMMARIZE_USAGE, argv, _FAILURE_STATUS)


def _compare(arguments: list[str]) -> int:
    if len(arguments) != 2:
        raise commands.UsageError("Give the paths of two graphs.")
    commands.import_tensorflow_quietly()
    from graph_transforms import models
    from graph_transforms.inspection import comparison

    found = comparison.differences(*map(models.open_model, arguments))
    lines = list(itertools.islice(found, _MAX_DIFFERENCES))
    if more := sum(1 for _ in found):
        lines.append(f"... and {more} more differences.")
    print(*lines or ["Graphs are equal."], sep="\n")
    return 1 if lines else 0


def compare_graphs(argv: Sequence[str] | None = None) -> int:
    """Runs the compare_graphs command, and returns its exit status."""
    return commands.run(_compare, flags.FlagValues(), _COMPARE_USAGE, argv, _FAILURE_STATUS)
