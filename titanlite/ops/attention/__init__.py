"""Causal attention, and the kernels that it runs on."""
