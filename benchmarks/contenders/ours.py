"""magna-scale."""

import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from contenders.harness import (
    FAN_OUT,
    SEEDS,
    Job,
    Outcome,
    checksum,
    sample_sizes,
    serve,
    time_operation,
    time_step,
    timed,
)
from magna_scale import MAGNA, Adjacency, ClusterSampler, NeighborSampler, attention_diffusion
from magna_scale.graph.graph import Graph
from magna_scale.graph.store import Store
from magna_scale.inference.exact.in_memory import exact_logits
from magna_scale.sampling.batch import BatchBuilder
from magna_scale.sampling.drawing import random_state
from magna_scale.sampling.subgraph import Subgraph


def operation(job: Job) -> Outcome:
    return time_operation(job, lambda *graph: partial(attention_diffusion, edge_index=Adjacency(*graph)))


def neighbors(job: Job) -> Outcome:
    graph, sampler, check = (
        Graph(Store(Path(job.store))),
        NeighborSampler(FAN_OUT, SEEDS, "directional"),
        sample_sizes(job),
    )
    graph.store.features.sum()  # the peers have them in memory too

    def sample(seeds: Tensor) -> tuple[Subgraph, Tensor | None]:
        subgraph = sampler.grow(graph.store, seeds.numpy(), random_state((0, 0), int(seeds[0])))
        return subgraph, graph.features(subgraph.n_id) if job.features else None

    def summarise(result: tuple[Subgraph, Tensor | None]) -> list[int]:
        subgraph, x = result
        return check((subgraph.n_id, Adjacency._from_csr(subgraph.rowptr, subgraph.col, None).edge_index().numpy(), x))

    seconds, sizes = timed(sample, job.seed_batches(), summarise)
    return Outcome(seconds, typical=np.mean(sizes, axis=0))


def clusters(job: Job, for_training: bool = False) -> Outcome:
    """What ``ClusterLoader`` gives. For training, our loader also adds self-loops and sorts the edges by source."""
    graph = Graph(Store(Path(job.store)))
    graph.store.features.sum()
    subgraph_of = ClusterSampler(job.num_parts).joiner(graph.store, graph.store.splits["train"], np.load(job.parts))
    builder, state = BatchBuilder(graph, None), random_state((0, 0), 0)

    def batch(chosen: list[int]) -> dict:
        subgraph = subgraph_of(chosen, state)
        if for_training:
            return builder.finish(builder.start(subgraph))
        edge_index = Adjacency._from_csr(subgraph.rowptr, subgraph.col, None).edge_index()
        return {"x": graph.features(subgraph.n_id), "y": graph.store.labels[subgraph.n_id], "edge_index": edge_index}

    seconds, sums = timed(batch, job.part_batches(), checksum)
    return Outcome(seconds, [torch.tensor(sums, dtype=torch.float64)])


def command(*arguments: str) -> float:
    from magna_scale.cli import main

    start = time.perf_counter()
    assert main(list(arguments)) == 0
    return time.perf_counter() - start


def fit(job: Job) -> Outcome:
    """The second epoch of the real command."""
    from contenders.stopwatch import STEPS

    with tempfile.TemporaryDirectory() as folder:
        trainer = "--trainer.max_epochs=2", "--trainer.accelerator=cpu", f"--trainer.default_root_dir={folder}"
        command("fit", *job.arguments, *trainer, "--trainer.callbacks+=contenders.stopwatch.Stopwatch")
    seconds, inside, nodes, edges = np.array(STEPS[len(STEPS) // 2 :]).T
    network, given = MAGNA(**job.network).eval(), job.tensors()
    network.load_state_dict(given["weights"])
    logits = network(given["x"], given["edge_index"]).detach()
    note = f"{1 - inside.sum() / seconds.sum():.1%} of the time outside the network"
    return Outcome(seconds.tolist(), [logits], [np.median(nodes), np.median(edges)], note)


def inference(job: Job) -> Outcome:
    graph, network = Graph(Store(Path(job.store))), MAGNA(**job.network).eval()
    network.load_state_dict(job.tensors()["weights"])
    graph.store.features.sum()
    start = time.perf_counter()
    _, logits = exact_logits(network, graph, np.arange(graph.store.num_nodes), 4096)
    return Outcome([time.perf_counter() - start], [logits[::100].clone()])


def prepare(job: Job) -> Outcome:
    import magna_scale.training.fit  # noqa: F401  The imports are not timed.

    return Outcome([command("prepare", *job.arguments)])


def reopen(job: Job) -> Outcome:
    from magna_scale import GraphDataModule

    sampler = ClusterSampler(job.num_parts)
    module = partial(GraphDataModule, "ogbn-products", root=job.root, store_dir=Path(job.store).parent, sampler=sampler)
    return Outcome(timed(lambda _: module().prepare_data(), range(job.repeats + 1))[0])


if __name__ == "__main__":
    serve(
        {
            "operation": operation,
            "training clusters": partial(clusters, for_training=True),
            "step": lambda job: time_step(job, MAGNA(**job.network), Adjacency),
            **{work.__name__: work for work in (neighbors, clusters, fit, inference, prepare, reopen)},
        }
    )
