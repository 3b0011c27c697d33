"""The report's charts, as SVG. No name from a model goes into one."""

from __future__ import annotations

import base64
import contextlib
import io
from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from quantize.analysis.scores import MAX_SQNR
from quantize.inspection.remedies import LayerScore, Spread
from quantize.memory.footprint import Footprint

_BLUE, _PALE, _RED, _GREY = "#2f6fb0", "#e7f0f9", "#c8442f", "#66707c"
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "quantize",  # Or else ids are random.
    "font.size": 8.5,
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "axes.edgecolor": "#c5ccd4",
    "axes.spines.top": False,
    "xtick.color": _GREY,
    "ytick.color": _GREY,
}


@contextlib.contextmanager
def styled() -> Iterator[None]:
    """Sets the user's own style aside while charts are drawn."""
    with matplotlib.style.context(["default", _STYLE]):
        yield


def _axes(width: float, height: float, margins: tuple[float, float, float, float]) -> Any:
    """Sizes are in inches; margins are left, bottom, right and top."""
    left, bottom, right, top = np.divide(margins, (width, height) * 2)
    return Figure((width, height)).add_axes((left, bottom, 1 - left - right, 1 - bottom - top))


def _as_url(figure: Figure) -> str:
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", transparent=True, metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def distribution(spread: Spread) -> str:
    """Plots counts on a logarithmic scale, since it is the rare values that set a range."""
    axes = _axes(3.3, 1.15, (0.15, 0.25, 0.15, 0.03))
    edges = np.linspace(*spread.ends, len(spread.counts) + 1)
    heights = np.log1p(spread.counts)
    is_inside = (edges[1:] > spread.range[0]) & (edges[:-1] < spread.range[1])
    axes.axvspan(*spread.range, color=_PALE, linewidth=0)
    axes.vlines(spread.range, 0, 1, _BLUE, "dashed", transform=axes.get_xaxis_transform(), lw=0.8)
    axes.stairs(heights * is_inside, edges, fill=True, color=_BLUE)
    axes.stairs(heights * ~is_inside, edges, fill=True, color=_RED)
    axes.set_yticks([])
    axes.xaxis.set_major_locator(MaxNLocator(5))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.use_sticky_edges = False
    axes.margins(0.02, 0.05)
    axes.set_ylim(bottom=0)
    axes.spines[["left", "right"]].set_visible(False)
    return _as_url(axes.figure)


def profile(layers: Sequence[LayerScore]) -> str:
    """Plots what each layer costs, and the signal that is left after it."""
    axes = _axes(10.6, 1.9, (0.65, 0.42, 0.6, 0.08))
    positions = np.arange(1, len(layers) + 1)
    width = float(np.clip(450 / len(layers), 1.5, 18))
    shares = [layer.share for layer in layers]
    axes.vlines(positions, 0, shares, _RED, linewidth=width, capstyle="butt")
    axes.set_ylim(bottom=0)
    axes.set_xlim(0.4 - len(layers) / 200, len(layers) * 1.005 + 0.6)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set_xlabel("layer, in the order of execution", color=_GREY)
    axes.set_ylabel("share of the error", color=_RED)
    twin = axes.twinx()
    ratios = [layer.sqnr if abs(layer.sqnr) < MAX_SQNR else np.nan for layer in layers]
    twin.plot(positions, ratios, color=_BLUE, lw=1.2, marker="." if len(layers) < 60 else None)
    twin.set_ylabel("SQNR so far (dB)", color=_BLUE)
    return _as_url(axes.figure)


def memory(footprint: Footprint) -> str:
    """Plots the RAM that is in use during each op, under the size of the whole arena."""
    axes = _axes(10.6, 1.7, (0.65, 0.42, 0.6, 0.08))
    live, arena = np.divide(footprint.live_bytes, 1e3), (footprint.arena_bytes or 0) / 1e3
    axes.stairs(live, np.arange(len(live) + 1) + 0.5, fill=True, color=_BLUE)
    axes.axhline(arena, color=_RED, linestyle="dashed", lw=0.8)
    axes.set_ylim(0, 1.05 * arena)
    axes.margins(x=0.005)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set_xlabel("op, in the order of execution", color=_GREY)
    axes.set_ylabel("RAM in use (kB)", color=_BLUE)
    axes.spines["right"].set_visible(False)
    return _as_url(axes.figure)
