"""Tensor maths with its backward. The only package that tells a CPU from a GPU."""
