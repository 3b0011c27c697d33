"""The user's data, in whatever form, as checked samples for a model."""

from quantize.data.collected import Collected, collect
from quantize.data.images import read_images
from quantize.data.samples import Samples

__all__ = ["Collected", "Samples", "collect", "read_images"]
