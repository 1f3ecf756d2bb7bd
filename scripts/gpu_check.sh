#!/usr/bin/env bash
# Checks and measures one GPU in ten minutes. It uses no network and installs nothing.
#
#   scripts/gpu_check.sh [--tiny] [--seconds N] FOLDER [PART ...]
#   scripts/gpu_check.sh --table FOLDER
#
#   --tiny       benchmark shapes that take seconds, the default on a CPU
#   --seconds N  the time limit of every part, in place of its own
#   --table      print FOLDER's results as Markdown
#
# PYTHON names the interpreter. Exits with 1 if any part fails or runs out of time.
set -uo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/setup.sh"

# Name, seconds, and Python's arguments, in the order of what they teach. The seconds add up to 600,
# and what a part leaves goes to the next. BENCH gets the folder and --tiny.
BEST="--modes compiled --stacks titanlite torchtitan-blocks"
PARTS=(
    "doctor         120 -m titanlite doctor"
    "step-compiled  200 BENCH step $BEST --families gpt_oss deepseek_v3 llama3"
    "tests          120 -m pytest -m cuda -v -p no:cacheprovider --continue-on-collection-errors
                        --ignore=tests/gpu/test_compiled_values.py --ignore=tests/ops/test_delta_rule.py"
    "plan            40 -m benchmarks plan --one-rank"
    "layer           60 BENCH layer $BEST"
    "step            60 BENCH step --modes eager --stacks titanlite torchtitan"
)

table() {
    [ -f "$folder/summary.md" ] || fail "$folder holds no results. Run $0 $folder first."
    cat "$folder/summary.md"
    if [ -s "$folder/doctor.log" ]; then
        printf '\n## doctor\n\n'
        cat "$folder/doctor.log"
    fi
    if compgen -G "$folder/bench/*.json" >/dev/null; then
        echo
        "$PYTHON" -m benchmarks tables --out "$folder/bench"
    fi
}

run_part() {
    local name=$1 limit=${seconds:-$(($2 + spare))} start=$SECONDS result=ok status
    shift 2
    [ "$1" = BENCH ] &&
        set -- -m benchmarks "${@:2}" --no-autotune --out "$folder/bench" ${tiny:+--tiny}
    # In the background, so that an interrupt reaches the trap at once.
    timeout --kill-after=5 "$limit" "$PYTHON" -u "$@" >"$folder/$name.log" 2>&1 </dev/null &
    running=$!
    wait "$running"
    status=$?
    spare=$((limit - (SECONDS - start)))
    if ((status != 0)); then
        failed=1
        result="FAIL, exit $status"
        ((SECONDS - start >= limit)) && result="out of time"
    fi
    echo "| $name | $result | $((SECONDS - start)) | $name.log |" | tee -a "$folder/summary.md"
}

tiny="" seconds="" show="" failed=0 running="" spare=0
while [[ ${1:-} == -* ]]; do
    case $1 in
    --tiny) tiny=1 ;;
    --table) show=1 ;;
    --seconds)
        shift
        seconds=${1:-}
        [[ $seconds =~ ^[1-9][0-9]*$ ]] || fail "--seconds takes a whole number above 0."
        ;;
    -h | --help) exec sed -n '2,/^set /s/^# \?//p' "${BASH_SOURCE[0]}" ;;
    *) fail "$1 is not an option. See $0 --help." ;;
    esac
    shift
done
[ $# -ge 1 ] || fail "name a folder for the results, as in $0 outputs/gpu_check."
folder=$(realpath -m "$1")
shift
names=("${PARTS[@]%% *}")
for name in "$@"; do
    [[ " ${names[*]} " == *" $name "* ]] || fail "$name is not a part. They are: ${names[*]}."
done

if [ -z "${PYTHON:-}" ]; then
    PYTHON=$ROOT/.venv/bin/python
    [ -x "$PYTHON" ] || PYTHON=python3
fi
setup
PYTHON=$(realpath --no-symlinks "$(command -v "$PYTHON")")
if [ -n "$show" ]; then
    table
    exit
fi

mkdir -p "$folder" || fail "$folder cannot be created."
cd "$ROOT" || exit 2
export HF_HUB_OFFLINE=1
if ! "$PYTHON" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
    echo "PyTorch finds no GPU, so this run only checks the script, at tiny shapes." >&2
    tiny=1
fi
trap 'kill "$running" 2>/dev/null; exit 130' INT TERM
# A later run adds its rows, so that one part can be repeated with more time.
[ -f "$folder/summary.md" ] ||
    printf '| Part | Result | Seconds | Log |\n|---|---|---|---|\n' >"$folder/summary.md"
for part in "${PARTS[@]}"; do
    read -rd "" -a words <<<"$part"
    if [ $# -eq 0 ] || [[ " $* " == *" ${words[0]} "* ]]; then
        run_part "${words[@]}"
    fi
done
echo "For the tables, run: $0 --table $folder"
exit "$failed"
