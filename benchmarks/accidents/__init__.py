"""Everyday accidents, thrown at a run on two ranks. `benchmarks/parts/accidents.py` starts them."""
