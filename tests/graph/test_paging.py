"""Reading a store that the page cache cannot hold."""

import mmap
import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from magna_scale import ClusterSampler, GraphDataModule, NeighborSampler
from magna_scale.errors import InputError
from magna_scale.graph import paging
from magna_scale.graph.store import Store
from magna_scale.sampling.loader import BatchLoader

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def flags_of(array):
    """The kernel's flags of the mapping that holds ``array``."""
    pattern = r"^([0-9a-f]+)-([0-9a-f]+) .*?^VmFlags:(.*?)$"
    for start, stop, flags in re.findall(pattern, Path("/proc/self/smaps").read_text(), re.MULTILINE | re.DOTALL):
        if int(start, 16) <= array.ctypes.data < int(stop, 16):
            return flags.split()
    raise LookupError


def test_requests_are_the_rows_pages_in_order_and_joined():
    random, page = np.random.default_rng(0), mmap.PAGESIZE
    for _ in range(50):
        firsts, counts = random.integers(3000, size=random.integers(30)), random.integers(60, size=30)
        counts, address, size = counts[: len(firsts)], 7 * page + 128, random.choice([4, 256, 1000])
        starts, stops = paging.page_ranges(address, size, firsts, counts)
        spans = [(address + first * size, count * size) for first, count in zip(firsts, counts, strict=True) if count]
        expected = {number for at, length in spans for number in range(at // page, (at + length - 1) // page + 1)}
        runs = zip(starts // page, stops // page, strict=True)
        assert [number for run in runs for number in range(*run)] == sorted(expected)
        assert (starts[1:] > stops[:-1]).all()


@on_linux
@pytest.mark.parametrize(
    "sampler", [NeighborSampler([3, 2], 1000), ClusterSampler(9, 3, "streaming", num_neighbors=[2])]
)
def test_batches_from_beyond_the_cache_are_the_same_and_are_requested_first(monkeypatch, sampler):
    def batches():
        graph = GraphDataModule(direction_as_relation=True).graph
        return graph.store, list(BatchLoader(graph, sampler, graph.store.splits["train"], seed=0))

    requested, request = set(), paging.request
    monkeypatch.setattr(paging, "request", lambda array, *rows: requested.add(id(array)) or request(array, *rows))
    store, expected = batches()
    assert (store.scattered, requested) == (store, set())

    monkeypatch.setattr(paging, "machine_bytes", lambda: store.num_bytes)
    store, found = batches()
    for ours, theirs in zip(found, expected, strict=True):
        assert all(torch.equal(ours[key], theirs[key]) for key in ("x", "y", "n_id", "edge_index", "edge_type"))
    for name in ("rowptr", "col", "direction", "features", "labels"):
        assert id(getattr(store.scattered, name)) in requested
        assert {"rr", "wr"} & {*flags_of(getattr(store.scattered, name))} == {"rr"}  # random reads, and no writes
        assert not {"rr", "wr"} & {*flags_of(getattr(store, name))}


def test_a_huge_stores_edges_are_read_again_only_after_a_change(monkeypatch):
    monkeypatch.setattr("magna_scale.graph.store.ALWAYS_CHECKED", 0)
    path = GraphDataModule().graph.store.path
    written = (path / "manifest.json").stat().st_mtime_ns
    np.load(path / "col.npy", mmap_mode="r+")[5] = 6000
    os.utime(path / "col.npy", ns=(written, written))
    with pytest.raises(InputError, match="fingerprint"):
        Store(path).verify()
    os.utime(path / "col.npy", ns=(written + 10**9,) * 2)
    with pytest.raises(InputError, match=r"col\.npy holds an index out of range"):
        Store(path)
