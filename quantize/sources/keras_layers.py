"""What tracing needs to know about the Keras layers in a model, in Keras 3 and Keras 2."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from quantize import tf_internals
from quantize.sources.tracing import Description, node_name

TRAINING_METHODS = ("train_step", "test_step", "compute_loss", "compute_metrics")


def is_layer(item: Any) -> bool:
    packages = (sys.modules.get(name) for name in ("keras", "tf_keras"))
    return any(package and isinstance(item, package.layers.Layer) for package in packages)


def own_methods(model: Any) -> tuple[str, ...]:
    """Returns the training methods that a model has from outside Keras."""
    modules = {
        name: getattr(getattr(model, name, None), "__module__", "keras")
        for name in TRAINING_METHODS
    }
    return tuple(n for n, m in modules.items() if m.partition(".")[0] not in ("keras", "tf_keras"))


def outermost_layers(model: Any) -> list[Any]:
    """Returns the Keras layers that a module holds, or that a function refers to."""
    layers, pending, seen = [], [model], {id(model): model}
    for item in pending:
        if is_layer(item):
            layers.append(item)
            continue
        new = {id(part): part for part in _parts(item, item is model) if id(part) not in seen}
        seen.update(new)
        pending += new.values()
    return layers


def _parts(item: Any, is_model: bool) -> Sequence[Any]:
    if isinstance(item, Mapping):
        return list(item.values())
    if isinstance(item, list | tuple):
        return item
    if isinstance(item, functools.partial):
        return [item.func, item.args, item.keywords]
    if inspect.ismethod(item):
        return [item.__self__, item.__func__]
    if inspect.isfunction(item):
        if item.__module__ and item.__module__.partition(".")[0] in (
            "tensorflow",
            "keras",
            "numpy",
        ):
            return ()
        with contextlib.suppress(ValueError):  # A name that the closure has not bound yet.
            names = inspect.getclosurevars(item)
            return [*names.nonlocals.values(), *names.globals.values()]
    if isinstance(item, tf.types.experimental.PolymorphicFunction):
        return [item.python_function]
    if is_model or isinstance(item, tf.Module):
        return list(getattr(item, "__dict__", {}).values())
    return ()


def describe_variables(models: Sequence[Any]) -> list[Description]:
    """Says what a layer knows of its variables. Freezing it does not show on them."""
    described = []
    for model in models:
        if not model.built and not hasattr(model, "path"):
            continue  # Keras 2 refuses to list the variables of such a model.
        trainable = {id(variable) for variable in model.trainable_variables}
        seeds = {
            id(generator.state): f"{layer.name}/seed"
            for layer in tf_internals.all_layers([model])
            for generator in tf_internals.seed_generators(layer)
        }
        for variable in model.variables:
            is_keras_3 = hasattr(variable, "path")
            name = variable.path if is_keras_3 else variable.name.removesuffix(":0")
            inner = variable.value if is_keras_3 else variable
            name = seeds.get(id(variable), name)
            constraint = getattr(variable, "constraint", None)
            described.append(Description(inner, name, id(variable) in trainable, constraint))
    return described


@contextlib.contextmanager
def tracing(models: Sequence[Any]) -> Iterator[None]:
    """Traces layers under their own names, and then restores their losses and seed counters."""
    layers = tf_internals.all_layers(models)
    outermost = models[0].name if len(models) == 1 and len(layers) > 1 else None
    scopes = _exact_scopes({layer.name for layer in layers}, outermost)
    with tf_internals.calls_leaving_no_trace(layers), scopes, _one_replica(models):
        yield


def _one_replica(models: Sequence[Any]) -> Any:
    """Makes distributed variables act as plain ones, as they do while a model is saved."""
    variables = (variable for variable, *_ in describe_variables(models))
    if any(isinstance(variable, tf.distribute.DistributedValues) for variable in variables):
        return tf_internals.save_context(tf.saved_model.SaveOptions())
    return contextlib.nullcontext()


@contextlib.contextmanager
def _exact_scopes(names: set[str], outermost: str | None) -> Iterator[None]:
    """Keeps TensorFlow from numbering these scopes in the trace, and leaves the outermost out.

    Keras opens a layer's scope twice, so the nodes of "dense" would be under "dense_1".
    """
    graph = tf.compat.v1.get_default_graph()
    numbered = graph.name_scope

    def name_scope(name: str | None) -> Any:
        outer = graph.get_name_scope()
        if not outer and name in (outermost, f"{outermost}/"):
            return numbered("")
        if name and name.startswith("_") and not outer:  # Only an inner scope may start so.
            return numbered(f"{node_name(name.rstrip('/'))}/")
        path = f"{outer}/{name}" if outer else name
        # An op may open a scope that is named as a layer is, such as "add"; those need numbers.
        if name in names and not tf_internals.has_node(graph, path):
            graph.unique_name(name)
            return numbered(f"{path}/")
        return numbered(name)

    graph.name_scope = name_scope
    try:
        yield
    finally:
        del graph.name_scope
