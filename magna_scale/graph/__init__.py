"""The store of a graph, how it is built and partitioned, and how a network sees it."""
