"""How long a training step takes, as seconds of one usual core. It is reckoned, so that every machine chooses alike."""

import math
from typing import NamedTuple

import numpy as np

from magna_scale.graph.graph import Graph
from magna_scale.sampling.sampler import Sampler
from magna_scale.settings.keys import Settings, section_of

SAMPLE_ROWS = 4096
USUAL_NETWORK = {"hidden_channels": 64, "num_layers": 2, "heads": 4, "hops": 3}  # stands in for another class


class BatchSize(NamedTuple):
    nodes: int
    edges: int
    features: int
    filled: float  # how many of a node's features are not 0, on average
    edge_dim: int
    is_sampled: bool


def batch_size_of(graph: Graph, sampler: Sampler) -> BatchSize:
    """Of one batch of the training graph."""
    sampler.prepare(graph.store)
    nodes = graph.store.num_nodes
    edges = len(graph.store.col)
    if not sampler.constant:
        drawn = sampler.epoch(graph.store.scattered, graph.store.splits["train"], (0, 0))(0)
        nodes = len(drawn.n_id)
        edges = len(drawn.col)
    return BatchSize(nodes, edges, graph.num_inputs, filled_features(graph), graph.edge_dim or 0, not sampler.constant)


def filled_features(graph: Graph) -> float:
    store = graph.store
    nodes = store.visible_nodes().nonzero()[0]
    sample = nodes[:: math.ceil(len(nodes) / SAMPLE_ROWS)]
    entries = np.count_nonzero(store.dense.rows(sample))
    if store.sparse is not None:
        entries += store.sparse.rows(sample).nnz
    return entries / len(sample)


def step_seconds(batch: BatchSize, settings: Settings) -> float:
    """The factors are nanoseconds, fitted to the graphs of the benchmark."""
    network = section_of(settings, "model.network")
    if not network.keys() >= USUAL_NETWORK.keys():
        network = USUAL_NETWORK
    width = network["hidden_channels"]
    has_dense_layers = not (network.get("shallow") or network.get("linear"))
    a_node = 22 * width + 0.6 * width**2 * has_dense_layers
    an_edge = 0.27 * width * network["hops"] + 22 * network["heads"]
    if batch.edge_dim:
        an_edge += 100 + (60 + 2 * batch.edge_dim) * network["heads"]
    blocks = network["num_layers"] * (2e6 + batch.nodes * a_node + batch.edges * an_edge)

    derived = settings["data.positions"] + 24 * batch.edge_dim * settings["data.edge_counts"]
    as_dense = (batch.features + derived) * (3 + 0.1 * width)
    as_sparse = (batch.filled + derived) * (10 + 0.6 * width)
    inputs = batch.nodes * min(as_dense, as_sparse) + 15 * batch.features * width
    drawing = (batch.nodes * (200 + batch.filled) + 30 * batch.edges) * batch.is_sampled
    passes = settings["model.consistency_passes"] if settings["model.consistency_weight"] else 1
    return 1e-9 * (passes * (blocks + inputs) + drawing)


def positions_seconds(graph: Graph, width: int) -> float:
    return 1e-9 * width * (6 * len(graph.store.col) + 4 * width * graph.store.num_nodes)
