"""Exact inference over a whole graph, within a memory budget."""
