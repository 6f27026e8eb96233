"""What a run is made of and leaves behind: its settings, directory, checkpoints and result files."""
