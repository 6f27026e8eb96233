"""The part of a graph that can reach some nodes. On it alone, a network gives them their exact outputs."""

from dataclasses import replace

import numpy as np
from torch import nn

from magna_scale.inference.evaluation import Request
from magna_scale.sampling.drawing import random_state
from magna_scale.sampling.neighbor import NeighborSampler

EDGE_BYTES = 64  # while it is sampled


def within_receptive_field(request: Request, network: nn.Module) -> Request:
    """The same request on that part, whose first nodes are the wanted ones in their order.

    It stays as it is if the network's reach is unknown, or if the part has over half of all edges and so saves little,
    or might not fit in memory.
    """
    store = request.graph.store
    # Not inherited, since a subclass may look further.
    receptive_hops = vars(type(network)).get("receptive_hops")
    if receptive_hops is None or not 0 < len(request.nodes) < store.num_nodes:
        return request
    fan_outs = [-1] * receptive_hops(network) or [0]
    room = request.budget.host_bytes / 2
    row = store.row_bytes  # each edge may bring a node
    affordable = max(room / (EDGE_BYTES + row), (room - store.num_nodes * row) / EDGE_BYTES)
    most = max(int(min(len(store.col) // 2, affordable)), 1)
    sampler = NeighborSampler(fan_outs, subgraph_type="directional", max_edges=most)
    found = sampler.grow(store, request.nodes, random_state((0, 0), 0))
    if found.cut:
        return request
    part = request.graph.on(store.part(found.n_id, found.rowptr, found.col, found.edges), found.n_id)
    return replace(request, graph=part, nodes=np.arange(len(request.nodes)))
