"""The LightningDataModule: a dataset's store, a sampler, and the way to evaluate."""

import math
from collections.abc import Iterator
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from pytorch_lightning import LightningDataModule

from magna_scale.data.datasets import find_source, open_store, staged
from magna_scale.data.graph import Graph
from magna_scale.data.readers.tables.options import DEFAULT_TABLES, Tables
from magna_scale.data.readers.tables.source import TableSource
from magna_scale.data.schema import Schema
from magna_scale.errors import InputError, check_choice, check_count, check_fraction
from magna_scale.inference.budget import FLOAT, Budget, default_host_bytes
from magna_scale.runs.checkpoint import describe
from magna_scale.sampling.loader import BatchLoader
from magna_scale.sampling.neighbor import NeighborSampler
from magna_scale.sampling.sampler import Sampler
from magna_scale.training.resources import free_gpu_bytes, least_free_gpu_bytes, sampling_threads

if TYPE_CHECKING:
    from torch_geometric.data import Data

EDGE_BYTES = 16  # on a GPU: its source, its target and its relation


class WholeGraph:
    """The loader of exact evaluation, and its one batch. Lightning would take a dataclass apart."""

    def __init__(self, graph: Graph, nodes: np.ndarray, chunk_size: int, budget: Budget) -> None:
        self.graph, self.nodes, self.chunk_size, self.budget = graph, nodes, chunk_size, budget

    def __len__(self) -> int:
        return 1

    def __iter__(self) -> Iterator["WholeGraph"]:
        yield self


class FixedLoader(BatchLoader):
    """The loader of sampled evaluation. Its batches never change, so that scores can be compared."""

    def set_epoch(self, epoch: int) -> None:
        pass


class GraphDataModule(LightningDataModule):
    """Serves a graph to NodeClassifier. It is downloaded and converted when first needed.

    Args:
        dataset: demo, ogbn-arxiv, ogbn-products, cora, citeseer, pubmed, or a folder with a nodes and an edges table.
        tables: How to read such a folder.
        root: Where named datasets lie or are downloaded to, in OGB's and PyG's own layouts.
        store_dir: Where converted graphs and their partitions go.
        stage_dir: A folder on each node's own disk; the store is copied there and read from there.
        sampler: How training batches are drawn: NeighborSampler, ClusterSampler or FullGraphSampler.
        use_features: false leaves the features out, so that the network has only label_input and the edges.
        label_input: Give the network each training node's label, one-hot, after its features.
        hidden_share: With label_input, the share of a step's targets whose labels are hidden. Only they have a loss.
        standardize: Scale each feature to mean 0 and deviation 1 over the training nodes. null does so for tables.
        normalize_rows: Then scale each node's features so that their magnitudes sum to 1, as suits bags of words.
        symmetrize: Let each edge of a directed graph carry messages both ways.
        direction_as_relation: Give the network each edge's direction (forward, reverse, both) as its type.
        evaluation: exact evaluates over the whole graph; sampled uses the sampler's batches.
        chunk_size: Rows that exact evaluation takes through a dense layer at once.
        num_workers: Threads that prepare batches ahead, for each rank; null is 1 on a CPU, and on a GPU one fewer
            than the rank has cores.
        features_on_gpu: Keep all features on the GPU; null does if they take under a quarter of its free memory.
        gpu_memory_gb: The GPU memory that exact evaluation may use. null is three quarters of what is free beside the
            features. What does not fit streams from the host.
        memory_gb: The memory that exact evaluation may use on each machine, beside the mapped store. null is three
            quarters of the machine's, or of the SLURM job's. What does not fit goes to scratch_dir.
        scratch_dir: Where exact evaluation keeps rows that exceed memory_gb; null is stage_dir, or else store_dir.
    """

    def __init__(
        self,
        dataset: str = "demo",
        *,
        tables: Tables = DEFAULT_TABLES,
        root: str | Path = "data",
        store_dir: str | Path = "stores",
        stage_dir: str | Path | None = None,
        sampler: Sampler | None = None,
        use_features: bool = True,
        label_input: bool = False,
        hidden_share: float = 0.5,
        standardize: bool | None = None,
        normalize_rows: bool = False,
        symmetrize: bool = True,
        direction_as_relation: bool = False,
        evaluation: str = "exact",
        chunk_size: int = 4096,
        num_workers: int | None = None,
        features_on_gpu: bool | None = None,
        gpu_memory_gb: float | None = None,
        memory_gb: float | None = None,
        scratch_dir: str | Path | None = None,
    ) -> None:
        super().__init__()
        check_choice("data.evaluation", evaluation, ("exact", "sampled"))
        check_count("data.chunk_size", chunk_size)
        if num_workers is not None:
            check_count("data.num_workers", num_workers, minimum=0)
        for name, gigabytes in [("gpu_memory_gb", gpu_memory_gb), ("memory_gb", memory_gb)]:
            if gigabytes is not None and not gigabytes > 0:
                raise InputError(f"data.{name} is {gigabytes}; set it above 0.")
        self.root, self.store_dir = (Path(path).expanduser().absolute() for path in (root, store_dir))
        self.stage_dir = None if stage_dir is None else Path(stage_dir).expanduser()
        self.tables, self.source = tables, find_source(dataset, self.root, use_features, tables)
        place = self.source.folder if isinstance(self.source, TableSource) else self.source
        self.dataset = str(place) if isinstance(place, Path) else place.name
        self.schema: Schema | None = None  # a checkpoint's
        standardize = isinstance(self.source, TableSource) if standardize is None else standardize
        self.sampler = sampler or NeighborSampler()
        self.use_features, self.label_input, self.hidden_share = use_features, label_input, hidden_share
        self.normalize_rows, self.standardize, self.symmetrize = normalize_rows, standardize, symmetrize
        self._check_inputs(label_input)
        self.direction_as_relation = direction_as_relation
        self.evaluation, self.chunk_size, self.num_workers = evaluation, chunk_size, num_workers
        self.features_on_gpu, self.gpu_memory_gb = features_on_gpu, gpu_memory_gb
        self.memory_gb, self.scratch_dir = memory_gb, Path(scratch_dir or stage_dir or self.store_dir).expanduser()
        self.seed = torch.initial_seed()
        self._agreed_gpu_bytes: int | None = None

    @classmethod
    def from_data(cls, data: "Data", **options: Any) -> Self:
        """Serve a PyG ``Data`` with ``y``, ``edge_index`` and any of ``x``, ``edge_type`` and the three masks.

        A negative ``y`` is no label. The options are the constructor's, and ``x`` is scaled only with ``standardize``.
        The graph is copied into a store, which checkpoints name as their dataset.
        """
        from magna_scale.data.readers.pyg import DataSource

        plan = cls(**options)
        return cls(
            str(open_store(DataSource(data), plan.store_dir, plan.symmetrize, plan.use_features).path), **options
        )

    @cached_property
    def graph(self) -> Graph:
        store = open_store(self.source, self.store_dir, self.symmetrize, self.use_features, self.schema)
        if isinstance(self.source, Path) and store.num_features and not self.use_features:
            raise InputError(f"{store.path} is a store with features; leave data.use_features true.")
        if self.stage_dir is not None:
            store = staged(store, self.stage_dir)
        self._check_inputs(label_input := self.label_input or not store.num_features)
        options = "normalize_rows", "standardize", "direction_as_relation"
        return Graph(store, label_input=label_input, **{name: getattr(self, name) for name in options})

    @property
    def num_features(self) -> int:
        """The width of the network's input, with the label columns."""
        return self.graph.num_inputs

    @property
    def num_classes(self) -> int:
        return self.graph.store.num_classes

    @property
    def num_relations(self) -> int | None:
        return self.graph.num_relations

    @property
    def ids(self) -> np.ndarray:
        """Your id for each node number."""
        return self.graph.store.ids()

    @property
    def classes(self) -> list[str] | list[int]:
        """Your name for each class number."""
        return self.graph.store.classes

    def prepare_data(self) -> None:
        """Download, convert and partition, as far as that is not done yet."""
        if self.trainer is None or self.trainer.state.fn == "fit":
            self.sampler.prepare(self.graph.store)
        elif not isinstance(self.source, TableSource):  # tables wait for the schema of the checkpoint that may follow
            store = self.graph.store
            if self.evaluation == "sampled":
                self.sampler.prepare(store)

    def setup(self, stage: str) -> None:
        if self.trainer is not None:  # ranks must agree on the batches, even if nobody set a seed
            self.seed = self.trainer.strategy.broadcast(self.seed)
            self._agreed_gpu_bytes = None if self._gpu is None else least_free_gpu_bytes(self.trainer)

    def teardown(self, stage: str) -> None:
        if "graph" in vars(self):
            self.graph.release()

    def train_dataloader(self) -> BatchLoader:
        train, share = self.split("train"), self.hidden_share if self.graph.label_input else None
        options = self._loader_options()
        if self.trainer is not None:
            options["num_epochs"] = math.inf if self.trainer.max_epochs in (None, -1) else self.trainer.max_epochs
        if self._gpu is not None and 8 * EDGE_BYTES * len(self.graph.store.col) < self._free_gpu_bytes():
            self.graph.keep_edges()  # from one validation to the next
        return BatchLoader(self.graph, self.sampler, train, seed=self.seed, hidden_share=share, **options)

    def val_dataloader(self) -> WholeGraph | BatchLoader:
        return self._evaluating(self.split("valid"))

    def test_dataloader(self) -> WholeGraph | BatchLoader:
        return self._evaluating(self.split("test"))

    def predict_dataloader(self) -> WholeGraph | BatchLoader:
        return self._evaluating(np.arange(self.graph.store.num_nodes))

    def split(self, name: str) -> np.ndarray:
        store = self.graph.store
        if not len(store.splits[name]):
            raise InputError(
                f"{store.title} has no labelled node in its {name} split. Label more nodes, mark some as {name}, "
                "or, with a hashed split, change data.tables.valid_share, test_share or split_seed."
            )
        return store.splits[name]

    def to_data(self) -> "Data":
        """The whole graph as the network sees it: ``x``, ``y``, ``edge_index`` and, with relations, ``edge_type``."""
        from torch_geometric.data import Data

        graph = self.graph
        x, y = graph.features(np.arange(graph.store.num_nodes)), torch.tensor(graph.store.labels)
        return Data(x, graph.adjacency(typed=False).edge_index(), y=y, edge_type=graph.edge_type())

    def budget(self) -> Budget:
        """What exact evaluation may use."""
        host_bytes = default_host_bytes() if self.memory_gb is None else 1e9 * self.memory_gb
        local_ranks = 1 if self.trainer is None else self.trainer.num_devices
        if self.gpu_memory_gb is None:
            gpu_bytes = 0.75 * (self._free_gpu_bytes() - self._resident_bytes())
        else:
            gpu_bytes = 1e9 * self.gpu_memory_gb
        return Budget(gpu_bytes, host_bytes, local_ranks, self.scratch_dir)

    def settings(self) -> dict[str, Any]:
        """The arguments that build this module again, as plain values."""
        inputs = "use_features", "label_input", "hidden_share", "normalize_rows", "standardize"
        plain = *inputs, "symmetrize", "direction_as_relation", "evaluation", "chunk_size"
        return {
            "dataset": self.dataset,
            "tables": asdict(self.tables),
            "root": str(self.root),
            "store_dir": str(self.store_dir),
            "sampler": describe(self.sampler, self.sampler.init_args()),
            **{name: getattr(self, name) for name in plain},
        }

    def state_dict(self) -> dict[str, Any]:
        store, scaling = self.graph.store, None if self.graph.scaling is None else torch.from_numpy(self.graph.scaling)
        return {"seed": self.seed, "scaling": scaling, "schema": store.schema}

    def adopt_schema(self, state_dict: dict[str, Any]) -> None:
        """Number classes, relations and features as a checkpoint does. Before the graph is opened, that saves work."""
        self.schema = state_dict.get("schema")
        if "graph" in vars(self) and self.graph.store.schema != self.schema:
            del self.graph

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Features are numbered and scaled as they were in training, also on another graph."""
        self.adopt_schema(state_dict)
        if self.graph.store.schema != self.schema:
            kind = "tables" if self.schema else "a graph without column and class names"
            raise InputError(f"The checkpoint was trained on {kind}; set data.dataset to data of the same kind.")
        if not (self.graph.store.num_features or len(self.graph.store.splits["train"])):
            raise InputError(
                f"The checkpoint's only input is the training labels, and {self.graph.store.title} has none. "
                "Label some nodes, and mark them as train if there is a split column."
            )
        scaling = state_dict["scaling"]
        if self.standardize != (scaling is not None):
            raise InputError(
                f"data.standardize is {self.standardize}, but the checkpoint was trained with "
                f"{scaling is not None}; set it to that."
            )
        self.seed = state_dict["seed"]
        self.graph.rescale(None if scaling is None else scaling.cpu().numpy())

    def _check_inputs(self, label_input: bool) -> None:
        check_fraction("data.hidden_share", self.hidden_share)
        if not (self.use_features or label_input):
            raise InputError("data.use_features is false, which leaves no input; set data.label_input to true.")
        if label_input and self.hidden_share == 0:
            raise InputError("data.hidden_share is 0, which leaves no target with a loss; raise it, as to 0.5.")
        if label_input and self.hidden_share == 1 and not isinstance(self.sampler, NeighborSampler):
            raise InputError(
                "data.hidden_share is 1, and all training nodes of this sampler's batches are targets, so the "
                "network would never see a label; lower it, as to 0.5."
            )

    def _trains_on_whole_graph(self) -> bool:
        """Then one kept batch is exact too, fits in memory, and is quicker than going head by head."""
        trainer = self.trainer
        return self.sampler.constant and trainer is not None and trainer.state.fn == "fit" and trainer.world_size == 1

    def _evaluating(self, nodes: np.ndarray) -> WholeGraph | BatchLoader:
        if self.evaluation == "exact" and not self._trains_on_whole_graph():
            return WholeGraph(self.graph, nodes, self.chunk_size, self.budget())
        return FixedLoader(self.graph, self.sampler, nodes, seed=0, **self._loader_options())

    def _loader_options(self) -> dict[str, Any]:
        options: dict[str, Any] = {"num_workers": 1}
        if (trainer := self.trainer) is not None:
            options.update(rank=trainer.global_rank, world_size=trainer.world_size, device=self._gpu)
            options.update(num_workers=sampling_threads(trainer))
        if self._gpu is not None and self._resident_bytes():
            self.graph.keep_features_on(self._gpu)
        return options if self.num_workers is None else {**options, "num_workers": self.num_workers}

    @property
    def _gpu(self) -> torch.device | None:
        device = None if self.trainer is None else self.trainer.strategy.root_device
        return device if device is not None and device.type == "cuda" else None

    def _free_gpu_bytes(self) -> float:
        """When the stage began, on the fullest GPU of all ranks."""
        return math.inf if self._gpu is None else self._agreed_gpu_bytes or free_gpu_bytes(self._gpu)

    def _resident_bytes(self) -> int:
        """What the features take, if they belong on the GPU. Only batches make it worth putting them there."""
        needed, wanted = FLOAT * self.graph.store.num_nodes * self.graph.num_inputs, self.features_on_gpu
        if wanted is None:  # the full graph's one batch holds them all anyway
            wanted = not self.sampler.constant and 4 * needed < self._free_gpu_bytes()
        batches = self.evaluation == "sampled" or (self.trainer is not None and self.trainer.state.fn == "fit")
        return needed if wanted and batches else 0
