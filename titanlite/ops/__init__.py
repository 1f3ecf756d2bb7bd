"""Tensor operations and their backward passes, with the kernels for a CPU and for a GPU."""
