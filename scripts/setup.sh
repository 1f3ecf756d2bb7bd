# Sourced by the other scripts. `setup [extra]` leaves an interpreter with titanlite in $PYTHON.
# A PYTHON that is already set is used as it is, and nothing is installed.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

fail() {
    echo "error: $*" >&2
    exit 2
}

install_venv() {
    local extra=$1 stamp=$2 base
    [ -f "$stamp" ] && return
    if [ ! -x "$ROOT/.venv/bin/pip" ]; then
        for base in python3 python3.13 python3.12 python3.11 ""; do
            [ -n "$base" ] || fail "titanlite needs Python 3.11 or later. Install it, or set PYTHON."
            "$base" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && break
        done
        "$base" -m venv "$ROOT/.venv" ||
            fail "$base cannot create $ROOT/.venv. Install python3-venv, or set PYTHON."
    fi
    echo "Installing titanlite into $ROOT/.venv. This takes a few minutes, once." >&2
    local log=$ROOT/.venv/install.log
    if ! "$ROOT/.venv/bin/python" -m pip install -c "$ROOT/constraints.txt" \
        -e "$ROOT${extra:+[$extra]}" >"$log" 2>&1; then
        tail -n 15 "$log" >&2
        fail "pip failed; $log has its output. Run this again, or set PYTHON."
    fi
    touch "$stamp"
}

setup() {
    local extra=${1:-} stamp
    if [ -n "${PYTHON:-}" ]; then
        command -v "$PYTHON" >/dev/null || fail "PYTHON=$PYTHON is not a program."
        export PYTHONPATH=$ROOT${PYTHONPATH:+:$PYTHONPATH}
        return
    fi
    stamp=$ROOT/.venv/installed-$extra-$(cat "$ROOT/pyproject.toml" "$ROOT/constraints.txt" | cksum | cut -d' ' -f1)
    if [ ! -f "$stamp" ]; then
        (
            # Nodes that share this checkout take turns.
            if command -v flock >/dev/null; then flock 9; fi
            install_venv "$extra" "$stamp"
        ) 9>"$ROOT/.venv.lock"
    fi
    PYTHON=$ROOT/.venv/bin/python
}
