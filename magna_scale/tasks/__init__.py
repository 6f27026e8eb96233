"""One file for each kind of target: how it is stored, its loss, its metrics and its answers."""
