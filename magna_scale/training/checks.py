"""What NodeModel needs of its data and its network, refused in plain words."""

import warnings
from typing import Any

from torch import Tensor, nn

from magna_scale.errors import InputError
from magna_scale.graph.encoding import Encoding
from magna_scale.graph.graph import Graph
from magna_scale.inference.exact.in_memory import choose_route, is_plain_magna
from magna_scale.training.datamodule import GraphDataModule


def check_validation(network: nn.Module, data: GraphDataModule, monitor: str, world_size: int) -> None:
    """Refuse a score or a memory budget that validation cannot meet now, and not after hours of training."""
    nodes = data.graph.split("valid")
    graph = data.graph.visible_to("valid")
    graph.task.check_monitor(monitor, graph.store.labels[nodes], graph.store.title)
    if is_plain_magna(network) and data.evaluates_exactly():
        choose_route(network, graph, len(nodes), data.chunk_size, data.budget(), world_size)


def graph_of(loader: Any) -> Graph | None:
    """That of a loader which was taken from a GraphDataModule."""
    graph = getattr(getattr(loader, "request", loader), "graph", None)
    return graph if isinstance(graph, Graph) else None


def check_loaders(loaders: Any, trained: Encoding | None) -> None:
    """A data module follows the classifier's encoding. A loader that was taken from one beforehand could not."""
    for graph in filter(None, map(graph_of, loaders if isinstance(loaders, list) else [loaders])):
        own = graph.encoding
        if (
            trained is not None
            and trained.fitted
            and (own.schema, own.sparse_columns) != (trained.schema, trained.sparse_columns)
        ):
            raise InputError(
                "This loader numbers the graph otherwise than training did. Pass the GraphDataModule itself, which "
                "then follows the classifier."
            )


def check_batch(batch: Any) -> None:
    """A PyG ``Batch`` has a ``batch_size`` too, but it counts graphs."""
    if not hasattr(batch, "n_id"):
        raise InputError(
            "NodeModel takes batches with n_id, whose first batch_size nodes are the seeds. "
            "Use GraphDataModule, or a loader like PyG's NeighborLoader."
        )


def check_logits(logits: Any, rows: int, classes: int | None) -> None:
    """``classes`` is None where the data does not say."""
    if not isinstance(logits, Tensor) or logits.dim() != 2 or len(logits) < rows or logits.size(1) < (classes or 1):
        found = (
            f"a tensor of shape {list(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
        )
        raise InputError(
            f"The network returned {found}; make it return one tensor, with a row for each node and a column for each "
            f"of the {f'{classes} ' if classes else ''}classes."
        )
    if classes and logits.size(1) > classes:
        warnings.warn(
            f"The network returns {logits.size(1)} columns for {classes} classes, so only the first {classes} are "
            "scored. Check its last layer.",
            stacklevel=1,
        )


def check_same_graph(graph: Graph, trained: Encoding | None) -> None:
    """``magna-scale fit`` refuses to resume on other data. With a Trainer of one's own, that may be meant."""
    if trained is not None and trained.fingerprint not in (None, graph.store.fingerprint):
        doubts = "".join(f"; {doubt}" for doubt in graph.store.warnings)
        warnings.warn(f"Training continues on other data than the checkpoint was trained on{doubts}.", stacklevel=2)
