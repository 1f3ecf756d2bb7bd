"""Parallelism, applied to a plain model from outside. No file here names a family."""
