"""One reader for each source of graphs. ``datasets.find_source`` chooses among them."""
