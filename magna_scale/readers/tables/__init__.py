"""Reading a graph from a nodes table and an edges table."""
