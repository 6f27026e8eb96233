"""Fitting the inputs that follow from the edges, on the training graph and within the memory budget."""

import logging
from dataclasses import replace

from magna_scale.graph.counts import fit_bins, fit_counts
from magna_scale.graph.encoding import Encoding
from magna_scale.graph.graph import Graph
from magna_scale.graph.positions import fit_positions, positions_bytes

log = logging.getLogger(__name__)

BINNING_BYTES = 24  # a node
MEMORY_SHARE = 1 / 8  # exact evaluation needs the rest


def with_derived_inputs(graph: Graph, memory: float) -> Encoding:
    """The graph's encoding, with those that it asks for and that fit."""
    encoding = graph.encoding
    training = graph.visible_to("train")
    nodes = graph.store.num_nodes
    if encoding.edge_counts and _fits("Edge counts", BINNING_BYTES * nodes, memory):
        bins = fit_bins(training)
        if _fits("Edge counts", 4 * bins.width * nodes, memory):
            encoding = replace(encoding, counting=fit_counts(training, bins))
    width = encoding.positions if len(training.store.col) else 0
    if width and _fits("Positions", positions_bytes(graph.store, width), memory):
        encoding = replace(encoding, node_positions=fit_positions(training.store, training.node_keys(), width))
    return encoding


def _fits(title: str, needed: float, memory: float) -> bool:
    if needed > MEMORY_SHARE * memory:
        log.warning("%s are left out, as they need a data.memory_gb of %.3g.", title, needed / MEMORY_SHARE / 1e9)
    return needed <= MEMORY_SHARE * memory
