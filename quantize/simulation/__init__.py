"""Computes what the integer file will, in float tensors that TensorFlow can differentiate."""
