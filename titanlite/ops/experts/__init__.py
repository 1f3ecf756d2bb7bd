"""Routing, and the routed experts' matmuls."""
