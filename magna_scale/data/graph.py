"""A store as a network sees it: features scaled, edges typed, all as tensors."""

import copy
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from magna_scale.adjacency import Adjacency
from magna_scale.data.communities import communities
from magna_scale.data.convert import DIRECTIONS, ROWS_PER_BLOCK
from magna_scale.data.encoding import Encoding
from magna_scale.data.store import Store
from magna_scale.native import csr
from magna_scale.native.jit import kernel
from magna_scale.native.memory import aligned_empty, prefetch

CACHED_NODES = 200_000  # up to here a head's state about fits the last cache, so the order of the nodes hardly matters
COMMUNITY_SIZE = 2048  # their rows of one head fit a core's own cache

T = TypeVar("T")


class Graph:
    def __init__(self, store: Store, encoding: Encoding | None = None) -> None:
        self.store, self.encoding = store, (encoding or Encoding()).for_store(store)
        self.task, self.label_input = self.encoding.task, self.encoding.label_input
        self.num_inputs = store.num_features + self.label_input * self.task.width
        self.directions = len(DIRECTIONS) if self.encoding.direction_as_relation else 1
        self.num_relations = self.encoding.num_relations
        self.scaling = self.encoding.scaling_of(store)
        # What the network never saw of a feature would be scaled out of all proportion, so it is rounded away again.
        self._rounds = store.feature_offset.any() and not self.encoding.has_offsets
        self.resident: Tensor | None = None  # all features, scaled, on a GPU
        self.kept_edges: dict[Hashable, Any] | None = None  # None keeps none
        self._degrees: Tensor | None = None

    def part(self, nodes: np.ndarray, rowptr: np.ndarray, col: np.ndarray, edges: np.ndarray) -> "Graph":
        """As ``Store.part``, with this graph's encoding."""
        part = copy.copy(self)
        part.store = self.store.part(nodes, rowptr, col, edges)
        part.release()
        vars(part).pop("locality", None)
        return part

    def targets(self, nodes: np.ndarray) -> Tensor:
        return torch.from_numpy(self.store.labels[nodes])

    def degrees(self, nodes: Tensor) -> Tensor:
        """As ``Adjacency.degrees``, on the device of ``nodes``. All are counted once, and kept there."""
        if self._degrees is None or self._degrees.device != nodes.device:
            counts = torch.from_numpy(csr.degrees(self.store.rowptr, self.store.col))
            self._degrees = (
                counts.pin_memory().to(nodes.device, non_blocking=True) if nodes.is_cuda else counts.to(nodes.device)
            )
        return self._degrees.index_select(0, nodes)

    @torch.inference_mode(False)
    def keep_features_on(self, device: torch.device) -> None:
        if self.resident is None or self.resident.device != device:
            self.resident = torch.empty(self.store.num_nodes, self.num_inputs, dtype=torch.float32, device=device)
            for start in range(0, self.store.num_nodes, ROWS_PER_BLOCK):
                rows = self.resident[start : start + ROWS_PER_BLOCK]
                rows.copy_(self.features(np.arange(start, start + len(rows))))

    def keep_edges(self) -> None:
        """From now on, ``edges_for`` builds each form of the edges once."""
        if self.kept_edges is None:
            self.kept_edges = {}

    def edges_for(self, use: Hashable, build: Callable[[], T]) -> T:
        kept = {} if self.kept_edges is None else self.kept_edges
        if use not in kept:
            kept[use] = build()
        return kept[use]

    def release(self) -> None:
        """Give up what is kept on a GPU."""
        self.resident = self.kept_edges = self._degrees = None

    def features_on(self, device: torch.device, nodes: np.ndarray) -> Tensor:
        if self.resident is None or self.resident.device != device:
            return self.features(nodes).to(device)
        return self.resident.index_select(0, torch.from_numpy(nodes).to(device))

    def features(self, nodes: np.ndarray) -> Tensor:
        """[len(nodes), num_inputs] float32: the features and, with ``label_input``, a training node's label.

        Not in torch, so that a prefetching thread starts no pool of torch's.
        """
        x = aligned_empty((len(nodes), self.num_inputs), np.float32)
        scaling = np.empty((2, 0), np.float32) if self.scaling is None else self.scaling
        features, rows = self.store.features, nodes.astype(np.int64, copy=False)
        if self._rounds:
            features, rows = features[rows] + self.store.feature_offset.astype(np.float32), np.arange(len(rows))
        _gather_rows(features, rows, scaling[0], scaling[1], x)
        own = x[:, : self.store.num_features]
        if self.encoding.feature_power != 1:
            np.copysign(np.abs(own) ** self.encoding.feature_power, own, out=own)
        if self.encoding.normalize_rows:
            sums = np.abs(own).sum(axis=1, keepdims=True)
            own /= np.where(sums > 0, sums, 1)
        if self.label_input:
            shown, labels = self.store.in_split("train", nodes), x[:, self.store.num_features :]
            labels[:] = 0
            labels[shown] = self.task.as_inputs(self.store.labels[nodes[shown]])
        return torch.from_numpy(x)

    def edge_type(self, edges: np.ndarray | slice = slice(None)) -> Tensor | None:
        """The relations of the store's edges at these positions."""
        types, direction = self.store.edge_type, self.store.direction if self.directions > 1 else None
        if types is None:
            return None if direction is None else torch.from_numpy(direction[edges].astype(np.int64))
        relations = types[edges].astype(np.int64)
        return torch.from_numpy(relations if direction is None else relations * self.directions + direction[edges])

    @cached_property
    def locality(self) -> tuple[np.ndarray, np.ndarray]:
        """An order of the nodes that keeps neighbors close: the node at each place, and the place of each node."""
        order = places = np.arange(self.store.num_nodes, dtype=np.int32)
        if self.store.num_nodes > CACHED_NODES:
            groups = communities(self.store, COMMUNITY_SIZE)
            order = csr.group_by(groups, int(groups.max()) + 1)[1].astype(np.int32)
            places[order] = places.copy()
        return order, places

    def adjacency(self, renumbered: bool = False, typed: bool = True) -> Adjacency:
        """The whole graph, in the store's order or in that of ``locality``. Each node's edges keep their order."""
        store, typed = self.store, typed and self.num_relations is not None
        if not renumbered or store.num_nodes <= CACHED_NODES:
            return Adjacency._from_csr(store.rowptr, store.col, np.arange(len(store.col)) if typed else None)
        rowptr, col = np.zeros_like(store.rowptr), np.empty_like(store.col)
        edge_id = np.empty(len(col) * typed, np.int64)
        csr.renumber(store.rowptr, store.col, *self.locality, rowptr, col, edge_id)
        return Adjacency._from_csr(rowptr, col, edge_id if typed else None)


@kernel()
def _gather_rows(features: np.ndarray, nodes: np.ndarray, mean: np.ndarray, std: np.ndarray, out: np.ndarray) -> None:
    """``(features[nodes] − mean) / std``, or the rows as they are if ``mean`` is empty."""
    width = features.shape[1]
    for i in range(len(nodes)):
        ahead = nodes[min(i + 8, len(nodes) - 1)] * width
        for offset in range(0, min(width + 15, 256), 16):
            prefetch(features, ahead + offset)
        row, into = features[nodes[i]], out[i]
        if len(mean):
            for column in range(width):
                into[column] = (row[column] - mean[column]) / std[column]
        else:
            for column in range(width):
                into[column] = row[column]
