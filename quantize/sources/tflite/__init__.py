"""Reads a float `.tflite` file as a model."""

from quantize.sources.tflite.reading import read

__all__ = ["read"]
