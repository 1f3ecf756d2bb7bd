"""`python -m titanlite.train`, for scripts that ran `python -m torchtitan.train`."""

import sys

from titanlite.cli import main

sys.exit(main(["train", *sys.argv[1:]]))
