#!/usr/bin/env bash
# Trains a model:  [NGPU=8] [CONFIG_FILE=my.toml] ./run_train.sh [--section.key=value ...]
# docs/training.md lists the other variables.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/scripts/setup.sh"
setup
exec "$PYTHON" -m titanlite.tools.torchrun "$@"
