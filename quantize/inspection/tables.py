"""Tables for a terminal."""

from __future__ import annotations

from collections.abc import Collection, Sequence


def table(head: Sequence[str], rows: Sequence[Sequence[str]], numeric: Collection[int]) -> str:
    """Aligns cells in columns. A name from a file cannot send control codes to the terminal."""
    cells = [[c if c.isprintable() else ascii(c) for c in row] for row in (head, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells)]
    aligners = [str.rjust if i in numeric else str.ljust for i in range(len(head))]
    return "\n".join(
        "  ".join(align(c, width) for align, c, width in zip(aligners, row, widths)).rstrip()
        for row in cells
    )
