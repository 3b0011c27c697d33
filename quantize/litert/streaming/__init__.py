"""Turns the file of a whole sequence into one that takes a few frames a call and keeps state.

The operators, weights and scales are the whole file's, so the results are too, to the last bit.
"""

from quantize.litert.streaming.conversion import Streamed, stream

__all__ = ["Streamed", "stream"]
