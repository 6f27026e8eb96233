"""From the tensors of one PyG ``Data`` to a reader's graph."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from magna_scale.columns.offsets import less_offsets, offsets_of
from magna_scale.errors import InputError
from magna_scale.graph.convert import is_labelled
from magna_scale.graph.node_types import NodeSet
from magna_scale.graph.schema import MOST_NAMES
from magna_scale.graph.scratch import Scratch
from magna_scale.graph.source import SPLITS, RawGraph
from magna_scale.graph.sparse_features import SparseBlock
from magna_scale.ops.adjacency import check_edges, check_indices
from magna_scale.readers.pyg_splits import SPLIT_OF_FIELD, read_splits, split_fields
from magna_scale.readers.tables.options import Tables

if TYPE_CHECKING:
    from torch_geometric.data import Data

EDGE_FIELDS = "edge_attr", "edge_weight"
FIELDS = "x", "y", "edge_index", "edge_type", "node_type", *EDGE_FIELDS, *SPLIT_OF_FIELD


def _without_fillers(y: Tensor, node_type: Tensor | None, tables: Tables) -> Tensor:
    """In float64, with NaN for the values that mean no label.

    ``to_homogeneous()`` fills a y of whole numbers with −1, and one of booleans with false, for the types that lack it.
    """
    filler = 0 if y.dtype == torch.bool else -1
    y = y.to(torch.float64, copy=True)
    if node_type is not None and node_type.shape == y.shape[:1] and y.numel():
        is_filler = (y == filler).reshape(len(y), -1).all(dim=1)
        labelled_types = node_type[~is_filler].unique()
        if len(labelled_types):
            y[~torch.isin(node_type, labelled_types)] = torch.nan
    for value in tables.unlabelled or ():
        try:
            number = float(str(value))
        except ValueError as error:
            raise InputError(f"data.tables.unlabelled names {value!r}, and y holds numbers; name one.") from error
        y[y.float() == number] = torch.nan
    return y


def _labels(y: Tensor, fewest_classes: int) -> Tensor:
    y = y.squeeze(-1) if y.dim() == 2 else y
    if not y.nan_to_num(-1).frac().eq(0).all():
        raise InputError(
            "y holds fractions; pass class numbers, and -1 for a node without a label, or set data.task to regression."
        )
    y = y.nan_to_num(-1).long().clamp(min=-1)
    classes = int(y.numpy().max(initial=-1)) + 1
    if classes and not fewest_classes <= classes <= MOST_NAMES:
        raise InputError(
            f"The highest class in y is {classes - 1}; number 2 to {MOST_NAMES:,} classes from 0, or leave y out."
        )
    used = y[y >= 0].unique()
    if fewest_classes and len(used) == 1:
        raise InputError(
            f"y holds only one class, {int(used)}, since a negative y is no label. Number the classes from 0, "
            "as with (y > 0).long() for labels of -1 and +1."
        )
    return y


def _columns(y: Tensor, task: str) -> Tensor:
    """Targets with a column each. Among labels, a negative one is unknown too."""
    y = y[:, None] if y.dim() == 1 else y
    if task == "multilabel":
        return y.masked_fill(y < 0, torch.nan).float()
    return y if y.dim() == 2 and offsets_of(y.numpy()).any() else y.float()


def edge_fields(data: "Data") -> list[str]:
    return [name for name in EDGE_FIELDS if data.get(name) is not None]


def plain(name: str, value: object) -> Tensor:
    """Dense unless it is x, on the CPU, and of a type that NumPy and all of torch's functions take."""
    if not isinstance(value, Tensor):
        raise InputError(f"{name} is a {type(value).__name__}; pass a tensor, as from torch.as_tensor.")
    if value.is_complex() or value.is_quantized or value.is_nested or value.is_meta:
        raise InputError(f"{name} is no plain tensor of real numbers; convert it to one.")
    if name == "edge_index" and value.layout != torch.strided:
        raise InputError("edge_index is a sparse matrix; convert it with torch_geometric.utils.to_edge_index.")
    tensor: Tensor = getattr(value, "as_tensor", lambda: value)().detach().cpu()  # EdgeIndex has that
    tensor = tensor if name == "x" else tensor.to_dense()
    if tensor.is_floating_point():
        return tensor if tensor.dtype == torch.float64 else tensor.float()
    return tensor.long() if tensor.dtype in (torch.uint16, torch.uint32, torch.uint64) else tensor


def unused_fields(data: "Data", edge_features: bool) -> list[str]:
    used = {*FIELDS} - {"node_type", *(() if edge_features else EDGE_FIELDS)}
    return sorted(name for name, value in data.to_dict().items() if name not in used and hasattr(value, "shape"))


def edge_features_of(data: "Data") -> tuple[np.ndarray | None, np.ndarray | None]:
    """The features in float32, and their offsets."""
    num_edges = data.edge_index.size(1)
    attributes = []
    for name in edge_fields(data):
        values = plain(name, data[name])
        if values.dim() not in (1, 2) or len(values) != num_edges:
            raise InputError(
                f"{name} has shape {list(values.shape)}, and edge_index has {num_edges:,} edges. Pass a number or a "
                f"row for each edge, as to_undirected(edge_index, {name}) keeps them, or leave {name} out."
            )
        if values.shape[1:] != (0,):
            attributes.append(values if values.dtype == torch.float32 else values.double())
    if not attributes:
        return None, None
    features = torch.column_stack(attributes).numpy()
    return (features, None) if features.dtype == np.float32 else less_offsets(features, slice(None))


def _features(x: Tensor, sparse_widths: Sequence[int] | None, train: np.ndarray) -> NodeSet:
    """The last columns become sparse blocks of those widths. With None, they all do if ``x`` is sparse."""
    sparse: list = []
    widths = sparse_widths
    if widths is None:
        widths = () if x.layout == torch.strided else (x.size(1),)
    if 0 < sum(widths) <= x.size(1):
        from scipy.sparse import csr_array

        entries = x.to_sparse_coo().coalesce()
        stop = x.size(1) - sum(widths)
        if entries.dense_dim():
            entries = entries.to_dense().to_sparse_coo()
        matrix = csr_array((entries.values().double().numpy(), tuple(entries.indices().numpy())), x.shape)
        x = torch.from_numpy(matrix[:, :stop].toarray())
        for first, last in pairwise(accumulate(widths, initial=stop)):
            sparse.append(SparseBlock.from_blocks([matrix[:, first:last]], last - first, Scratch()))
    dense = x.to_dense().numpy()
    offsets = None
    if dense.dtype != np.float32:
        dense, offsets = less_offsets(dense, train if len(train) > 1 else slice(None))
    return NodeSet(dense, tuple(sparse), offsets)


def convert(
    data: "Data",
    task: str,
    edge_features: bool,
    sparse_widths: Sequence[int] | None,
    tables: Tables,
    labelled: bool = True,
    fewest_classes: int = 2,
    width: int = 1,
    may_be_empty: bool = False,
) -> RawGraph:
    from torch_geometric.data import Data
    from torch_geometric.utils import is_undirected

    if not isinstance(data, Data) or data.edge_index is None:
        raise InputError("The graph must be one PyG Data with an edge_index, or a HeteroData; pass such a graph.")
    wanted = ["x", "edge_index", "edge_type", *(["y"] if labelled else [])]
    fields = {name: plain(name, data[name]) for name in wanted if data.get(name) is not None}
    if "y" in fields:
        # A whole type may truly be false, so that counts only in a graph that to_homogeneous() has marked as its own.
        may_be_filled = fields["y"].dtype != torch.bool or hasattr(data, "_node_type_names")
        node_type = data.get("node_type") if may_be_filled else None
        fields["y"] = _without_fillers(fields["y"], node_type.cpu() if isinstance(node_type, Tensor) else None, tables)
    count = len(fields["x"]) if "x" in fields else data.num_nodes or 0
    classes = task == "multiclass"
    if "y" not in fields:
        y = torch.full([count], -1) if classes else torch.full([count, width], torch.nan)
    elif classes and fields["y"].dim() == 2 and fields["y"].size(1) > 1:
        raise InputError(
            f"y has shape {list(fields['y'].shape)}; pass one class for each node, or set data.task to multilabel or "
            "regression."
        )
    else:
        y = _labels(fields["y"], fewest_classes) if classes else _columns(fields["y"], task)
    x = fields.get("x", torch.empty(len(y), 0))
    if x.dim() != 2 or y.dim() != 2 - classes or len(y) != len(x) or not (len(x) or may_be_empty):
        raise InputError(
            f"x has shape {list(x.shape)} and y {list(y.shape)}; pass [N, F] and one target for each node."
        )
    splits = read_splits(data, is_labelled(y.numpy()), tables)
    features, sparse, offsets = _features(x, sparse_widths, splits["train"])
    edges = fields["edge_index"]
    types = fields.get("edge_type")
    check_edges(edges, len(x))
    if types is not None:
        if types.shape != (edges.size(1),):
            raise InputError(f"edge_type has shape {list(types.shape)}; pass one type for each edge.")
        check_indices("edge_type", types, MOST_NAMES, "relation")
    edge_attr, edge_offsets = edge_features_of(data) if edge_features else (None, None)
    origins = {split: f"The {split} split" for split in SPLITS} | {
        SPLIT_OF_FIELD[name]: name for name in split_fields(data)
    }
    return RawGraph(
        task=task,
        edge_attr=edge_attr,
        edge_offsets=edge_offsets,
        features=features,
        sparse=list(sparse),
        offsets=offsets,
        labels=y.numpy(),
        edges=edges.long().numpy().T,
        splits=splits,
        num_classes=int(y.numpy().max(initial=-1)) + 1 if classes else y.size(1),
        directed=not is_undirected(
            edges.long(), [torch.as_tensor(each) for each in (types, edge_attr) if each is not None], len(x)
        ),
        origin={"features": "x", "labels": "y", "edges": "edge_index", "edge_attr": "edge_attr", **origins},
        edge_types=None if types is None else types.long().numpy(),
        num_edge_types=0 if types is None else int(types.numpy().max(initial=0)) + 1,
        own=True,
    )
