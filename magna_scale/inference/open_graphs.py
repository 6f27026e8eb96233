"""The graphs that a Predictor has opened, so that a second call finds them ready."""

import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor

from magna_scale.errors import InputError
from magna_scale.graph.encoding import Encoding
from magna_scale.graph.graph import Graph
from magna_scale.graph.ids import NodeIds
from magna_scale.graph.source import file_signature
from magna_scale.graph.store import MANIFEST, Store
from magna_scale.inference.provenance import data_warnings
from magna_scale.readers.pyg import DataSource, encoded_like
from magna_scale.readers.pyg_fields import FIELDS
from magna_scale.settings.data import DataSettings

log = logging.getLogger(__name__)

FAR_FROM_TRAINING = 4  # as a mean that is two deviations off in every column


class Opened(NamedTuple):
    graph: Graph
    ids: NodeIds
    state: object  # of the source when it was read


class OpenGraphs:
    """It keeps every dataset, since those are mapped files, and the latest ``Data``."""

    def __init__(self, settings: dict[str, Any], encoding: Encoding, labelled: bool) -> None:
        self.settings, self.encoding, self.labelled = settings, encoding, labelled
        self._opened: dict[str | None, Opened] = {}

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        """A copy opens its graphs again."""
        return OpenGraphs, (self.settings, self.encoding, self.labelled)

    def get(self, graph: Any) -> Opened:
        if isinstance(graph, list | tuple):
            raise InputError("predict takes the graph first; pass the nodes as nodes=[...].")
        if graph is None and "dataset" not in self.settings:
            raise InputError("The checkpoint does not name its training graph; pass a graph to predict.")
        if graph is None or isinstance(graph, str | os.PathLike):
            inputs = {name: getattr(self.encoding, name) for name in ("use_features", "label_input")}
            dataset: dict[str, Any] = {} if graph is None else {"dataset": _name_of(graph)}
            if dataset.get("dataset") not in (None, self.settings.get("dataset")):  # its values may not fit float16
                dataset["feature_dtype"] = "float32"
                if Path(dataset["dataset"]).is_dir():
                    dataset["feature_file"] = None
            data = DataSettings(**self.settings | inputs | dataset)
            data.trained_encoding = self.encoding
            if isinstance(data.source, Path):
                state = file_signature([data.source / MANIFEST])
            else:
                data.source.download()
                state = data.source.signature()
            return self._cached(data.dataset, state, lambda: data.graph)
        stores = getattr(graph, "stores", [])
        fields = [
            (store._key, store.get("num_nodes"), [_digest(store.get(name)) for name in FIELDS]) for store in stores
        ]
        return self._cached(None, fields, lambda: self._convert(graph))

    def _cached(self, key: str | None, state: object, open_graph: Callable[[], Graph]) -> Opened:
        if key not in self._opened or self._opened[key].state != state:
            self._opened.pop(key, None)
            graph = open_graph()
            if graph.store.feature_file and graph.store.fingerprint != self.encoding.fingerprint:
                log.warning("Warning: with %s as it now is, this is not the training graph.", graph.store.feature_file)
            for warning in data_warnings(graph):
                log.warning("Warning: %s.", warning)
            self._opened[key] = Opened(graph, NodeIds(graph.store), state)
        return self._opened[key]

    def _convert(self, data: Any) -> Graph:
        raw = encoded_like(data, self.encoding, self.settings["tables"], self.labelled)
        # A network that was trained on the user's own loader saw its edges as they were given.
        store = Store.in_memory(DataSource.name, raw, self.encoding.symmetrize and self.encoding.fitted)
        if self.encoding.finds_scaled(store, least_distance=FAR_FROM_TRAINING):
            raise InputError("x looks scaled already, and would be scaled again; pass the raw features.")
        if self.encoding.finds_scaled(store):  # raw features may well have drifted that far
            log.warning("Warning: x is taken to be raw, although it has about mean 0 and deviation 1.")
        return Graph(store, self.encoding)


def _name_of(graph: str | os.PathLike) -> str:
    """A path is a folder, even if it has a dataset's name."""
    return graph if isinstance(graph, str) else str(Path(graph).expanduser().absolute())


def _digest(value: object) -> object:
    """Equal only for equal contents. Torch's count of a tensor's changes misses those through NumPy or ``.data``."""
    if value is None:
        return None
    if not isinstance(value, Tensor) or value.is_quantized or value.is_nested or value.is_meta:
        return object()  # it is read every time
    tensor = getattr(value, "as_tensor", lambda: value)().detach()  # EdgeIndex has that
    if tensor.layout != torch.strided:
        entries = tensor.to_sparse_coo().coalesce()
        return tensor.shape, _digest(entries.indices()), _digest(entries.values())
    flat = tensor.cpu().reshape(-1)
    if flat.stride(0) != 1:
        flat = flat.clone(memory_format=torch.contiguous_format)
    content = flat.view(torch.uint8).numpy()
    return tensor.shape, tensor.dtype, xxhash.xxh3_128_digest(content.data)
