"""Reads models that live in Python: Keras models, modules, functions and callables."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from graph_transforms.affine import SHAPE_READERS
from graph_transforms.graph import Graph
from quantize import tf_internals
from quantize.errors import ModelError
from quantize.ir.program import Program
from quantize.sources import closures, keras_layers
from quantize.sources.source import Request, Source, leaves, packed
from quantize.sources.tracing import Description, Tracer, leaf_names

_NO_INPUTS = (
    "The model does not declare its inputs. Give `input_shapes`, such as [[None, 32, 32, 3]], "
    "or some data."
)


def read_keras(model: Any, request: Request) -> Source:
    """Reads a Keras 3 or Keras 2 model, or a single layer."""
    if isinstance(getattr(model, "program", None), Program):
        raise ModelError(
            "The model is already quantized. Train or export it as it is (a saved one opens with "
            "keras.models.load_model), or give the float model that it was made from."
        )
    parameters = _required(model.call)
    preprocesses = _has_preprocessor(model, request)

    def call(inputs: Any, training: bool) -> tuple[Any, Sequence[Any]]:
        if preprocesses:
            inputs = keras.utils.unpack_x_y_sample_weight(model.preprocess_samples(inputs))[0]
        arguments = inputs if len(parameters) > 1 and isinstance(inputs, list | tuple) else [inputs]
        with keras_layers.tracing([model]):
            outputs = model(*arguments, training=training)
            return outputs, model.losses if training else ()

    if declared := getattr(model, "inputs", None):
        nest = tf_internals.input_nest(model)
        nest = nest if nest is not None else declared if len(declared) > 1 else declared[0]
        specs = tf.nest.map_structure(lambda t: tf.TensorSpec(t.shape, t.dtype), nest)
        names = [tf_internals.layer_of(t).name for t in leaves(nest)]
        names = leaf_names(nest, "input") if isinstance(nest, Mapping) else names
        if preprocesses:  # It takes the data as it comes, such as images of another size.
            specs, declared = _undeclared_specs(request, specs), None
            is_alone = len(names) == 1 and not tf.nest.is_nested(specs)
            names = names if is_alone else _input_names(specs, parameters)
    else:
        specs = _undeclared_specs(request, _last_call_specs(model))
        names = _input_names(specs, parameters)
    tracer = Tracer(
        call, specs, names, _output_names(model), lambda: keras_layers.describe_variables([model])
    )
    is_stateful = any(
        getattr(layer, "stateful", False) for layer in tf_internals.all_layers([model])
    )
    source = _trace(tracer, request, True, any_batch=not is_stateful, any_dtype=not declared)
    return dataclasses.replace(
        source, has_batch_axis=True, own_methods=keras_layers.own_methods(model)
    )


def _has_preprocessor(model: Any, request: Request) -> bool:
    """Says whether a keras_hub task has a step before its graph, which its `predict` runs."""
    preprocessor = getattr(model, "preprocessor", None)
    if preprocessor is None or not hasattr(model, "preprocess_samples"):
        return False
    if any(spec is not None and spec.dtype == tf.string for spec in leaves(request.data_specs)):
        raise ModelError(
            "The data is text, but a .tflite file cannot hold a tokenizer. Give "
            "`model.preprocessor(texts)` as the data, and tokenize in the same way on the device."
        )
    return getattr(preprocessor, "tokenizer", None) is None  # Token ids have been through it.


def _output_names(model: Any) -> list[str]:
    """Returns the names of the layers that give the outputs, numbered where one gives several."""
    names: list[str] = []
    for tensor in getattr(model, "outputs", None) or ():
        name = tf_internals.layer_of(tensor).name
        names.append(f"{name}_{len(names)}" if name in names else name)
    return names


def _last_call_specs(model: Any) -> Any:
    """Returns the inputs that a subclassed model was built for, if it remembers them."""
    if (specs := tf_internals.last_input_specs(model)) is not None:
        return tf.nest.map_structure(lambda s: tf.TensorSpec([None, *s.shape[1:]], s.dtype), specs)
    shapes = tf_internals.build_shapes(model)
    return _specs_of(shapes[0] if len(shapes) == 1 else shapes, True) if shapes else None


def _specs_of(shapes: Any, any_batch: bool = False) -> Any:
    if isinstance(shapes, Mapping):
        return {key: _specs_of(shape, any_batch) for key, shape in shapes.items()}
    if not all(size is None or isinstance(size, int) for size in shapes):
        return [_specs_of(shape, any_batch) for shape in shapes]
    sizes = [None if size == -1 else size for size in shapes]
    return tf.TensorSpec([None, *sizes[1:]] if any_batch else sizes, tf.float32)


def read_callable(model: Any, request: Request) -> Source:
    """Reads a tf.Module, a tf.function, a ConcreteFunction or any other callable."""
    if isinstance(model, tf.types.experimental.ConcreteFunction):
        return _read_concrete(model, request)
    function = model if not isinstance(model, tf.Module) else _entry_point(model, request.signature)
    if not inspect.isroutine(function) and hasattr(function.__call__, "python_function"):
        function = function.__call__
    if isinstance(function, tf.types.experimental.ConcreteFunction):
        return _read_concrete(function, request)
    declared = getattr(function, "input_signature", None)
    function = getattr(function, "python_function", function)
    accepted = inspect.signature(function).parameters
    parameters = _required(function)
    keywords = {}
    if declared is None:
        keywords = {key: value for key, value in request.feeds.items() if key in accepted}
        parameters = [name for name in parameters if name not in keywords]
        specs = _undeclared_specs(request, None)
    else:
        parameters = list(accepted)[: len(declared)]
        specs = declared[0] if len(declared) == 1 else list(declared)
    has_training_mode = "training" in accepted and "training" not in parameters

    layers = keras_layers.outermost_layers(model)

    def call(inputs: Any, training: bool) -> tuple[Any, Sequence[Any]]:
        extra = {**keywords, "training": training} if has_training_mode else keywords
        with keras_layers.tracing(layers):
            if len(parameters) == 1 or not tf.nest.is_nested(inputs):
                return function(inputs, **extra), ()
            if isinstance(inputs, Mapping):
                return function(**inputs, **extra), ()
            return function(*inputs, **extra), ()

    names = _input_names(specs, parameters)
    tracer = Tracer(call, specs, names, describe=lambda: keras_layers.describe_variables(layers))
    source = _trace(tracer, request, has_training_mode, any_batch=True, any_dtype=declared is None)
    return dataclasses.replace(source, bound=tuple(keywords))


def read_loaded(model: Any, signature: Any, request: Request) -> Source:
    """Reads a signature of a loaded SavedModel, with the training mode that Keras 2 saves."""
    call = getattr(model, "call_and_return_all_conditional_losses", None)

    def describe() -> list[Description]:
        if not isinstance(listed := getattr(model, "trainable_variables", None), list):
            return []
        trainable = {id(variable) for variable in listed}
        return [
            Description(v, v.name.removesuffix(":0"), id(v) in trainable)
            for v in signature.variables
        ]

    if call is None or request.signature not in (None, "serving_default"):
        return _read_concrete(signature, request, describe)

    def train(inputs: Any) -> tuple[Any, Sequence[Any]]:
        nest = call.concrete_functions[0].structured_input_signature[0][0]
        named = {spec.name for spec in tf.nest.flatten(nest)}
        is_by_name = isinstance(inputs, Mapping) and named == set(inputs)
        flat = (
            [inputs[s.name] for s in tf.nest.flatten(nest)]
            if is_by_name
            else tf.nest.flatten(inputs)
        )
        outputs, losses = call(tf.nest.pack_sequence_as(nest, flat), training=True)
        return outputs, [*losses, *(loss() for loss in model.regularization_losses)]

    return _read_concrete(signature, request, describe, train)


def _read_concrete(
    function: Any, request: Request, describe: Any = tuple, train: Any = None
) -> Source:
    positional, named = function.structured_input_signature

    def tensors_only(items: Any) -> Any:
        return all(isinstance(leaf, tf.TensorSpec) for leaf in tf.nest.flatten(items))

    slots = [slot for slot, item in enumerate(positional) if tensors_only(item)]
    named = {key: item for key, item in named.items() if tensors_only(item)}
    items = [*(positional[slot] for slot in slots), *named.values()]
    specs = items[0] if len(items) == 1 else items if slots else named

    def call(inputs: Any, training: bool) -> tuple[Any, Sequence[Any]]:
        if training:
            return train(inputs)
        given = [inputs] if len(items) == 1 else inputs if slots else [inputs[k] for k in named]
        filled = dict(zip(slots, given))
        arguments = [filled.get(slot, item) for slot, item in enumerate(positional)]
        return function(*arguments, **dict(zip(named, given[len(slots) :]))), ()

    names = list(named) if len(items) == 1 and not slots else _input_names(specs, ())
    return _trace(
        Tracer(call, specs, names, describe=describe),
        request,
        train is not None,
        any_batch=False,
        any_dtype=False,
    )


def _entry_point(module: Any, signature: str | None) -> Any:
    """Returns the method that `signature` names, or else the module's only way in."""
    if signature is None and callable(module):
        return module.__call__
    members = {**vars(type(module)), **vars(module)}
    methods = sorted(key for key, member in members.items() if hasattr(member, "python_function"))
    if signature is None and len(methods) == 1:
        return getattr(module, methods[0])
    if signature is not None and callable(getattr(module, signature, None)):
        return getattr(module, signature)
    raise ModelError(
        f"Name the method of {type(module).__name__} to quantize with `signature`; its "
        f"tf.functions are {methods}."
    )


def _required(function: Any) -> list[str]:
    """Returns the names of the parameters that must be given a tensor."""
    return [
        name
        for name, p in inspect.signature(function).parameters.items()
        if p.default is p.empty
        and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        and name != "training"
    ]


def _input_names(specs: Any, parameters: Sequence[str]) -> list[str]:
    flat = tf.nest.flatten(specs)
    if isinstance(specs, Mapping):
        return leaf_names(specs, "input")
    stem = parameters[0] if len(parameters) == 1 else "input"
    fallback = parameters if len(parameters) == len(flat) else leaf_names(specs, stem)
    names = [spec.name or name for spec, name in zip(flat, fallback)]
    return names if len(set(names)) == len(names) else list(fallback)


def _undeclared_specs(request: Request, remembered: Any) -> Any:
    if request.data_specs is not None:
        return request.data_specs
    if request.input_shapes is not None and not request.inputs:
        specs = _specs_of(request.input_shapes)
        return specs[0] if isinstance(specs, list) and len(specs) == 1 else specs
    if remembered is None:
        raise ModelError(_NO_INPUTS)
    return remembered


def _trace(
    tracer: Tracer, request: Request, has_training_mode: bool, *, any_batch: bool, any_dtype: bool
) -> Source:
    """Traces on the most general inputs that the model accepts."""
    names, tracer.variables = tracer.input_names, request.traced
    flat = leaves(tracer.specs)
    if not all(type(spec) is tf.TensorSpec for spec in flat):
        raise ModelError(f"The model's inputs must be dense tensors, but they are {flat}.")
    given = [None] * len(names) if request.inputs else request.shapes_for(names)
    shapes = [
        tf.TensorShape(shape)
        if shape is not None and (any_dtype or spec.shape.is_compatible_with(shape))
        else data.shape
        if spec.shape.rank is None and data is not None
        else spec.shape
        for spec, shape, data in zip(flat, given, request.data_for(names))
    ]
    dtypes = [tf.float32 if any_dtype and s.dtype.is_floating else s.dtype for s in flat]
    attempts = [(shapes, dtypes)]
    if any_batch and all(shape.rank for shape in shapes):
        attempts.insert(0, ([tf.TensorShape([None, *shape[1:]]) for shape in shapes], dtypes))
    if any_dtype:
        # Integer data may be token ids, or pixels for a model that wants them as floats.
        pixels = [tf.float32 if dtype.size < 4 else dtype for dtype in dtypes]
        for floats in (pixels, [tf.float32] * len(flat)):
            attempts += [(sizes, floats) for sizes, _ in attempts]
        attempts.append(
            ([tf.TensorShape([s[0] or 1, *s[1:]] if s.rank else s) for s in shapes], dtypes)
        )
        # One whole number for each sample may be a position, which a model takes as a scalar.
        scalars = [() if s.rank == 1 and t.is_integer else s for s, t in zip(shapes, dtypes)]
        attempts.append(([tf.TensorShape([1, *s[1:]] if s else s) for s in scalars], dtypes))
        if () in scalars:  # The samples may then have a batch axis of their own.
            attempts.append(([shape[1:] for shape in shapes], dtypes))
    unique = [attempt for i, attempt in enumerate(attempts) if attempt not in attempts[:i]]
    failures = []
    for sizes, types in unique:
        tracer.specs = packed(tracer.specs, list(map(tf.TensorSpec, sizes, types)))
        try:
            source = tracer.source(has_training_mode)
        except ModelError as error:
            failures.append(error)
            continue
        is_opened = any(s.rank and s[0] and t.rank and not t[0] for s, t in zip(shapes, sizes))
        if is_opened and _has_branch(source):
            continue  # The batch will keep its size, which the branch's results must show.
        if any_dtype and (pixels := _pixel_inputs(source)):
            as_given = tracer.specs
            floats = [tf.float32 if index in pixels else t for index, t in enumerate(types)]
            tracer.specs = packed(tracer.specs, list(map(tf.TensorSpec, sizes, floats)))
            retraced = tracer.source(has_training_mode)
            if _arithmetic(retraced) == _arithmetic(source):
                source = retraced
            else:  # The model scales by the input's type, as convert_image_dtype does.
                tracer.specs = as_given
        ends = [
            dataclasses.replace(end, shape=tuple(shape.merge_with(traced)))
            if shape.rank is not None and shape.rank == traced.rank
            else end
            for end, shape, traced in zip(source.inputs, shapes, sizes)
        ]
        is_open = all(shape.rank and shape[0] is None for shape in sizes)
        return dataclasses.replace(source, inputs=ends, takes_any_batch=is_open)
    raise failures[0]


def _arithmetic(source: Source) -> list[str]:
    inner = (node for function in source.graph_def.library.function for node in function.node_def)
    ops = (node.op for node in (*source.graph_def.node, *inner))
    return sorted(op for op in ops if op not in ("Cast", "Identity", "Const", "NoOp"))


def _has_branch(source: Source) -> bool:
    inner = (node for function in source.graph_def.library.function for node in function.node_def)
    return any(node.op in closures.BRANCHES for node in (*source.graph_def.node, *inner))


def _pixel_inputs(source: Source) -> list[int]:
    """Returns the integer inputs that the model only ever reads as floats."""
    integers = {
        n.name
        for n in source.graph_def.node
        if n.op == "Placeholder" and tf.as_dtype(n.attr["dtype"].type).is_integer
    }
    if not integers:
        return []
    graph = Graph(source.graph_def)
    return [
        index
        for index, end in enumerate(source.inputs)
        if end.tensor in integers
        and all(
            node.op in SHAPE_READERS or (node.op == "Cast" and node.attr("DstT").is_floating)
            for node in graph.node(end.tensor).consumers
        )
    ]
