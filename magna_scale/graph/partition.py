"""Partitions, cached beside the stores under the graph's fingerprint."""

import heapq
import logging
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from magna_scale.errors import InputError
from magna_scale.files import atomic, one_builder, writing
from magna_scale.graph.communities import communities, improved
from magna_scale.graph.store import STORE_REMEDY, Store
from magna_scale.ops.native.jit import kernel
from magna_scale.ops.native.memory import usable_bytes

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
DIRECT_EDGES = 10_000_000
COMMUNITIES_A_PART = 8


def partition_path(store: Store, num_parts: int, partitioner: str = "metis") -> Path:
    return store.store_dir / "partitions" / f"{store.fingerprint}-{partitioner}-{num_parts}.v{FORMAT_VERSION}.npy"


def cached_parts(store: Store, num_parts: int, partitioner: str = "metis") -> np.ndarray:
    """The part of each node, [N] int32, mapped."""
    path = partition_path(store, num_parts, partitioner)
    if not path.exists():
        if partitioner == "metis":
            _check_metis_can_run(store)
        with writing(path, STORE_REMEDY), one_builder(path):
            if not path.exists():
                method, cut = ("METIS", _partition) if partitioner == "metis" else ("label propagation", _streamed)
                log.info("Partitioning %s into %d parts with %s", store.title, num_parts, method)
                parts = cut(store, num_parts)
                with atomic(path) as temporary, temporary.open("wb") as file:
                    np.save(file, parts)
    try:
        parts = np.asarray(np.load(path, mmap_mode="r"))
        if parts.shape != (store.num_nodes,) or parts.dtype != np.int32:
            raise ValueError("it is not one part for each node")
        if parts.min() < 0 or parts.max() >= num_parts:
            raise ValueError("a part is out of range")
    except (ValueError, EOFError) as error:
        raise InputError(f"{path} is damaged ({error}). Delete it, and it is computed again.") from error
    return parts


def _check_metis_can_run(store: Store) -> None:
    if find_spec("pymetis") is None:
        raise InputError(
            "METIS parts need pymetis, which is not installed; it has no wheel for Linux on Arm. Build it with "
            "`pip install pymetis`, run `magna-scale prepare` with this data.store_dir on a machine that has it, "
            "or set data.sampler.partitioner to streaming."
        )
    # Merging the edges between communities takes this much, before METIS starts.
    needed = (12 if len(store.col) < 2**31 else 16) * len(store.col)
    if needed > usable_bytes():
        raise InputError(
            f"METIS would need over {needed / 1e9:.3g} GB for {store.title}, more than the machine or job has. "
            "Set data.sampler.partitioner to streaming."
        )


def _streamed(store: Store, num_parts: int) -> np.ndarray:
    """Communities of up to a part's size are dealt to the parts, and then single nodes move.

    It only ever reads the edges in their order, and keeps a few numbers for each node.
    """
    mean = store.num_nodes / num_parts
    groups = communities(store, int(mean))
    sizes = np.bincount(groups)
    parts = _deal(sizes, np.argsort(-sizes, kind="stable"), num_parts)[groups]
    del groups, sizes
    return improved(store, parts, max(int(0.9 * mean), 1), int(1.1 * mean), passes=4, voters=1024)


@kernel()
def _deal(sizes: np.ndarray, order: np.ndarray, num_parts: int) -> np.ndarray:
    """The part of each group. In ``order``, each joins the part that is smallest so far."""
    parts = np.empty(len(sizes), np.int32)
    loads = [(0, part) for part in range(num_parts)]
    for group in order:
        load, part = loads[0]
        parts[group] = part
        heapq.heapreplace(loads, (load + sizes[group], part))
    return parts


def _partition(store: Store, num_parts: int) -> np.ndarray:
    """METIS takes about 90 bytes an edge. So on a large graph it cuts communities, and then single nodes move."""
    mean = store.num_nodes / num_parts
    if len(store.col) <= DIRECT_EDGES or mean < 2 * COMMUNITIES_A_PART:
        return _run_metis(num_parts, *simple_graph(store))
    groups = communities(store, int(mean / COMMUNITIES_A_PART))
    rowptr, col, counts = _between_groups(store, groups)
    parts = _run_metis(num_parts, rowptr, col, vweights=np.bincount(groups), eweights=counts)[groups]
    return improved(store, parts, int(0.9 * mean), int(1.1 * mean), passes=4, voters=1024)


def _run_metis(num_parts: int, rowptr: np.ndarray, col: np.ndarray, **weights: np.ndarray) -> np.ndarray:
    import pymetis

    result = pymetis.part_graph(
        num_parts, pymetis.CSRAdjacency(rowptr, col), options=pymetis.Options(seed=0), **weights
    )
    return np.asarray(result.vertex_part, np.int32)


def _between_groups(store: Store, groups: np.ndarray) -> tuple[np.ndarray, ...]:
    """The graph of the groups as ``simple_graph`` gives that of the nodes, with the edges that each edge merges."""
    from scipy.sparse import csr_array

    nodes = np.arange(store.num_nodes, dtype=np.int32)
    shape = (int(groups.max()) + 1, store.num_nodes)
    membership = csr_array((np.ones_like(nodes), (groups, nodes)), shape=shape)
    rowptr = store.rowptr.astype(np.int32) if len(store.col) < 2**31 else store.rowptr  # or SciPy widens the edges
    matrix = membership @ csr_array((np.ones_like(store.col), groups[store.col], rowptr), shape=shape[::-1])
    if not store.symmetric:
        matrix = matrix + matrix.T
    matrix.data[matrix.indices == np.repeat(nodes[: shape[0]], np.diff(matrix.indptr))] = 0
    matrix.eliminate_zeros()
    return tuple(array.astype(np.int64, copy=False) for array in (matrix.indptr, matrix.indices, matrix.data))


def simple_graph(store: Store) -> tuple[np.ndarray, np.ndarray]:
    """The CSR arrays that METIS needs: int64, symmetric, without loops. It crashes on anything else."""
    from scipy.sparse import csr_array, eye_array

    matrix = csr_array((np.ones(len(store.col), bool), store.col, store.rowptr), shape=(store.num_nodes,) * 2)
    if not store.symmetric:
        matrix = matrix + matrix.T
    matrix = matrix > eye_array(store.num_nodes, dtype=bool, format="csr")
    return matrix.indptr.astype(np.int64, copy=False), matrix.indices.astype(np.int64, copy=False)
