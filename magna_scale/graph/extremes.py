"""Finding the feature to blame when a network gives NaN or infinity."""

import numpy as np

from magna_scale.errors import InputError
from magna_scale.graph.convert import ROWS_PER_BLOCK
from magna_scale.graph.graph import Graph
from magna_scale.graph.schema import feature_title
from magna_scale.ops.sparse import as_matrix

LARGEST_INPUT = 6e4  # about all that float16 holds


def not_finite(graph: Graph) -> InputError:
    return InputError(
        extreme_feature(graph) or "The network gives NaN or infinity. Use an earlier checkpoint, or a wider precision."
    )


def extreme_feature(graph: Graph) -> str | None:
    """A message about the largest of the network's inputs, if it is large enough to overflow."""
    store = graph.store
    largest = LARGEST_INPUT
    place = None
    for start in range(0, store.num_nodes if store.num_dense else 0, ROWS_PER_BLOCK):
        nodes = np.arange(start, min(start + ROWS_PER_BLOCK, store.num_nodes))
        x = graph.features(nodes)
        x = x if graph.scaler is None else graph.scaler.nodes(x)
        sizes = np.abs(
            as_matrix(x)[:, : store.num_dense].toarray() if graph.is_sparse else x.numpy()[:, : store.num_dense]
        )
        row, column = np.unravel_index(sizes.argmax(), sizes.shape)
        if sizes[row, column] > largest:
            largest = sizes[row, column]
            place = (start + row, column)
    if place is None:
        return None
    title = feature_title(store.schema, int(place[1]))
    name = f"column {title}" if title else f"feature {place[1]}"
    value = store.dense.rows(np.array(place[:1]), store.feature_offset)[0, place[1]]
    node = store.ids(slice(place[0], place[0] + 1)).item()
    remedy = "Correct that value" + ("" if graph.encoding.standardize else ", or set data.standardize to true")
    return (
        f"The network gives NaN or infinity, most likely because {name} of {store.title} holds {value:.3g} for node "
        f"{node!r}. {remedy}."
    )
