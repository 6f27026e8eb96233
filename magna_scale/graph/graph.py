"""A store as a network sees it: features scaled, edges typed, all as tensors."""

import copy
from collections.abc import Callable, Hashable
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from magna_scale.errors import InputError, listing
from magna_scale.graph.communities import communities
from magna_scale.graph.convert import ROWS_PER_BLOCK
from magna_scale.graph.encoding import Encoding
from magna_scale.graph.inductive import training_store, validation_store
from magna_scale.graph.staging import staged
from magna_scale.graph.store import Store
from magna_scale.graph.topology import DIRECTIONS
from magna_scale.ops.adjacency import Adjacency
from magna_scale.ops.native import csr
from magna_scale.ops.native.jit import kernel
from magna_scale.ops.native.memory import aligned_empty, prefetch
from magna_scale.ops.sparse import as_tensor

if TYPE_CHECKING:
    from scipy.sparse import csr_array

CACHED_NODES = 200_000  # up to here a head's state about fits the last cache, so the order of the nodes hardly matters
COMMUNITY_SIZE = 2048  # their rows of one head fit a core's own cache

SPARSE_FLOATS = 8  # for an entry, with its column and its copies

T = TypeVar("T")


class Graph:
    """If it is ``inductive``, training does not see the held-out nodes. Such parts are copied to any ``stage_dir``."""

    def __init__(
        self, store: Store, encoding: Encoding | None = None, *, inductive: bool = False, stage_dir: Path | None = None
    ) -> None:
        self.inductive = inductive
        self.stage_dir = stage_dir
        self._parts: dict[str, Graph] = {}  # by split
        self.store = store
        self.encoding = (encoding or Encoding()).for_store(store)
        self.task = self.encoding.task
        self.label_input = self.encoding.label_input
        columns = self.encoding.sparse_columns
        self._sparse_columns = None if columns is None else np.array(columns)
        self.num_features = store.num_features if columns is None else store.num_dense + len(columns)
        self._added = len(store.node_types) + self.label_input * self.task.width
        self.num_inputs = self.num_features + self._added
        self.directions = len(DIRECTIONS) if self.encoding.direction_as_relation else 1
        self.num_relations = self.encoding.num_relations
        self.edge_dim = self.encoding.edge_dim
        self.scaling = self.encoding.scaling_of(store)
        # What the network never saw of a feature would be scaled out of all proportion, so it is rounded away again.
        self._rounds = store.feature_offset.any() and not self.encoding.has_offsets
        self.resident: Tensor | None = None  # all features, scaled, on a GPU
        self.kept_edges: dict[Hashable, Any] | None = None  # None keeps none
        self._degrees: Tensor | None = None

    def on(self, store: Store) -> "Graph":
        """A part of this graph, with this graph's encoding."""
        part = copy.copy(self)
        part.store = store
        part.inductive = False
        part.release()
        vars(part).pop("locality", None)
        return part

    def visible_to(self, split: str) -> "Graph":
        """The part of the graph that a split's nodes may see. It has its own numbers, and its own splits."""
        if not self.inductive or split == "test":
            return self
        if split not in self._parts:
            store = training_store(self.store) if split == "train" else validation_store(self.store)
            if store is self.store:
                return self
            self._parts[split] = self.on(store if self.stage_dir is None else staged(store, self.stage_dir))
        return self._parts[split]

    def split(self, name: str) -> np.ndarray:
        """A split's nodes, as ``visible_to`` numbers them. An empty split is refused."""
        if not len(self.store.splits[name]):
            raise InputError(
                f"{self.store.title} has no labelled node in its {name} split. Label more nodes, mark some as {name}, "
                "or, with a hashed split, change data.tables.valid_share, test_share or split_seed."
            )
        return self.visible_to(name).store.splits[name]

    def training_labels(self) -> np.ndarray:
        """The labels of the train split. Those that nothing can be learnt from are refused."""
        train = self.split("train")
        store = self.visible_to("train").store
        if store.unknown_classes:
            raise InputError(
                f"The model has no output for {listing(store.unknown_classes)}, which {store.title} holds. "
                "Train a new model on it."
            )
        labels = store.labels[train]
        self.task.check_learnable(labels, store.title)
        return labels

    @property
    def sizes(self) -> dict[str, int]:
        """The arguments that a network needs for this graph."""
        sizes = {
            "in_channels": self.num_inputs,
            "out_channels": self.task.width,
            "num_relations": self.num_relations,
            "edge_dim": self.edge_dim,
        }
        return {name: size for name, size in sizes.items() if size is not None}

    @property
    def row_floats(self) -> float:
        """How many floats' worth a node's input takes, on average."""
        sparse = self.store.sparse
        dense = self.store.num_dense + self._added
        return dense if sparse is None else SPARSE_FLOATS * (dense + len(sparse.col) / self.store.num_nodes)

    def labels(self, nodes: np.ndarray) -> Tensor:
        return torch.from_numpy(self.task.encode(self.store.labels[nodes]))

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
        self._parts = {}

    def features_on(self, device: torch.device, nodes: np.ndarray) -> Tensor:
        if self.resident is None or self.resident.device != device:
            return self.features(nodes).to(device)
        return self.resident.index_select(0, torch.from_numpy(np.array(nodes)).to(device))

    def features(self, nodes: np.ndarray) -> Tensor:
        """[len(nodes), num_inputs] float32: the features, the node's type, and with ``label_input`` a training label.

        It is a CSR tensor if the store has sparse features. Not made in torch, so that a prefetching thread starts no
        pool of torch's.
        """
        x = aligned_empty((len(nodes), self.store.num_dense + self._added), np.float32)
        scaling = np.empty((2, 0), np.float32) if self.scaling is None else self.scaling
        rows = np.array(nodes, np.int64)
        store = self.store if len(rows) and rows[-1] - rows[0] == len(rows) - 1 else self.store.scattered
        features = store.features
        store.request(features, rows)
        if self._rounds:
            features = features[rows] + store.feature_offset.astype(np.float32)
            rows = np.arange(len(rows))
        if features.dtype == np.float16:
            _gather_rows(features.view(np.uint16), _half_floats(), rows, scaling[0], scaling[1], x)
        else:
            _gather_rows(features, None, rows, scaling[0], scaling[1], x)
        own, added = np.split(x, [self.store.num_dense], axis=1)
        added[:] = 0
        if self.store.node_type is not None:
            widths = [each["num_dense"] for each in self.store.node_types]
            types = self.store.node_type[nodes]
            own *= types[:, None] == np.arange(len(widths)).repeat(widths)  # scaling has moved the other types' zeros
            added[np.arange(len(nodes)), types] = 1
        if self.label_input:
            shown = self.store.in_split("train", nodes)
            added[shown, -self.task.width :] = self.task.as_inputs(self.store.labels[nodes[shown]])
        if self.store.sparse is not None:
            return self._with_sparse(own, self.store.sparse.rows(np.asarray(nodes)), added)
        self._raise_to_power(own)
        if self.encoding.normalize_rows:
            sums = np.abs(own).sum(axis=1, keepdims=True)
            own /= np.where(sums > 0, sums, 1)
        return torch.from_numpy(x)

    def _raise_to_power(self, values: np.ndarray) -> None:
        if self.encoding.feature_power != 1:
            np.copysign(np.abs(values) ** self.encoding.feature_power, values, out=values)

    def _with_sparse(self, dense: np.ndarray, rows: "csr_array", added: np.ndarray) -> Tensor:
        from scipy.sparse import csr_array, hstack

        encoding = self.encoding
        columns = self._sparse_columns
        if encoding.standardize:
            blocks = np.cumsum(encoding.sparse_widths).searchsorted(rows.indices, "right")
            rows.data /= np.array(encoding.sparse_scaling, np.float32)[blocks]
        if columns is not None:
            places = columns.searchsorted(rows.indices).clip(max=len(columns) - 1)
            values = rows.data * (columns[places] == rows.indices)
            rows = csr_array((values, places, rows.indptr), (len(dense), len(columns)))
            rows.eliminate_zeros()
        rows = hstack([csr_array(dense), rows], format="csr") if dense.shape[1] else rows
        self._raise_to_power(rows.data)
        if encoding.normalize_rows:
            rows.data /= abs(rows).sum(axis=1).repeat(np.diff(rows.indptr))
        return as_tensor(hstack([rows, csr_array(added)], format="csr") if added.shape[1] else rows)

    def edge_type(self, edges: np.ndarray | slice = slice(None)) -> Tensor | None:
        """The relations of the store's edges at these positions."""
        store = self.store if isinstance(edges, slice) else self.store.scattered
        types = store.edge_type
        direction = store.direction if self.directions > 1 else None
        for array in (types, direction):
            if array is not None and not isinstance(edges, slice):
                store.request(array, edges)
        if types is None:
            return None if direction is None else torch.from_numpy(direction[edges].astype(np.int64))
        relations = types[edges].astype(np.int64)
        return torch.from_numpy(relations if direction is None else relations * self.directions + direction[edges])

    def edge_attr(self, edges: np.ndarray | slice = slice(None)) -> Tensor | None:
        """The features of the store's edges at these positions, scaled."""
        store = self.store if isinstance(edges, slice) else self.store.scattered
        if self.edge_dim is None or store.edge_attr is None:
            return None
        if isinstance(edges, slice):
            rows = store.edge_attr[edges].copy()
        else:
            store.request(store.edge_attr, edges)
            rows = store.edge_attr.take(edges, axis=0)
        if self.encoding.edge_scaling is not None:
            mean, std = np.array(self.encoding.edge_scaling, np.float32)
            rows -= mean
            rows /= std
        return torch.from_numpy(rows)

    @cached_property
    def locality(self) -> tuple[np.ndarray, np.ndarray]:
        """An order of the nodes that keeps neighbors close: the node at each place, and the place of each node."""
        order = places = np.arange(self.store.num_nodes, dtype=np.int32)
        if self.store.num_nodes > CACHED_NODES:
            groups = communities(self.store, COMMUNITY_SIZE)
            order = csr.group_by(groups, int(groups.max()) + 1, np.int32)[1]
            places[order] = places.copy()
        return order, places

    def adjacency(self, renumbered: bool = False, typed: bool = True) -> Adjacency:
        """The whole graph, in the store's order or in that of ``locality``. Each node's edges keep their order."""
        store = self.store
        typed = typed and (self.num_relations or self.edge_dim) is not None
        if not renumbered or store.num_nodes <= CACHED_NODES:
            edge_id = np.arange(len(store.col)) if typed else None
            return Adjacency._from_csr(store.rowptr.copy(), store.col.copy(), edge_id)  # torch wants writable arrays
        rowptr = np.zeros_like(store.rowptr)
        col = np.empty_like(store.col)
        edge_id = np.empty(len(col) * typed, np.int64)
        csr.renumber(store.rowptr, store.col, *self.locality, rowptr, col, edge_id)
        return Adjacency._from_csr(rowptr, col, edge_id if typed else None)


@cache
def _half_floats() -> np.ndarray:
    """The value of each float16, by its bits. Numba has no such type."""
    return np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)


@kernel()
def _gather_rows(
    features: np.ndarray,
    values: np.ndarray | None,
    nodes: np.ndarray,
    mean: np.ndarray,
    std: np.ndarray,
    out: np.ndarray,
) -> None:
    """``(features[nodes] − mean) / std``, or the rows as they are if ``mean`` is empty. ``values`` decodes them."""
    width = features.shape[1]
    for i in range(len(nodes)):
        ahead = nodes[min(i + 8, len(nodes) - 1)] * width
        for offset in range(0, min(width + 15, 256), 16):
            prefetch(features, ahead + offset)
        row = features[nodes[i]]
        into = out[i]
        for column in range(width):
            into[column] = row[column] if values is None else values[row[column]]
        for column in range(len(mean)):
            into[column] = (into[column] - mean[column]) / std[column]
