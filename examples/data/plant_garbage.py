"""Writes a small corpus of sums, in one file of which lies a stretch of garbage. See docs/diagnosing.md."""

import random
import string
import sys
from pathlib import Path


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    draw = random.Random(0)
    for number in range(8):
        pairs = [(draw.randrange(10), draw.randrange(10)) for _ in range(1000)]
        lines = [f"{a} plus {b} makes {a + b}.\n" for a, b in pairs]
        if number == 5:
            lines[503] = "".join(draw.choices(string.ascii_uppercase + "\x1b#@", k=100)) + "\n"
        (folder / f"part-{number}.txt").write_text("".join(lines))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
