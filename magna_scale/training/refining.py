"""Correct & Smooth as the last part of an exact evaluation. It needs all nodes at once, so rank 0 does it."""

import logging
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from magna_scale.errors import InputError
from magna_scale.inference.propagation import CorrectAndSmooth, check_room
from magna_scale.runs.ranks import Ranks
from magna_scale.training.datamodule import WholeGraph

log = logging.getLogger(__name__)


class Refining:
    def __init__(self, method: CorrectAndSmooth, ranks: Ranks, device: torch.device, backend: str) -> None:
        self.method, self.ranks, self.device, self.backend = method, ranks, device, backend

    def __call__(
        self, whole: WholeGraph, infer: Callable[[np.ndarray], tuple[np.ndarray, Tensor]]
    ) -> tuple[np.ndarray, Tensor]:
        """All wanted nodes and their log-probabilities on rank 0, and none elsewhere."""
        graph, store = whole.graph, whole.graph.store
        if not len(store.splits["train"]):
            raise InputError(
                f"Correct & Smooth spreads the training labels, and {store.title} has none; "
                "set correct_and_smooth.enabled to false."
            )
        check_room(graph, whole.budget, self.device)
        nodes, logits = infer(np.arange(store.num_nodes))
        shares = self.ranks.gather((nodes, logits.cpu().float().softmax(1)))
        del logits
        if not shares:
            return whole.nodes[:0], torch.empty(0, store.num_classes)
        log.info("Correct & Smooth")
        row_of, rows = graph.locality[1], torch.empty(store.num_nodes, store.num_classes)
        while shares:
            nodes = shares[-1][0]
            rows[row_of[nodes]] = shares.pop()[1]
        scores = self.method(graph, rows, self.device, self.backend)[row_of[whole.nodes]]
        return whole.nodes, scores.clamp_(min=torch.finfo(scores.dtype).tiny).log_()
