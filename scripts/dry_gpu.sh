#!/usr/bin/env bash
# Runs a command as if this machine had GPUs:  scripts/dry_gpu.sh [options] COMMAND ...
# --help lists the options, and CONTRIBUTING.md says what such a run shows.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/setup.sh"
setup_cuda
# So that ./run_train.sh, python and titanlite in the command all mean this interpreter.
PYTHON=$(realpath --no-symlinks "$(command -v "$PYTHON")")
export PYTHON PATH=$(dirname "$PYTHON"):$PATH PYTHONPATH=$ROOT${PYTHONPATH:+:$PYTHONPATH}
exec "$PYTHON" -m tests.dry_gpu "$@"
