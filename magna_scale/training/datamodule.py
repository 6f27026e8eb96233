"""The LightningDataModule: a dataset's store, a sampler, and the way to evaluate."""

import math
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from pytorch_lightning import LightningDataModule

from magna_scale.formats.checkpoint import state_as_encoding
from magna_scale.graph.encoding import Encoding
from magna_scale.graph.graph import Graph
from magna_scale.inference.evaluation import Request
from magna_scale.inference.exact.budget import FLOAT, Budget, budget_of, free_gpu_bytes
from magna_scale.readers.tables.source import TableSource
from magna_scale.sampling.loader import BatchLoader
from magna_scale.settings.data import DataSettings
from magna_scale.training.loaders import ExactBatch, FixedLoader
from magna_scale.training.resources import least_free_gpu_bytes, least_of_ranks, sampling_threads

if TYPE_CHECKING:
    from torch_geometric.data import Data

EDGE_BYTES = 16  # on a GPU: its source, its target and its relation


class GraphDataModule(DataSettings, LightningDataModule):
    """Serves a graph to NodeModel. It is downloaded and converted when first needed.

    While a Trainer evaluates a trained classifier on it, the graph is read as the training graph was.
    """

    _agreed_gpu_bytes: int | None = None
    _agreed_host_bytes: int | None = None
    _ends_fit = False  # whether a ``validate`` is the last validation of a run

    @classmethod
    def from_data(cls, data: "Data", *, edge_features: bool = False, sparse: bool = False, **options: Any) -> Self:
        """Serve a PyG ``Data`` with ``edge_index`` and any of ``x``, ``y``, ``edge_type`` and a split.

        ``edge_features`` adds its ``edge_attr`` and ``edge_weight``, and ``sparse`` lets a sparse ``x`` stay so.
        A ``HeteroData`` becomes one graph with typed edges. A negative class or label, or NaN, is no target.
        The options are the constructor's, and ``x`` is scaled only with ``standardize``.
        The graph is copied into a store, which checkpoints name as their dataset.
        """
        from magna_scale.readers.pyg import DataSource

        settings = cls(**options)
        source = DataSource(data, settings.task, edge_features, sparse, settings.tables)
        return cls(str(settings.store_of(source).path), **options)

    def prepare_data(self) -> None:
        """Download, convert and partition, as far as that is not done yet."""
        if self.trainer is None or self.trainer.state.fn == "fit":
            self.sampler.prepare(self.training_graph.store)
            validation = self.graph_for("valid")
            if self.evaluation == "sampled" or self.sampled_validation:
                self.sampler.prepare(validation.store)
        elif not isinstance(self.source, TableSource):  # tables wait for the encoding of a checkpoint that may follow
            store = self.graph.store
            if self.evaluation == "sampled":
                self.sampler.prepare(store)

    def setup(self, stage: str) -> None:
        if self.trainer is not None:  # ranks must agree on the batches, even if nobody set a seed
            self.seed = self.trainer.strategy.broadcast(self.seed)
            self._agreed_gpu_bytes = None if self._gpu is None else least_free_gpu_bytes(self.trainer)
            if self.trainer.world_size > 1:
                self._agreed_host_bytes = least_of_ranks(self.trainer, int(min(self.memory_bytes, 2**62)))

    def teardown(self, stage: str) -> None:
        if self._graph is not None:
            self._graph.release()
            self._parts = {}
            if self._opened_with is not None and self._opened_with.schema:  # its ids and classes stay as they were read
                self.trained_encoding = self._opened_with

    def train_dataloader(self) -> BatchLoader:
        self.training_labels()  # which refuses useless ones
        graph, share = self.training_graph, self.hidden_share if self.graph.label_input else None
        train, options = graph.store.splits["train"], self._loader_options(graph)
        if self.trainer is not None:
            options["num_epochs"] = math.inf if self.trainer.max_epochs in (None, -1) else self.trainer.max_epochs
            options["shuffle"] = not self.trainer.overfit_batches  # type: ignore[attr-defined]
        if (
            self._gpu is not None
            and 8 * (EDGE_BYTES + 8 * bool(self.edge_dim)) * len(self.graph.store.col) < self._free_gpu_bytes()
        ):
            self.graph_for("valid").keep_edges()  # from one validation to the next
        return BatchLoader(graph, self.sampler, train, seed=self.seed, hidden_share=share, **options)

    def val_dataloader(self) -> ExactBatch | BatchLoader:
        return self._evaluating(self.split("valid"), self.graph_for("valid"))

    def test_dataloader(self) -> ExactBatch | BatchLoader:
        return self._evaluating(self.split("test"), self.graph)

    def predict_dataloader(self) -> ExactBatch | BatchLoader:
        return self._evaluating(np.arange(self.graph.store.num_nodes), self.graph)

    def to_data(self) -> "Data":
        """The whole graph, with ``x``, ``y``, ``edge_index`` and any ``edge_type`` and ``edge_attr``.

        ``x`` and ``edge_attr`` are scaled by this module's settings and this graph's statistics, which need not be
        a checkpoint's. ``y`` is in your units.
        """
        from torch_geometric.data import Data

        graph = self.graph
        nodes, edge_index = np.arange(graph.store.num_nodes), graph.adjacency(typed=False).edge_index()
        y = torch.from_numpy(graph.store.labels.astype(graph.task.dtype))
        return Data(graph.features(nodes), edge_index, graph.edge_attr(), y, edge_type=graph.edge_type())

    def budget(self) -> Budget:
        """What exact evaluation may use."""
        local_ranks = 1 if self.trainer is None else self.trainer.num_devices
        budget = budget_of(self, self._free_gpu_bytes() - self._resident_bytes(), local_ranks)
        return budget._replace(host_bytes=self._agreed_host_bytes or budget.host_bytes)

    def evaluates_exactly(self) -> bool:
        """In a one-rank fit on the whole graph, its kept batch is exact too, and quicker than going head by head."""
        if self.trainer is None or self.trainer.state.fn != "fit":
            return self.evaluation == "exact" and not (self.sampled_validation and self._ends_fit)
        whole = self.sampler.constant and self.trainer.world_size == 1
        return self.evaluation == "exact" and not (whole or self.sampled_validation)

    def state_dict(self) -> dict[str, Any]:
        store, rows = self.graph.store, self.graph.encoding.scaling
        dtype = torch.float64 if self.graph.encoding.has_offsets else torch.float32
        scaling = None if rows is None else torch.tensor(rows, dtype=dtype)
        return {"seed": self.seed, "scaling": scaling, "schema": store.schema}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.seed, self.trained_encoding = state_dict["seed"], Encoding(**state_as_encoding(state_dict))

    def _applicable_encoding(self) -> Encoding | None:
        """A running classifier's. Training it afresh on a graph without names makes a new one: its head may be new."""
        trainer = self.trainer
        encoding = getattr(trainer.lightning_module, "_encoding", None) if trainer is not None else None
        if trainer is None or trainer.state.status != "running" or not isinstance(encoding, Encoding):
            return self.trained_encoding
        afresh = trainer.state.fn == "fit" and trainer.ckpt_path is None and encoding.schema is None
        return self.trained_encoding if afresh else encoding

    def _evaluating(self, nodes: np.ndarray, graph: Graph) -> ExactBatch | BatchLoader:
        if self.evaluates_exactly():
            return ExactBatch(Request(graph, nodes, self.chunk_size, self.budget()))
        return FixedLoader(graph, self.sampler, nodes, seed=0, **self._loader_options(graph))

    def _loader_options(self, graph: Graph) -> dict[str, Any]:
        options: dict[str, Any] = {"num_workers": 1}
        if (trainer := self.trainer) is not None:
            options.update(rank=trainer.global_rank, world_size=trainer.world_size, device=self._gpu)
            options.update(num_workers=sampling_threads(trainer))
        if self._gpu is not None and self._resident_bytes() and graph is self.training_graph:
            graph.keep_features_on(self._gpu)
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
        return needed if wanted and batches and self.graph.store.sparse is None else 0
