"""The parts that `python -m benchmarks` runs, one file each."""
