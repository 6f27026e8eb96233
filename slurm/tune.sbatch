#!/bin/bash
# One search, with a worker for each array index:
#   sbatch slurm/tune.sbatch OUT_DIR --config arxiv/cluster --trials 60 [overrides]
# The last worker to finish writes OUT_DIR/best.yaml and OUT_DIR/report.md.
#SBATCH --job-name=magna-tune
#SBATCH --array=1-4
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --mem=16G
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append
source "${MAGNA_SCALE_SLURM:-slurm}/common.sh" || exit
[[ ${1:--} != -* ]] || { echo "Give the output folder first, as in: runs/tuning --config arxiv/cluster" >&2; exit 2; }
launch tune "${@:2}" --out "$1"
