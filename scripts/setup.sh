# Sourced by the other scripts. `setup [extra]` leaves an interpreter with titanlite in $PYTHON, and
# `setup_cuda` one that also has a CUDA build of PyTorch, for the dry GPU.
# A PYTHON that is already set is used as it is, and nothing is installed.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# The ends of the range of PyTorch releases that the dry GPU's tests cover.
OLDEST_TORCH=2.11.0
NEWEST_TORCH=2.14.1

fail() {
    echo "error: $*" >&2
    exit 2
}

# Arguments after the first two go to pip.
install_venv() {
    local venv=$1 stamp=$2 base
    shift 2
    [ -f "$stamp" ] && return
    if [ ! -x "$venv/bin/pip" ]; then
        for base in python3 python3.13 python3.12 python3.11 ""; do
            [ -n "$base" ] || fail "titanlite needs Python 3.11 or later. Install it, or set PYTHON."
            "$base" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && break
        done
        "$base" -m venv "$venv" ||
            fail "$base cannot create $venv. Install python3-venv, or set PYTHON."
    fi
    echo "Installing titanlite into $venv. This takes a few minutes, once." >&2
    local log=$venv/install.log
    if ! "$venv/bin/python" -m pip install "$@" >"$log" 2>&1; then
        tail -n 15 "$log" >&2
        fail "pip failed; $log has its output. Run this again, or set PYTHON."
    fi
    touch "$stamp"
}

# Arguments after the first two go to pip.
use_venv() {
    local venv=$1 extra=$2 stamp
    shift 2
    if [ -n "${PYTHON:-}" ]; then
        command -v "$PYTHON" >/dev/null || fail "PYTHON=$PYTHON is not a program."
        export PYTHONPATH=$ROOT${PYTHONPATH:+:$PYTHONPATH}
        return
    fi
    stamp=$venv/installed-$extra-$(cat "$ROOT/pyproject.toml" "$ROOT/constraints.txt" | cksum | cut -d' ' -f1)
    if [ ! -f "$stamp" ]; then
        (
            # Nodes that share this checkout take turns.
            if command -v flock >/dev/null; then flock 9; fi
            install_venv "$venv" "$stamp" "$@" -e "$ROOT${extra:+[$extra]}"
        ) 9>"$ROOT/.venv.lock"
    fi
    PYTHON=$venv/bin/python
}

setup() {
    use_venv "$ROOT/.venv" "${1:-}" -c "$ROOT/constraints.txt"
}

# TORCH names the release.
setup_cuda() {
    local torch=${TORCH:-$NEWEST_TORCH}
    use_venv "$ROOT/.venv-torch-$torch" test "torch==$torch"
}
