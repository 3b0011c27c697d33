"""The error type for graphs and requests that the user can mend."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class GraphError(ValueError):
    """A graph, or a request about one, is invalid."""


def suggestion(name: str, known: Iterable[str]) -> str:
    """Returns " Did you mean ...?" with the nearest known names, or an empty string."""
    nearest = difflib.get_close_matches(name, list(known), n=3)
    return f" Did you mean {' or '.join(map(repr, nearest))}?" if nearest else ""
