#!/usr/bin/env bash
# Runs the tests. Other arguments go to pytest.
#
#   scripts/test.sh           the quick tests, on the CPU
#   scripts/test.sh --all     also the slow ones, and a small case of each kind on the dry GPU
#   scripts/test.sh --full    the dry GPU's tests at full size, on every card and on two PyTorches
#
# PYTHON names an interpreter for the CPU's tests, and CUDA_PYTHON one for the dry GPU's.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/setup.sh"
cd "$ROOT"

# A whole run takes two workers of one thread each. On the CPU a file stays on one, with its ranks.
on_cpu() {
    local tier=$1 workers=()
    shift
    setup test
    if [[ " $* " == *tests/* ]]; then
        "$PYTHON" -m pytest "$@"
        return
    fi
    "$PYTHON" -c 'import xdist' 2>/dev/null && workers=(-n 2 --dist loadfile)
    OMP_NUM_THREADS=1 "$PYTHON" -m pytest "${workers[@]}" -m "$tier" "$@"
}

# Arguments: the dry GPU's options, the tests' markers, and then pytest's.
on_dry_gpu() {
    local options=$1 markers=$2
    shift 2
    PYTHON=${CUDA_PYTHON:-} OMP_NUM_THREADS=1 scripts/dry_gpu.sh $options \
        python -m pytest -m "$markers" "$@"
}

# Every part runs. One in which the arguments select no test is no failure, unless all are such.
failed=0 ran=0
part() {
    local status=0
    "$@" || status=$?
    ((status == 5)) || ran=1
    ((status == 0 || status == 5)) || failed=1
}

case ${1:-} in
--all)
    shift
    part on_cpu "not cuda and not dry_gpu" "$@"
    part on_dry_gpu --values "cuda and not full_size" -n 2 "$@"
    part on_dry_gpu "" "dry_gpu and not full_size" -n 2 "$@"
    ;;
--full)
    shift
    [ -z "${CUDA_PYTHON:-}" ] || TORCH=${TORCH:-its-own}
    for release in ${TORCH:-$OLDEST_TORCH $NEWEST_TORCH}; do
        export TORCH=$release
        part on_dry_gpu "" dry_gpu "$@"
        for card in h100 a100 b200 rtx4090; do
            part on_dry_gpu "--values --card $card" cuda -n 2 "$@"
        done
    done
    ;;
*)
    on_cpu "not slow and not cuda and not dry_gpu" "$@"
    exit
    ;;
esac
((ran)) || fail "the arguments select no test."
exit "$failed"
