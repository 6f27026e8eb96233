# Sourced by the sbatch scripts. SLURM runs a copy of each, so they find this folder through
# MAGNA_SCALE_SLURM, or as ./slurm when submitted from the checkout.
set -euo pipefail
scripts=$(dirname "$(realpath "${BASH_SOURCE[0]}")")

# launch COMMAND [ARGUMENTS]: run `magna-scale` as every task of the allocation.
launch() {
  # SLURM 22.05 does not pass --cpus-per-task on to srun.
  srun --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" bash "$scripts/task.sh" "$@" || stopped $?
}

# stopped STATUS: end the job, or requeue it if it is being preempted. SLURM would not requeue one that fails within
# its grace time. A running fit does this itself; other commands, and one that is still starting, die of the SIGTERM.
stopped() {
  local job=$SLURM_JOB_ID record
  [[ -z ${SLURM_ARRAY_JOB_ID:-} ]] || job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
  record=$(scontrol show job "$job") || exit "$1"
  if [[ $record == *" JobState=RUNNING "* && $record == *" PreemptTime="[0-9]* ]]; then
    scontrol requeue "$job" || true
  fi
  exit "$1"
}

# train RUN_DIR [ARGUMENTS]
train() {
  if [[ ${1:--} == -* ]]; then
    echo "Give the run directory first, as in: runs/arxiv --config arxiv/cluster" >&2
    exit 2
  fi
  launch fit "${@:2}" --trainer.default_root_dir "$1"
}

# train_and_test RUN_DIR [ARGUMENTS]: an interrupted fit exits non-zero, so only a finished run is tested.
train_and_test() {
  train "$@"
  launch test "${@:2}" --ckpt_path "$1/checkpoints/best.ckpt"
}
