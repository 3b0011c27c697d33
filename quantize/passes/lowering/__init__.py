"""Lowers a TensorFlow graph to ops of the kernel table, and float islands."""
