"""The processes of one job: their ranks, signals, lock, GPUs and SLURM's view of them."""
