#!/bin/bash
# What srun starts for each task: set the node up, then become `magna-scale "$@"`.
#   MAGNA_SCALE_ENV    a file to source first, with your `module load` and `activate` lines
#   MAGNA_SCALE_STAGE  1 copies the store to the node's own disk; a path copies it there
trap '' USR1 # the time limit's warning would kill a task that is not listening for it
if [[ -n ${MAGNA_SCALE_ENV:-} ]]; then
  [[ -r $MAGNA_SCALE_ENV ]] || { echo "MAGNA_SCALE_ENV names $MAGNA_SCALE_ENV, which cannot be read." >&2; exit 2; }
  source "$MAGNA_SCALE_ENV"
elif ! command -v magna-scale >/dev/null; then
  PATH=$(dirname "$0")/../.venv/bin:$PATH
fi

# Nodes that share a compilation cache over a network file system corrupt it.
local_folder=${SLURM_TMPDIR:-${TMPDIR:-/tmp}}/magna-scale-$UID
export NUMBA_CACHE_DIR=${NUMBA_CACHE_DIR:-$local_folder/numba}
export TRITON_CACHE_DIR=${TRITON_CACHE_DIR:-$local_folder/triton}
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-${SLURM_CPUS_PER_TASK:-1}}

# first_disk FOLDER...: print the first that is not in memory, where the store and scratch would use up the job's own.
first_disk() {
  for folder; do
    case $(stat --file-system --format=%T -- "$folder" 2>/dev/null) in
      '' | tmpfs | ramfs) ;;
      *) echo "$folder" && return ;;
    esac
  done
  return 1
}

case ${MAGNA_SCALE_STAGE:-0} in
  0) ;;
  1)
    if disk=$(first_disk "${SLURM_TMPDIR:-}" "${TMPDIR:-}" /tmp /var/tmp); then
      set -- "$@" --data.stage_dir "$disk/magna-scale-$UID/stores"
    else
      echo "This node's temporary folders are all in memory, so the store is read where it is." >&2
    fi
    ;;
  *) set -- "$@" --data.stage_dir "$MAGNA_SCALE_STAGE" ;;
esac
exec magna-scale "$1" --trainer.enable_progress_bar false "${@:2}"
