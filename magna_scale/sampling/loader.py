"""The loader: an epoch's batches, shared among ranks, resumable, and prepared ahead in threads."""

import copy
import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import torch

from magna_scale.data.graph import Graph
from magna_scale.ops.sparse import if_sparse
from magna_scale.sampling.batch import Courier, Parcel, hide_labels
from magna_scale.sampling.sampler import Sampler

if TYPE_CHECKING:
    from torch_geometric.data import Data

log = logging.getLogger(__name__)

CUT = "data.sampler.max_edges cut at least"  # the edges of nodes that a cut left unreached are not counted

T = TypeVar("T")


class BatchLoader:
    """Yields one rank's share of an epoch.

    Step s of rank r is the batch at position ``s × world_size + r``, whatever the number of threads. A
    rank with no batch left for the last step repeats one without its targets, so all take equally many.
    """

    batch_sampler = None  # Lightning expects it of whatever has a ``sampler``

    def __init__(
        self,
        graph: Graph,
        sampler: Sampler,
        targets: np.ndarray,
        *,
        seed: int,
        num_workers: int = 1,
        rank: int = 0,
        world_size: int = 1,
        device: torch.device | None = None,
        hidden_share: float | None = None,
    ) -> None:
        sampler.prepare(graph.store)
        self.graph, self.method, self.targets = graph, sampler, targets
        self.seed, self.num_workers, self.rank, self.world_size = seed, num_workers, rank, world_size
        self.hidden_share = hidden_share  # of the targets' input labels
        self.num_batches = sampler.num_batches(targets)
        self.courier = Courier(graph, device)
        self.epoch = 0
        self.position = 0  # how many of the epoch's batches all ranks have been handed
        self._resume_at = 0
        self._kept: dict[int, Data] = {}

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
        start, self._resume_at = self._resume_at, 0
        steps = range(start, self.num_batches, self.world_size)
        positions = [first + self.rank for first in steps]
        for first, position, batch in zip(steps, positions, self._batches(positions), strict=True):
            self.position = min(first + self.world_size, self.num_batches)
            batch.seed = int(np.random.SeedSequence(self._key, spawn_key=[position, 1]).generate_state(1)[0])
            batch.padding = position >= self.num_batches
            if self.hidden_share is not None:
                if self.method.constant:
                    batch.x, batch.y = batch.x.clone(), batch.y.clone()
                hide_labels(batch, self.hidden_share, self.graph.store.num_features)
            yield batch

    @property
    def _key(self) -> tuple[int, int]:
        return self.seed, self.epoch

    def _batches(self, positions: list[int]) -> Iterator["Data"]:
        if not self.method.constant:
            return self._draw(positions)
        missing = [position for position in positions if position not in self._kept]
        for position, batch in zip(missing, self._draw(missing) if missing else [], strict=True):
            if batch.x.is_cpu and self.hidden_share is None:
                batch.x_sparse = if_sparse(batch.x)
            self._kept[position] = batch
        return (copy.copy(self._kept[position]) for position in positions)

    def _draw(self, positions: list[int]) -> Iterator["Data"]:
        subgraph_at = self.method.epoch(self.graph.store, self.targets, self._key)

        def pack(position: int) -> tuple[Parcel, int, int]:
            subgraph = subgraph_at(position % self.num_batches)
            if position >= self.num_batches:
                subgraph = subgraph._replace(num_targets=0, cut=0)
            return self.courier.pack(subgraph), len(subgraph.col), subgraph.cut

        cuts = []
        for position, (parcel, kept, cut) in zip(positions, prefetch(pack, positions, self.num_workers), strict=True):
            cuts += [cut] * (cut > 0)
            if cut and len(cuts) == 1:
                log.warning(f"{CUT} {cut:,} edges from batch {position}, which keeps {kept:,}.")
            if position == positions[-1] and len(cuts) > 1:
                batches = f"{len(cuts)} of {len(positions)} batches"
                log.warning(f"{CUT} {sum(cuts):,} edges from {batches} in epoch {self.epoch}.")
            yield self.courier.deliver(parcel)


def prefetch(make: Callable[[int], T], positions: Sequence[int], threads: int) -> Iterator[T]:
    """``map(make, positions)``, with ``threads`` results under way while the caller holds one."""
    if threads == 0:
        yield from map(make, positions)
        return
    pool = ThreadPoolExecutor(threads, "magna-scale-sampler")
    pending: deque[Future[T]] = deque()
    try:
        for position in positions:
            pending.append(pool.submit(make, position))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
