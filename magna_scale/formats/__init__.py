"""The files that a run leaves behind: its directory, checkpoints and results."""
