"""Brings every kind of TensorFlow model to one `Program`."""

from quantize.sources.loading import check_keywords, load, specialize

__all__ = ["check_keywords", "load", "specialize"]
