"""Brings every kind of TensorFlow model to one `Program`."""

from quantize.sources.loading import load, specialize

__all__ = ["load", "specialize"]
