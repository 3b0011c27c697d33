"""Times TransformGraph against the C++ Graph Transform Tool, and as graphs grow.

python benchmarks/transforms.py [--models=ResNet50,MobileNetV2] [--sizes=10000,100000,1000000]
"""

from __future__ import annotations

import concurrent.futures
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

from absl import flags

from graph_transforms import commands

USUAL_RECIPE = (
    "strip_unused_nodes remove_nodes(op=Identity, op=CheckNumerics) "
    "fold_constants(ignore_errors=true) fold_batch_norms fold_old_batch_norms"
)
# The C++ tool folds no batch norm of a Keras 3 graph until its control edges are gone.
RECIPES = {"usual": USUAL_RECIPE, "no control edges": f"remove_control_dependencies {USUAL_RECIPE}"}
_NODES_PER_BLOCK = 8


def frozen_application(name: str) -> Any:
    import keras
    import tensorflow as tf
    from tensorflow.python.framework import convert_to_constants

    keras.utils.set_random_seed(0)
    model = getattr(keras.applications, name)(weights=None)
    function = tf.function(lambda x: tf.identity(model(x), name="y"), autograph=False)
    concrete = function.get_concrete_function(tf.TensorSpec((1, *model.input_shape[1:]), name="x"))
    return convert_to_constants.convert_variables_to_constants_v2(concrete).graph.as_graph_def()


def chain(size: int) -> Any:
    """Returns a chain of small dense layers, each with a scale to fold."""
    import numpy as np
    import tensorflow as tf

    from graph_transforms import set_attr

    graph_def = tf.compat.v1.GraphDef()
    templates: dict[str, Any] = {}

    def add(role: str, op: str, index: int, *inputs: str, **attrs: Any) -> str:
        if role not in templates:
            templates[role] = tf.compat.v1.NodeDef(op=op)
            for key, value in (attrs or {"T": tf.float32}).items():
                set_attr(templates[role], key, value)
        node = graph_def.node.add(name=f"{role}{index or ''}", input=inputs)
        node.MergeFrom(templates[role])
        return node.name

    matrix, vector = np.eye(2, dtype=np.float32), np.ones(2, np.float32)
    x = add("x", "Placeholder", 0, dtype=tf.float32, shape=tf.TensorShape([1, 2]))
    for i in range(size // _NODES_PER_BLOCK):
        kernel = add("read", "Identity", i, add("w", "Const", i, dtype=tf.float32, value=matrix))
        scale = add("rsqrt", "Rsqrt", i, add("v", "Const", i, dtype=tf.float32, value=vector))
        x = add("mul", "Mul", i, add("dense", "MatMul", i, x, kernel), scale)
        x = add("copy", "Identity", i, add("relu", "Relu", i, x))
    add("y", "Identity", 0, x)
    return graph_def


def ours(graph_def: Any, recipe: str) -> Any:
    from graph_transforms import TransformGraph

    return TransformGraph(graph_def, ["x"], ["y"], [recipe])


def original(graph_def: Any, recipe: str) -> Any:
    """Does what TensorFlow 1's Python TransformGraph did: serialize, call C++, parse."""
    from tensorflow.python.util._pywrap_transform_graph import TransformGraphWithStringInputs

    data = graph_def.SerializeToString()
    return graph_def.FromString(TransformGraphWithStringInputs(data, b"x", b"y", recipe.encode()))


def cpu_seconds(tool: Callable[[Any, str], Any], graph_def: Any, recipe: str) -> tuple[float, int]:
    """Returns the time of one run, and the count of Mul nodes that it leaves."""
    start = time.process_time()
    result = tool(graph_def, recipe)
    return time.process_time() - start, sum(node.op == "Mul" for node in result.node)


def compare(name: str, repeats: int) -> None:
    graph_def = frozen_application(name)
    for label, recipe in RECIPES.items():
        runs = [
            [cpu_seconds(t, graph_def, recipe) for t in (ours, original)] for _ in range(repeats)
        ]
        ratios = [theirs[0] / mine[0] for mine, theirs in runs]
        mine, theirs = (statistics.median(run[i][0] for run in runs) for i in (0, 1))
        print(
            f"{name}, {label}: {mine:.2f} s against {theirs:.2f} s of CPU, "
            f"{statistics.median(ratios):.1f}x ({min(ratios):.1f} to {max(ratios):.1f}); "
            f"Mul nodes left: {runs[0][0][1]} against {runs[0][1][1]}"
        )
    seconds, _ = cpu_seconds(ours, graph_def, "optimize_for_inference")
    print(f"{name}, optimize_for_inference: {seconds:.2f} s")


def _peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def scale(size: int) -> str:
    commands.import_tensorflow_quietly()
    ours(chain(100), USUAL_RECIPE)
    before = _peak_bytes()
    seconds, _ = cpu_seconds(ours, chain(size), USUAL_RECIPE)
    memory = _peak_bytes() - before
    return (
        f"{size:,} nodes: {seconds:.2f} s of CPU ({seconds / size * 1e6:.0f} us a node), "
        f"{memory / 2**20:.0f} MiB ({memory / size:.0f} bytes a node)"
    )


def main() -> int:
    options = flags.FlagValues()
    flags.DEFINE_list("models", "ResNet50,MobileNetV2", "Keras applications.", flag_values=options)
    flags.DEFINE_list("sizes", "10000,100000,1000000", "Counts of nodes.", flag_values=options)
    flags.DEFINE_integer("repeats", 5, "Runs of each tool on each model.", flag_values=options)

    def run(_: list[str]) -> None:
        # Each size gets a fresh process, started while this one is small, for its peak memory.
        for size in options.sizes:
            context = multiprocessing.get_context("spawn")
            with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
                print(pool.submit(scale, int(size)).result(), flush=True)
        commands.import_tensorflow_quietly()
        for name in options.models:
            compare(name, options.repeats)

    return commands.run(run, options, __doc__)


if __name__ == "__main__":
    sys.exit(main())
