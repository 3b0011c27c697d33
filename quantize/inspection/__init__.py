"""Shows what a model will become and where a file lost accuracy, and chooses widths from that."""

from quantize.analysis.scores import OutputScore
from quantize.inspection.comparison import MAX_SAMPLES, Comparison, compare
from quantize.inspection.mixed_precision import choose_widths
from quantize.inspection.overview import Inspection, inspect
from quantize.inspection.remedies import LayerScore

__all__ = [
    "MAX_SAMPLES",
    "Comparison",
    "Inspection",
    "LayerScore",
    "OutputScore",
    "choose_widths",
    "compare",
    "inspect",
]
