"""Named transforms, their typed parameters, and the context that they run in."""

from __future__ import annotations

import dataclasses
import inspect
import math
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from graph_transforms import recipes, rewriting
from graph_transforms.errors import GraphError, suggestion
from graph_transforms.graph import Graph, Node, parse_input


@dataclasses.dataclass(frozen=True)
class Context:
    """What a transform is told: the declared node or tensor names, and its typed parameters."""

    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    parameters: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    explain: Callable[[str], None] | None = None

    def declared(self, graph: Graph) -> dict[Node, None]:
        """Returns the input and output nodes, as an ordered set. Their names must stay."""
        return {graph.node(parse_input(name)[0]): None for name in self.inputs + self.outputs}

    def note(self, text: str) -> None:
        """Tells a user who asked for explanations what was done, or why not."""
        if self.explain is not None:
            self.explain(text)

    def rewrite(self, graph: Graph, rules: Sequence[rewriting.Rule]) -> int:
        """Applies rules to a fixed point, pruning nothing else. Returns the count of rewrites."""
        report = rewriting.rewrite(graph, rules, prune=False)
        for line in report.lines() if self.explain else ():
            self.note(line)
        return len(report.applied)


def _parse_bool(text: str) -> bool:
    return {"true": True, "1": True, "false": False, "0": False}[text.lower()]


def _parse_float(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(text)
    return value


def _parse_dtype(text: str) -> tf.DType:
    name = text.lower().removeprefix("dt_")
    return tf.as_dtype("float32" if name == "float" else name)


_PARSERS: dict[Any, tuple[Callable[[str], Any], str]] = {
    str: (str, "text"),
    int: (int, "an integer"),
    float: (_parse_float, "a finite number"),
    bool: (_parse_bool, "true or false"),
    tf.DType: (_parse_dtype, "a type, such as float or int32"),
    tf.TensorShape: (lambda s: tf.TensorShape(recipes.parse_shape(s)), 'a shape, such as "-1,28"'),
}


@dataclasses.dataclass(frozen=True)
class Parameter:
    """A keyword of a transform. A `Sequence[...]` annotation lets its key repeat."""

    name: str
    kind: Any
    repeats: bool = False
    default: Any = inspect.Parameter.empty

    def parse(self, transform: str, texts: Sequence[str]) -> Any:
        if not texts:
            if self.default is inspect.Parameter.empty:
                raise GraphError(f"{transform} needs the parameter {self.name}.")
            return self.default
        if len(texts) > 1 and not self.repeats:
            raise GraphError(f"{transform} takes {self.name} once, but got it {len(texts)} times.")
        parser, description = _PARSERS[self.kind]
        values = []
        for text in texts:
            try:
                values.append(parser(text))
            except (KeyError, TypeError, ValueError):
                problem = f"{self.name} must be {description}, not {text!r}"
                raise GraphError(f"In {transform}, {problem}.") from None
        return values if self.repeats else values[0]


IGNORE_ERRORS = Parameter("ignore_errors", bool, default=False)


@dataclasses.dataclass(frozen=True)
class Transform:
    """A function that edits a Graph in place, and the parameters that it takes."""

    name: str
    function: Callable[..., None]
    parameters: tuple[Parameter, ...]
    hides_inputs: bool

    def parse_parameters(self, given: Mapping[str, Sequence[str]]) -> dict[str, Any]:
        known = [parameter.name for parameter in (*self.parameters, IGNORE_ERRORS)]
        for key in given:
            if key not in known:
                hint = suggestion(key, known) or f" It takes {', '.join(known)}."
                raise GraphError(f"{self.name} has no parameter {key!r}.{hint}")
        return {p.name: p.parse(self.name, given.get(p.name, ())) for p in self.parameters}


TRANSFORMS: dict[str, Transform] = {}


def _parameter(declared: inspect.Parameter, hint: Any) -> Parameter:
    if typing.get_origin(hint) in (types.UnionType, typing.Union):
        hint = next(option for option in typing.get_args(hint) if option is not type(None))
    repeats = typing.get_origin(hint) in (list, Sequence)
    kind = typing.get_args(hint)[0] if repeats else hint
    if kind not in _PARSERS:
        known = ", ".join(option.__name__ for option in _PARSERS)
        raise TypeError(f"Annotate {declared.name} as one of {known}, or as a Sequence of one.")
    return Parameter(declared.name, kind, repeats, declared.default)


def register(function: Any = None, *, name: str | None = None, hides_inputs: bool = False) -> Any:
    """Makes `function(graph, context, key: type = default, ...)` a transform of its name.

    A declared input may be any tensor, even a constant, and is fed at run time. With
    `hides_inputs`, each sits behind an opaque node while the transform runs, so that no rule
    can fold it or look through it.
    """
    if function is None:
        return lambda function: register(function, name=name, hides_inputs=hides_inputs)
    name = name or function.__name__
    hints = typing.get_type_hints(function)
    keywords = list(inspect.signature(function).parameters.values())[2:]
    parameters = tuple(_parameter(p, hints.get(p.name, str)) for p in keywords)
    if name in TRANSFORMS and TRANSFORMS[name].function.__module__ != function.__module__:
        raise GraphError(f"There is a transform named {name} already; choose another name.")
    TRANSFORMS[name] = Transform(name, function, parameters, hides_inputs)
    return function
