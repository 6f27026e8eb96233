"""From finished runs to the report of their seeds, and to a ranking of their configs."""
