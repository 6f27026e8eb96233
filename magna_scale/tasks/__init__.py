"""One file for each kind of label: how it is stored, its loss, its metrics and its answers."""
