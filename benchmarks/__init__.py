"""Everything that measures titanlite. Run `python -m benchmarks --help` for the parts."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
