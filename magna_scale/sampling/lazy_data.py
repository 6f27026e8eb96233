"""A PyG ``Data`` whose ``edge_index`` is built when it is first read. MAGNA takes the sorted edges, and never does."""

from collections import UserDict
from functools import cached_property
from typing import Any, Self

from torch import Tensor
from torch_geometric.data import Data

from magna_scale.ops.adjacency import Adjacency


class LazyData(Data):
    @classmethod
    def over(cls, adjacency: Adjacency, fields: dict[str, Any]) -> Self:
        data = cls()
        # Every route to a field, be it an attribute, a key or a transform, ends at this mapping.
        data._store._mapping = _Fields(fields, adjacency=adjacency, edge_index=_UnbuiltEdges(adjacency))
        return data

    def to(self, device: Any, *keys: str, non_blocking: bool = False) -> Self:
        """Lightning moves every batch, even one that is on its device. That does not count as reading."""
        edges = getattr(self._store._mapping, "data", {}).get("edge_index")
        if not keys and isinstance(edges, _UnbuiltEdges) and edges.adjacency.col.device == device:
            keys = tuple(set(self.keys()) - {"edge_index"})
        return super().to(device, *keys, non_blocking=non_blocking)

    def to_dict(self) -> dict[str, Any]:
        return dict(super().to_dict())


class _UnbuiltEdges:
    def __init__(self, adjacency: Adjacency) -> None:
        self.adjacency = adjacency

    @cached_property  # the copies of a batch that is kept across epochs share it
    def edge_index(self) -> Tensor:
        return self.adjacency.edge_index()


class _Fields(UserDict):
    def __getitem__(self, key: str) -> Any:
        value = super().__getitem__(key)
        return value.edge_index if isinstance(value, _UnbuiltEdges) else value
