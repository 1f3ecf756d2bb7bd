"""The parts of scripts/bench.py. docs/performance.md has the method and the figures."""
