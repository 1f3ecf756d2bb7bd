#!/usr/bin/env bash
# From the checkout:  CONFIG_FILE=my.toml sbatch --nodes=8 scripts/train.slurm [--section.key=value]
#
# Ten minutes before the time limit Slurm sends USR1. All ranks then save at the same step, and the
# job requeues itself and resumes. Raise the 600 if a step and a save can take longer than that.
#SBATCH --job-name=titanlite
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append

# torchrun restarts the ranks, from the last checkpoint, this many times after a failure.
export PET_MAX_RESTARTS=${PET_MAX_RESTARTS:-3}

srun --kill-on-bad-exit=1 ./run_train.sh --checkpoint.enable "$@" &
launcher=$!
out_of_time=false
trap 'out_of_time=true; kill -USR1 "$launcher"' USR1

# A signal ends `wait` early, and the ranks still need time to save.
while kill -0 "$launcher" 2>/dev/null; do wait "$launcher"; done
wait "$launcher"
status=$?
if $out_of_time; then scontrol requeue "$SLURM_JOB_ID"; fi
exit "$status"
