"""Decides, before any edit, which kernels cover a graph and where its quantizers go."""
