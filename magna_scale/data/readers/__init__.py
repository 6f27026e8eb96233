"""One reader for each source of graphs. ``data.datasets.find_source`` chooses among them."""
