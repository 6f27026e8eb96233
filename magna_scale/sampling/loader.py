"""The loader: an epoch's batches, shared among ranks, resumable, and prepared ahead in threads."""

import copy
import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from itertools import count, takewhile
from typing import TYPE_CHECKING

import numpy as np
import torch

from magna_scale.graph.graph import Graph
from magna_scale.ops.sparse import if_sparse, moved
from magna_scale.sampling.batch import BatchBuilder, PendingBatch, hide_labels
from magna_scale.sampling.prefetch import prefetch
from magna_scale.sampling.sampler import Sampler
from magna_scale.sampling.subgraph import Subgraph

if TYPE_CHECKING:
    from torch_geometric.data import Data

log = logging.getLogger(__name__)

CUT = "data.sampler.max_edges cut at least"  # the edges of nodes that a cut left unreached are not counted


class _WorkAhead:
    """What the sampling threads carry from one epoch into the next. A copy of the loader starts without it."""

    def __init__(self) -> None:
        self.batches: dict[tuple[int, int], Future[tuple[PendingBatch, int]]] = {}  # by epoch and position
        self.plans: dict[int, Callable[[int], Subgraph]] = {}  # by epoch
        self.lock = threading.Lock()  # for the plans

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _WorkAhead, ()


class BatchLoader:
    """Yields one rank's share of an epoch.

    Step s of rank r is the batch at position ``s × world_size + r``, whatever the number of threads. A
    rank with no batch left for the last step repeats one without its seeds, so all take equally many.
    The threads work on into the next epoch, as long as that is one of the first ``num_epochs``.
    """

    batch_sampler = None  # Lightning expects it of whatever has a ``sampler``

    def __init__(
        self,
        graph: Graph,
        sampler: Sampler,
        seeds: np.ndarray,
        *,
        seed: int,
        num_workers: int = 1,
        rank: int = 0,
        world_size: int = 1,
        device: torch.device | None = None,
        hidden_share: float | None = None,
        num_epochs: float = 0,
        shuffle: bool = True,
    ) -> None:
        sampler.prepare(graph.store)
        self.graph = graph
        self.method = sampler
        self.seeds = seeds
        self.seed = seed
        self.num_workers = num_workers
        self.rank = rank
        self.world_size = world_size
        self.hidden_share = hidden_share  # of the seeds' input labels
        self.num_batches = sampler.num_batches(seeds)
        self.num_epochs = num_epochs
        self.shuffle = shuffle  # if not, every epoch has the first one's batches
        self.builder = BatchBuilder(graph, device)
        self.epoch = 0
        self.position = 0  # how many of the epoch's batches all ranks have been handed
        self._resume_at = 0
        self._kept: dict[int, Data] = {}
        self._ahead = _WorkAhead()

    @property
    def sampler(self) -> "BatchLoader":
        """Lightning announces each epoch by calling ``loader.sampler.set_epoch``."""
        return self

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.epoch:
            self.load_state_dict({"epoch": epoch, "position": 0})

    def state_dict(self) -> dict[str, int]:
        """The same on every rank, and valid for any number of ranks."""
        return {"epoch": self.epoch, "position": self.position}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.epoch = state["epoch"]
        self.position = self._resume_at = state["position"]

    def __len__(self) -> int:
        return self.steps_from(0)

    def steps_from(self, position: int) -> int:
        return -(-(self.num_batches - position) // self.world_size)

    def __iter__(self) -> Iterator["Data"]:
        # As a generator this reads the epoch at the first batch: Lightning may call iter before set_epoch.
        start = self._resume_at
        self._resume_at = 0
        positions = self._positions(start)
        for position, batch in zip(positions, self._batches(positions), strict=True):
            self.position = min(position - self.rank + self.world_size, self.num_batches)
            seeds = np.random.SeedSequence((self.seed, self.epoch), spawn_key=[position, 1])
            batch.seed = int(seeds.generate_state(1)[0])
            batch.padding = position >= self.num_batches
            if self.hidden_share is not None:
                if self.method.constant:
                    batch.x = moved(batch.x, torch.clone)
                    batch.y = batch.y.clone()
                hide_labels(batch, self.hidden_share, self.graph)
            yield batch

    def _positions(self, start: int) -> list[int]:
        return [first + self.rank for first in range(start, self.num_batches, self.world_size)]

    def _batches(self, positions: list[int]) -> Iterator["Data"]:
        if not self.method.constant:
            return self._draw(positions)
        missing = [position for position in positions if position not in self._kept]
        for position, batch in zip(missing, self._draw(missing) if missing else [], strict=True):
            if self.hidden_share is None:
                _prepare_constant(batch, self.graph)
            self._kept[position] = batch
        return (copy.copy(self._kept[position]) for position in positions)

    def _draw(self, positions: list[int]) -> Iterator["Data"]:
        ahead = self._ahead
        for epoch in [*ahead.plans]:
            if epoch < self.epoch:
                del ahead.plans[epoch]
        later = takewhile(lambda epoch: epoch < self.num_epochs and not self.method.constant, count(self.epoch + 1))
        upcoming = ((epoch, position) for epoch in later for position in self._positions(0))
        keys = [(self.epoch, position) for position in positions]
        cuts = []
        started = prefetch(self._start, keys, self.num_workers, upcoming, ahead.batches)
        for position, (pending, cut) in zip(positions, started, strict=True):
            cuts += [cut] * (cut > 0)
            if cut and len(cuts) == 1:
                log.warning(f"{CUT} {cut:,} edges from batch {position}, which keeps {pending.adjacency.num_edges:,}.")
            if position == positions[-1] and len(cuts) > 1:
                batches = f"{len(cuts)} of {len(positions)} batches"
                log.warning(f"{CUT} {sum(cuts):,} edges from {batches} in epoch {self.epoch}.")
            yield self.builder.finish(pending)

    def _start(self, key: tuple[int, int]) -> tuple[PendingBatch, int]:
        """In a sampling thread: the batch at an epoch and a position, and how many edges were cut from it."""
        (epoch, position) = key
        plans = self._ahead.plans
        with self._ahead.lock:
            subgraph_at = plans.get(epoch)
            if subgraph_at is None:
                seed = self.seed, epoch if self.shuffle else 0
                subgraph_at = plans[epoch] = self.method.epoch(self.graph.store.scattered, self.seeds, seed)
        subgraph = subgraph_at(position % self.num_batches)
        if position >= self.num_batches:
            subgraph = subgraph._replace(num_seeds=0, cut=0)
        return self.builder.start(subgraph), subgraph.cut


def _prepare_constant(batch: "Data", graph: Graph) -> None:
    """Let a batch that comes in every step be scaled once, and give it a sparse twin of x if that is quicker."""
    x = batch.x
    vars(x)["scaled"] = {}
    if "edge_attr" in batch:
        vars(batch.edge_attr)["scaled"] = {}
    if x.is_cpu and not x.is_sparse_csr:
        scaler = graph.scaler
        sparse = if_sparse(x, (x != 0) if scaler is None else (x != 0) | (scaler.nodes(x) != 0))
        if sparse is not None:
            vars(x)["scaled"] = {}
            vars(sparse).update(scaled={}, lists_zeros_of=scaler and scaler.shifted.tobytes())
            batch.x_sparse = sparse
