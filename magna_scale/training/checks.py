"""What NodeClassifier needs of its data and its network, refused in plain words."""

import warnings
from typing import Any

import numpy as np
from torch import Tensor, nn

from magna_scale.errors import InputError
from magna_scale.inference.exact import choose_allocator, is_plain_magna
from magna_scale.training.datamodule import GraphDataModule, WholeGraph


def check_validation(network: nn.Module, data: GraphDataModule, monitor: str, world_size: int) -> None:
    """Refuse a score or a memory budget that validation cannot meet now, and not after hours of training."""
    store, nodes = data.graph.store, data.split("valid")
    if monitor == "roc_auc" and not (occurring := len(np.unique(store.labels[nodes]))) == store.num_classes == 2:
        raise InputError(
            f"ROC-AUC needs two classes, both among the validation nodes, and {store.title} has "
            f"{store.num_classes}, with {occurring} there. Set model.monitor to accuracy or macro_f1."
        )
    if (
        is_plain_magna(network)
        and data.evaluation == "exact"
        and isinstance(whole := data.val_dataloader(), WholeGraph)
    ):
        choose_allocator(network, whole.graph, len(nodes), whole.chunk_size, whole.budget, world_size)


def check_batch(batch: Any) -> None:
    """A PyG ``Batch`` has a ``batch_size`` too, but it counts graphs."""
    if not hasattr(batch, "n_id"):
        raise InputError(
            "NodeClassifier takes batches with n_id, whose first batch_size nodes are the targets. "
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
