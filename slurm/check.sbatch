#!/bin/bash
# Check a new cluster in about two minutes, with no download:
#   sbatch slurm/check.sbatch [overrides]
# Every rank reports its device and compares the fused kernels with the reference. Then the job trains,
# saves, resumes and tests.
#SBATCH --job-name=magna-check
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --gpus-per-node=2
#SBATCH --cpus-per-task=4
#SBATCH --mem=16G
#SBATCH --time=00:10:00
source "${MAGNA_SCALE_SLURM:-slurm}/common.sh" || exit
run=runs/check-$SLURM_JOB_ID
export PYTHONPATH=$scripts${PYTHONPATH:+:$PYTHONPATH}
train "$run" --auto false "$@" --trainer.max_epochs 1 --trainer.callbacks+=cluster_check.KernelCheck
train_and_test "$run" --auto false "$@" --trainer.max_epochs 2 --trainer.callbacks+=cluster_check.ResumeCheck
echo "The cluster check passed."
