"""A comparison as one self-contained page."""

from __future__ import annotations

import html
import json
import math
import os
from typing import Any

import jinja2

from quantize.analysis.scores import FAR_CHANGED
from quantize.inspection import drawing, plots
from quantize.inspection.remedies import Spread

_PLOTTED_LAYERS = 6
_SPARK_HEIGHT = 16
_VERDICTS = {
    "good": "The file is close to the float model",
    "fair": "The file loses some accuracy",
    "poor": "The file is far from the float model",
}


def _verdict(comparison: Any) -> str:
    """Judges by predictions where there are any, and otherwise by SQNR."""
    if any(output.overlap is not None for output in comparison.outputs):
        # Boxes near the threshold of their scores come and go with any rounding.
        loss = comparison.changed
        return "good" if loss <= 0.05 else "fair" if loss <= FAR_CHANGED else "poor"
    if not any(output.is_classifier for output in comparison.outputs):
        return "good" if comparison.sqnr >= 30 else "fair" if comparison.sqnr >= 20 else "poor"
    loss, good, fair = comparison.changed, 0.01, 0.05
    if comparison.accuracy is not None:
        # Changes cancel out in top-1, so a great many of them count too.
        loss = max(comparison.float_accuracy - comparison.accuracy, comparison.changed / 5)
        good, fair = 0.005, 0.02
    return "good" if loss <= good + 1e-9 else "fair" if loss <= fair + 1e-9 else "poor"


def _spark(spread: Spread) -> dict[str, Any]:
    """Returns a histogram small enough for a table's row, with one unit a bin."""
    scale = _SPARK_HEIGHT / math.log1p(max(*spread.counts, 1))
    steps = (f"V{_SPARK_HEIGHT - round(math.log1p(n) * scale)}h1" for n in spread.counts)
    bins, (low, high) = len(spread.counts), spread.ends
    start, end = ((x - low) / (high - low or 1) * bins for x in spread.range)
    path = f"M0 {_SPARK_HEIGHT}{''.join(steps)}V{_SPARK_HEIGHT}z"
    return {"box": f"0 0 {bins} {_SPARK_HEIGHT}", "path": path, "start": start, "end": end}


def _size(count: int) -> str:
    return f"{count / 1e6:,.2f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"


def page(comparison: Any) -> str:
    """Returns the page for a `Comparison`."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(size=_size, spark=_spark, percent=lambda x, n=1: f"{x:.{n}%}")
    layers, rule, verdict = comparison.layers, comparison.rule, _verdict(comparison)
    rows = sorted(range(len(layers)), key=lambda row: -layers[row].share)[:_PLOTTED_LAYERS]
    with plots.styled():
        worst = [
            (row, layers[row], layers[row].spread and plots.distribution(layers[row].spread))
            for row in rows
            if layers[row].share > 0
        ]
        profile = plots.profile(layers) if layers else None
        footprint = comparison.footprint
        memory = plots.memory(footprint) if footprint and footprint.arenas else None
    return environment.get_template("report.html").render(
        c=comparison,
        name=os.path.basename(comparison.path),
        verdict=verdict,
        headline=_VERDICTS[verdict],
        worst=worst,
        profile=profile,
        memory=memory,
        graph=drawing.draw([layer.sources for layer in layers]),
        row_height=drawing.ROW,
        recipe=rule and json.dumps(rule.to_json(), ensure_ascii=False),
        keywords=rule and list(rule.to_json().items())[1:],
    )


def framed(comparison: Any) -> str:
    """Returns the page in a frame, so that its style stays out of a notebook's."""
    source = html.escape(page(comparison))
    return f'<iframe sandbox srcdoc="{source}" style="width:100%;height:900px;border:0"></iframe>'
