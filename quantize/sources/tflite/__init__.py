"""Reads a float `.tflite` file as a model."""

from quantize.sources.tflite.reading import default_signatures, origin, read

__all__ = ["default_signatures", "origin", "read"]
