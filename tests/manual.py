"""Runs the manual's commands as written, in order, in a fresh clone: python -m tests.manual

A block whose first line is a comment that starts with "Needs" is left out: it needs GPUs or the Hub.
One whose comment starts with "Slow" runs for --slow-seconds at most.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]


def blocks(clone):
    """Yield the place and the text of each block, with the pages in the README's order."""
    readme = (clone / "README.md").read_text()
    for page in "README.md", *re.findall(r"^\| \[.*?\]\((docs/\w+\.md)\)", readme, re.M):
        text = (clone / page).read_text()
        for block in re.finditer(r"```(?:bash|sh)\n(.*?)```", text, re.S):
            yield f"{page}:{text.count(chr(10), 0, block.start()) + 1}", block[1]


def run(block, clone, log, seconds):
    """Return the block's exit status, or None if it was still running after `seconds`."""
    script = f"[ ! -d .venv ] || source .venv/bin/activate\n{block}"
    unset = ("PYTHON", "PYTHONPATH")
    environment = {name: value for name, value in os.environ.items() if name not in unset}
    with log.open("w") as output:
        shell = subprocess.Popen(
            ["bash", "-ec", script],
            cwd=clone,
            env=environment,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        return shell.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        if shell.poll() is None:
            os.killpg(shell.pid, signal.SIGTERM)
            shell.wait()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slow-seconds", type=float, help="default: no limit")
    args = parser.parse_args()
    work = Path(tempfile.mkdtemp(prefix="titanlite-manual-"))
    subprocess.run(["git", "clone", "--quiet", ROOT, work / "clone"], check=True)
    print(f"The clone and the logs are in {work}.")
    failed = False
    for place, block in blocks(work / "clone"):
        if block.startswith("# Needs"):
            print(f"{place}: left out", flush=True)
            continue
        start, limit = time.monotonic(), args.slow_seconds if block.startswith("# Slow") else None
        status = run(block, work / "clone", work / f"{Path(place).name}.log", limit)
        outcome = {0: "ok", None: "stopped unfinished"}.get(status, f"FAILED with {status}")
        print(f"{place}: {outcome}, {time.monotonic() - start:.0f} s", flush=True)
        failed |= bool(status)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
