"""The grammar of a recipe: `name name(key=value, key="a value") ...`."""

from __future__ import annotations

import re
from typing import NamedTuple

from graph_transforms.errors import GraphError

_NAME = re.compile(r"\w+", re.ASCII)
_PARAMETER = re.compile(r'(\w+)\s*=\s*(?:"([^"]*)"|([\w\-./]+))', re.ASCII)
# A backslash at the end of a line is a shell continuation that came along inside quotes.
_SPACE = re.compile(r"(?:[\s\ufeff]|\\(?=[\r\n]))*")
_SEPARATOR = re.compile(r"(?:[\s,]|\\(?=[\r\n]))*")


class Step(NamedTuple):
    """One transform of a recipe. A key may repeat, so each has a list of values."""

    name: str
    parameters: dict[str, list[str]]


def _skip(pattern: re.Pattern[str], text: str, position: int) -> int:
    match = pattern.match(text, position)
    return match.end() if match else position


def _error(expected: str, text: str, position: int) -> GraphError:
    found = repr(text[position : position + 40]) if position < len(text) else "the end"
    return GraphError(f"Cannot read the transforms: expected {expected}, but found {found}.")


def parse_recipe(text: str) -> list[Step]:
    """Returns the steps of a recipe, or raises a GraphError that shows where it goes wrong."""
    steps = []
    position = _skip(_SPACE, text, 0)
    while position < len(text):
        name = _NAME.match(text, position)
        if name is None:
            raise _error("a transform's name", text, position)
        steps.append(Step(name[0], {}))
        position = _skip(_SPACE, text, name.end())
        if text.startswith("(", position):
            position = _skip(_SEPARATOR, text, position + 1)
            while not text.startswith(")", position):
                parameter = _PARAMETER.match(text, position)
                if parameter is None:
                    expected = "key=value or ')' (quote a value that has more than letters, "
                    raise _error(expected + "digits and -./_)", text, position)
                key, quoted, bare = parameter.groups()
                steps[-1].parameters.setdefault(key, []).append(bare or quoted)
                position = _skip(_SEPARATOR, text, parameter.end())
            position = _skip(_SPACE, text, position + 1)
    return steps


def parse_shape(text: str) -> tuple[int | None, ...]:
    """Parses "1,224,224,3". A size of -1, ? or None is unknown, and "" is a scalar."""
    items = [item.strip() for item in text.split(",")] if text.strip() else []
    if not all(re.fullmatch(r"[0-9]{1,18}|-1|\?|[Nn]one", item) for item in items):
        raise GraphError(f'{text!r} is not a shape: write sizes with commas, as in "-1,28,28,1".')
    return tuple(int(item) if item.isdecimal() else None for item in items)
