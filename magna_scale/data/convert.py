"""Checking a reader's graph and turning it into the arrays of a store, a block at a time."""

from collections.abc import Iterator

import numpy as np
import torch

from magna_scale.data import paging
from magna_scale.data.array_writer import ArrayWriter
from magna_scale.data.external_sort import fits_in_memory
from magna_scale.data.schema import NodeType, feature_title
from magna_scale.data.scratch import Scratch
from magna_scale.data.source import SPLITS, RawGraph, check_range, numbered_blocks
from magna_scale.data.sparse_features import write_sparse
from magna_scale.data.topology import Topology
from magna_scale.errors import InputError
from magna_scale.tasks.scores import TASKS

FLOAT_DTYPES = ("float32", "float16")
ROWS_PER_BLOCK = 1 << 16
COARSEST_SHARE = 0.01  # of a feature's range, by which float16 may be off


def disk_bytes(graph: RawGraph, symmetrize: bool, feature_dtype: str, scratch: Scratch) -> int:
    """The most that a conversion takes. Edges are sorted before the features are written, in the same space."""
    topology, (num_nodes, width) = Topology(graph, symmetrize, scratch), graph.features.shape
    sorting = topology.most_edges * topology.record.itemsize
    sorting *= not fits_in_memory(sorting, scratch)
    bulk = topology.most_edges * topology.edge_bytes + num_nodes * width * np.dtype(feature_dtype).itemsize
    targets = 8 if graph.task == "multiclass" else 4 * graph.num_classes
    return (
        max(sorting, bulk)
        + (8 + targets + 8 * bool(graph.sparse)) * num_nodes
        + sum(8 * block.nnz for block in graph.sparse)
        + sum(each.nbytes for each in (graph.ids | graph.splits).values())
    )


def convert(
    graph: RawGraph, symmetrize: bool, feature_dtype: str, scratch: Scratch, out: ArrayWriter
) -> dict[str, np.ndarray]:
    """A graph that contradicts itself is refused, naming the file and an example."""
    topology = Topology(graph, symmetrize, scratch)
    for block in _labels(graph, scratch):
        out.append("labels", block.astype(TASKS[graph.task].dtype))
    for name, array in (_splits(graph, out.array("labels")) | graph.ids).items():
        out.append(name, array)
    topology.write(out)
    blocks = _features(graph, scratch)
    for block in _halved(graph, blocks) if feature_dtype == "float16" else blocks:
        out.append("features", block)
    if graph.sparse:
        write_sparse(graph, out.array("train"), out)
    for name, optional in {"feature_offset": graph.offsets, "node_type": graph.node_type, "later": graph.later}.items():
        if optional is not None:
            out.append(name, optional)
    write_statistics(graph.node_types, out)
    return {name: out.array(name) for name in out.names}


def _labels(graph: RawGraph, scratch: Scratch) -> Iterator[np.ndarray]:
    for first, block in numbered_blocks(graph.labels, scratch, "Reading labels"):
        if block.ndim == 1:
            check_range(graph, "labels", "class", np.where(block == -1, 0, block), max(graph.num_classes, 1), first)
        else:
            two = graph.task == "multilabel"
            for row, column in np.argwhere(~np.isnan(block) & (block != 0) & (block != 1) if two else np.isinf(block))[
                :1
            ]:
                problem = "not 0 or 1, which needs data.task regression" if two else "not finite"
                raise graph.refusal("labels", f"row {first + row + 1} holds {block[row, column]:g}, {problem}")
        yield block


def is_labelled(labels: np.ndarray) -> np.ndarray:
    return labels >= 0 if labels.ndim == 1 else ~np.isnan(labels).all(axis=1)


def _splits(graph: RawGraph, labels: np.ndarray) -> dict[str, np.ndarray]:
    taken, splits = np.zeros(len(labels), bool), {}
    for split in SPLITS:
        if not (len(graph.splits[split]) or graph.own):
            raise graph.refusal(split, f"the {split} split is empty")
        check_range(graph, split, "node", graph.splits[split], len(labels))
        nodes = splits[split] = np.sort(graph.splits[split]).astype(np.int64, copy=False)
        for node in [*nodes[taken[nodes]][:1], *nodes[1:][nodes[1:] == nodes[:-1]][:1]]:
            raise graph.refusal(split, f"node {node} is listed twice, here or in an earlier split")
        for node in nodes[~is_labelled(labels[nodes])][:1]:
            raise graph.refusal("labels", f"node {node} is in the {split} split, and has no label")
        taken[nodes] = True
    return splits


def _features(graph: RawGraph, scratch: Scratch) -> Iterator[np.ndarray]:
    for first, given in numbered_blocks(graph.features, scratch, "Reading features"):
        with np.errstate(over="ignore"):
            block = given.astype(np.float32, copy=False)
        if not np.isfinite(block).all():
            row, column = np.argwhere(~np.isfinite(block))[0]
            value = "NaN" if np.isnan(block[row, column]) else "infinite"
            raise graph.refusal("features", f"the feature in row {first + row + 1}, column {column + 1} is {value}")
        yield block


def _halved(graph: RawGraph, blocks: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
    """In float16. A feature is refused if that cannot hold it, or blurs the differences between its values."""
    width = graph.features.shape[1]
    low, high, error = torch.full([width], torch.inf), torch.full([width], -torch.inf), torch.zeros(width)

    def refuse_any(unfit: torch.Tensor, problem: str) -> None:
        for column in unfit.nonzero()[:1, 0].tolist():
            title = feature_title(graph.schema, column) or column + 1
            raise InputError(
                f"{graph.origin['features']}: column {title} has values from "
                f"{low[column]:.6g} to {high[column]:.6g}, which float16 {problem}. Scale that column to about 1, "
                "or set data.feature_dtype to float32."
            )

    for block in blocks:  # in torch, which converts many times faster than NumPy
        exact = torch.from_numpy(np.array(block, order="C"))
        rounded = exact.half()
        least = most = exact
        if graph.node_types:  # another type's 0 is no value
            least, most = (exact.masked_fill(exact == 0, bound) for bound in (torch.inf, -torch.inf))
        low, high = low.minimum(least.amin(0)), high.maximum(most.amax(0))
        error = error.maximum(exact.sub_(rounded).abs_().amax(0))
        refuse_any(error.isinf(), "cannot hold")
        yield rounded.numpy()
    refuse_any((error > COARSEST_SHARE * (high - low)) & (high > low), "would blur")


def write_statistics(node_types: list[NodeType], out: ArrayWriter) -> None:
    """Of the dense features in ``out``. A type without labels has no training nodes, so all of its nodes count."""
    statistics, stop = _statistics(features := out.array("features"), out.array("train")), 0
    for place, each in enumerate(node_types):
        columns = slice(stop, stop := stop + each["num_dense"])
        if place and each["num_dense"]:
            rows = slice(*out.array("node_type").searchsorted([place, place + 1]))
            for name, values in _statistics(features[rows], None).items():
                statistics[name][columns] = values[columns]
    for name, array in statistics.items():
        out.append(f"feature_{name}", array)
    for name, array in _statistics(out.array("edge_attr"), None).items() if "edge_attr" in out.names else ():
        out.append(f"edge_{name}", array)


def _statistics(matrix: np.ndarray, chosen: np.ndarray | None) -> dict[str, np.ndarray]:
    """Each column's mean and deviation over the ``chosen`` rows, or all. A constant one has deviation 1.

    The blocks do not depend on the budget, so neither does the rounding.
    """
    count, width = max(len(matrix if chosen is None else chosen), 1), matrix.shape[1]
    num_blocks = -(-count // min(ROWS_PER_BLOCK, max(2**23 // max(width, 1), 1)))

    def rows() -> Iterator[np.ndarray]:
        if chosen is None:
            yield from np.array_split(matrix, num_blocks)
            return
        for nodes in np.array_split(chosen, num_blocks):
            if isinstance(matrix, np.memmap) and paging.exceeds_cache(matrix.nbytes):
                paging.request(matrix, nodes)
            yield matrix[nodes]

    mean = sum(block.sum(axis=0, dtype=np.float64) for block in rows()) / np.float64(count)
    squares = sum(np.square(block - mean).sum(axis=0) for block in rows())
    std = np.sqrt(squares / count).astype(np.float32)
    std[std == 0] = 1
    return {"mean": mean.astype(np.float32), "std": std}
