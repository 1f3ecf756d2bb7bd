#!/usr/bin/env bash
# Runs the tests. Arguments go to pytest.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/setup.sh"
setup test
cd "$ROOT"
# A whole run takes two workers of one thread each. A file stays on one, with its sets of ranks.
if [[ " $* " != *tests/* && " $* " != *" -m "* ]] && "$PYTHON" -c 'import xdist' 2>/dev/null; then
    export OMP_NUM_THREADS=1
    set -- -n 2 --dist loadfile "$@"
fi
exec "$PYTHON" -m pytest "$@"
