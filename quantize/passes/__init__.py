"""Rewrites of the IR. `quantize/pipeline.py` lists them in order."""
