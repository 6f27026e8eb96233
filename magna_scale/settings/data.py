"""The ``data`` keys of a config, and the graph that they open."""

import logging
from dataclasses import asdict, replace
from inspect import signature
from pathlib import Path
from typing import Any

import numpy as np
import torch

from magna_scale.errors import InputError, check_choice, check_count, check_fraction, listing
from magna_scale.graph.convert import FLOAT_DTYPES
from magna_scale.graph.encoding import CHOICES, Encoding
from magna_scale.graph.graph import Graph
from magna_scale.graph.inductive import training_store, validation_store
from magna_scale.graph.schema import Schema
from magna_scale.graph.source import Source
from magna_scale.graph.staging import staged
from magna_scale.graph.store import Store
from magna_scale.ops.native.memory import default_host_bytes
from magna_scale.readers.datasets import find_source, open_store
from magna_scale.readers.tables.options import DEFAULT_TABLES, Tables
from magna_scale.readers.tables.source import TableSource
from magna_scale.sampling.neighbor import NeighborSampler
from magna_scale.sampling.sampler import Sampler
from magna_scale.settings.plain import describe, plain
from magna_scale.settings.roles import portable
from magna_scale.tasks.scores import TASKS

log = logging.getLogger(__name__)

ALWAYS_VERIFIED = 128 * 10**6  # bytes. A larger store would slow every command, so `prepare` verifies it


class DataSettings:
    """A dataset and how to serve it. It is downloaded and converted when first needed."""

    def __init__(
        self,
        dataset: str = "demo",
        *,
        task: str | None = None,
        tables: Tables = DEFAULT_TABLES,
        root: str | Path = "data",
        store_dir: str | Path = "stores",
        stage_dir: str | Path | None = None,
        sampler: Sampler | None = None,
        inductive: bool | None = None,
        use_features: bool = True,
        feature_file: str | Path | None = None,
        feature_dtype: str = "float32",
        label_input: bool = False,
        hidden_share: float = 0.5,
        standardize: bool | None = None,
        keep_zeros: bool = False,
        feature_power: float = 1.0,
        normalize_rows: bool = False,
        symmetrize: bool = True,
        direction_as_relation: bool = False,
        evaluation: str = "exact",
        sampled_validation: bool = False,
        chunk_size: int = 4096,
        num_workers: int | None = None,
        features_on_gpu: bool | None = None,
        gpu_memory_gb: float | None = None,
        memory_gb: float | None = None,
        scratch_dir: str | Path | None = None,
        scratch_dtype: str = "float32",
    ) -> None:
        """The arguments are the ``data`` keys of a config.

        Args:
            dataset: demo, ogbn-arxiv, ogbn-products, ogbn-proteins, ogbn-papers100M, ogbn-mag, cora, citeseer,
                pubmed, or a folder with a nodes and an edges table.
            task: multiclass for one class a node, multilabel for any number of labels, or regression for numbers.
                null is a named dataset's or a checkpoint's own, and otherwise multiclass.
            tables: How to read such a folder.
            root: Where named datasets lie or are downloaded to, in OGB's and PyG's own layouts.
            store_dir: Where converted graphs and their partitions go.
            stage_dir: A folder on each node's own disk; the store is copied there and read from there.
            sampler: How training batches are drawn: NeighborSampler, ClusterSampler or FullGraphSampler.
            inductive: Keep the validation and test nodes, and their edges, out of the training batches. null does so
                under a split by date, where validation also lacks the nodes of the test period.
            use_features: false leaves the features out, so that the network has only label_input and the edges.
            feature_file: A .npy file with a row for each node, which replaces a named dataset's features.
            feature_dtype: float32, or float16, which halves the features in the store.
            label_input: Give the network each training node's label, one-hot, after its features.
            hidden_share: With label_input, the share of a step's targets whose labels are hidden. Only they have a
                loss.
            standardize: Scale each feature to mean 0 and deviation 1 over the training nodes. null does so for tables.
            keep_zeros: With standardize, a column of 0 and 1 stays as it is, and one that is mostly 0 is only divided
                by the typical size of its other values.
            feature_power: Then raise each feature to this power, keeping its sign. 0.5 damps large word counts.
            normalize_rows: Then scale each node's features so that their magnitudes sum to 1, as suits bags of words.
            symmetrize: Let each edge of a directed graph carry messages both ways.
            direction_as_relation: Give the network each edge's direction (forward, reverse, both) as its type.
            evaluation: exact evaluates over the whole graph; sampled uses the sampler's batches.
            sampled_validation: Validate on the sampler's batches during fit, whatever evaluation is.
            chunk_size: Rows that exact evaluation takes through a dense layer at once.
            num_workers: Threads that prepare batches ahead, for each rank; null is 1 on a CPU, and on a GPU one fewer
                than the rank has cores.
            features_on_gpu: Keep all features on the GPU; null does if they take under a quarter of its free memory.
            gpu_memory_gb: The GPU memory that exact evaluation may use. null is three quarters of what is free beside
                the features. What does not fit streams from the host.
            memory_gb: The memory that conversion and exact evaluation may use on each machine, beside the mapped
                store. null is three quarters of the machine's, container's or SLURM job's. The rest goes to disk.
            scratch_dir: Where exact evaluation keeps rows that exceed memory_gb; null is stage_dir, or else store_dir.
            scratch_dtype: float16 halves those rows where the edges are streamed too, and rounds the outputs slightly.
        """
        super().__init__()
        if task is not None:
            check_choice("data.task", task, TASKS)
        check_choice("data.evaluation", evaluation, ("exact", "sampled"))
        check_choice("data.feature_dtype", feature_dtype, FLOAT_DTYPES)
        check_choice("data.scratch_dtype", scratch_dtype, FLOAT_DTYPES)
        check_count("data.chunk_size", chunk_size)
        if not 0 < feature_power <= 1:
            raise InputError(f"data.feature_power is {feature_power}; set it above 0, up to 1.")
        if num_workers is not None:
            check_count("data.num_workers", num_workers, minimum=0)
        for name, gigabytes in [("gpu_memory_gb", gpu_memory_gb), ("memory_gb", memory_gb)]:
            if gigabytes is not None and not gigabytes > 0:
                raise InputError(f"data.{name} is {gigabytes}; set it above 0.")
        self.root, self.store_dir = (Path(path).expanduser().absolute() for path in (root, store_dir))
        self.stage_dir = None if stage_dir is None else Path(stage_dir).expanduser()
        self.feature_file = None if feature_file is None else str(Path(feature_file).expanduser().absolute())
        self.task, self.tables = task, tables
        self.source = find_source(dataset, self.root, use_features, tables, task, self.feature_file)
        place = self.source.folder if isinstance(self.source, TableSource) else self.source
        self.dataset = str(place) if isinstance(place, Path) else place.name
        self._reads_tables = isinstance(self.source, TableSource)  # a run may later put its own store in their place
        self.inductive = True if inductive is None and self._is_split_by_date() else inductive
        self._standardize_given = standardize is not None
        standardize = isinstance(self.source, TableSource) if standardize is None else standardize
        self.sampler, self.keep_zeros = sampler or NeighborSampler(), keep_zeros
        self.use_features, self.label_input, self.hidden_share = use_features, label_input, hidden_share
        self.normalize_rows, self.standardize, self.symmetrize = normalize_rows, standardize, symmetrize
        self._check_inputs(label_input)
        self.feature_power, self.direction_as_relation = float(feature_power), direction_as_relation
        self.evaluation, self.chunk_size, self.num_workers = evaluation, chunk_size, num_workers
        self.features_on_gpu, self.gpu_memory_gb = features_on_gpu, gpu_memory_gb
        self.memory_gb, self.scratch_dir = memory_gb, Path(scratch_dir or stage_dir or self.store_dir).expanduser()
        self.feature_dtype, self.scratch_dtype = feature_dtype, scratch_dtype
        self.sampled_validation = sampled_validation
        self.seed = torch.initial_seed()  # of the batches
        self.trained_encoding: Encoding | None = None  # a checkpoint's, by which the graph is then read
        self._stores: list[tuple[tuple[bool, bool], Schema | None, Store]] = []  # each after what was asked for
        self._graph: Graph | None = None
        self._opened_with: Encoding | None = None
        self._parts: dict[str, Graph] = {}  # of that graph, by split

    @property
    def graph(self) -> Graph:
        """It is opened again whenever another trained encoding comes to apply."""
        trained = self._applicable_encoding()
        if self._graph is None or trained not in (self._graph.encoding, self._opened_with):
            self._graph, self._opened_with = self._open(trained), trained
            self._parts = {}
        return self._graph

    @property
    def training_graph(self) -> Graph:
        return self.graph_for("train")

    def graph_for(self, split: str) -> Graph:
        """The part of the graph that a split's nodes may see. It has its own numbers, and its own splits."""
        graph = self.graph
        if not self.inductive or split == "test":
            return graph
        if split not in self._parts:
            store = training_store(graph.store) if split == "train" else validation_store(graph.store)
            if store is not graph.store:
                graph = graph.on(store if self.stage_dir is None else staged(store, self.stage_dir))
            self._parts[split] = graph
        return self._parts[split]

    @property
    def num_features(self) -> int:
        """The width of the network's input, with the label columns."""
        return self.graph.num_inputs

    @property
    def num_classes(self) -> int:
        return self.graph.task.width

    @property
    def num_relations(self) -> int | None:
        return self.graph.num_relations

    @property
    def edge_dim(self) -> int | None:
        return self.graph.edge_dim

    @property
    def ids(self) -> np.ndarray:
        """Your id for each node number."""
        return self.graph.store.ids()

    @property
    def classes(self) -> list[str | int]:
        """Your name for each class number."""
        return list(self.graph.task.classes)

    @property
    def memory_bytes(self) -> float:
        return default_host_bytes() if self.memory_gb is None else 1e9 * self.memory_gb

    def store_of(self, source: Source, schema: Schema | None = None) -> Store:
        """The store that these settings make of another source."""
        options: dict[str, Any] = {"feature_dtype": self.feature_dtype, "memory": self.memory_bytes}
        return open_store(source, self.store_dir, self.symmetrize, self.use_features, schema, **options)

    def split(self, name: str) -> np.ndarray:
        """Its nodes in ``graph_for(name)``. An empty split is refused."""
        store = self.graph.store
        if not len(store.splits[name]):
            raise InputError(
                f"{store.title} has no labelled node in its {name} split. Label more nodes, mark some as {name}, "
                "or, with a hashed split, change data.tables.valid_share, test_share or split_seed."
            )
        return self.graph_for(name).store.splits[name]

    def training_labels(self) -> np.ndarray:
        """Those that nothing can be learnt from are refused."""
        train = self.split("train")
        graph = self.training_graph
        if graph.store.unknown_classes:
            raise InputError(
                f"The model has no output for {listing(graph.store.unknown_classes)}, which {graph.store.title} holds. "
                "Train a new model on it."
            )
        labels = graph.store.labels[train]
        graph.task.check_learnable(labels, graph.store.title)
        return labels

    def check_table_keys(self, inherited: Tables = DEFAULT_TABLES) -> None:
        """Refuse a ``data.tables`` key that would be ignored, unless it is ``inherited`` from a checkpoint."""
        changes = self.tables.changes(inherited)
        if self._reads_tables or not changes:
            return
        obeyed: dict[str, Any] = {}
        if isinstance(self.source, Path):
            store = Store(self.source)
            if store.table_keys is None and store.schema is not None:  # an earlier release did not record them
                return
            obeyed = store.table_keys or {}
        for key, value in changes.items():
            if obeyed.get(key) != self.tables.changes().get(key):
                raise InputError(
                    f"data.tables.{key} is {value!r}, which cannot change {self.dataset}, as that is no folder of "
                    "tables. Leave the key out, or name the tables in data.dataset."
                )

    def choices(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in CHOICES}

    def settings(self) -> dict[str, Any]:
        """The arguments that build this again on any machine, as plain values."""
        values = {name: getattr(self, name) for name in signature(DataSettings).parameters}
        values.update(tables=asdict(self.tables), sampler=describe(self.sampler, self.sampler.init_args()))
        return plain(portable({"data": values})["data"])

    def _is_split_by_date(self) -> bool:
        if isinstance(self.source, Path):
            return (self.source / "later.npy").exists()
        return self._reads_tables and self.tables.splits_by_date

    def _applicable_encoding(self) -> Encoding | None:
        return self.trained_encoding

    def _open(self, trained: Encoding | None) -> Graph:
        """A choice that was left at its default follows the training."""
        if trained is None:
            self.check_table_keys()
        made = {name: value for name, value in self.choices().items() if value != getattr(Encoding, name)}
        if trained is not None and trained.fitted:
            made.pop("standardize", None)
        encoding = replace(trained or Encoding(), **made)
        store = self._store(encoding)
        if encoding.fitted:
            encoding = self._with_agreed_scaling(encoding, store)
        elif self.inductive and len(store.splits["train"]):  # the held-out nodes must not shape it either
            encoding = replace(encoding.for_store(training_store(store)), fingerprint=store.fingerprint)
        graph = Graph(store, encoding)
        self._check_inputs(graph.label_input)
        return graph

    def _store(self, encoding: Encoding) -> Store:
        """One that is open is kept, so that files which change meanwhile do not reach a running job."""
        layout = encoding.symmetrize, encoding.use_features
        for known, schema, store in self._stores:
            if known == layout and encoding.schema in (schema, store.schema or schema):
                return store
        options: dict[str, Any] = {"feature_dtype": self.feature_dtype, "memory": self.memory_bytes}
        store = open_store(self.source, self.store_dir, *layout, encoding.schema, encoding.fingerprint, **options)
        if self.task not in (None, store.task):
            raise InputError(f"data.task is {self.task}, and the task of {store.title} is {store.task}; leave it out.")
        if isinstance(self.source, Path) and store.num_features and not encoding.use_features:
            raise InputError(f"{store.path} is a store with features; leave data.use_features true.")
        if not encoding.symmetrize and not encoding.fitted and store.direction is not None:
            raise InputError(f"{store.path} is a store whose edges run both ways; leave data.symmetrize true.")
        store = store if self.stage_dir is None else staged(store, self.stage_dir)
        if store.num_bytes <= ALWAYS_VERIFIED:
            store.verify()
        self._stores.append((layout, encoding.schema, store))
        return store

    def _with_agreed_scaling(self, trained: Encoding, store: Store) -> Encoding:
        """Features that the user has scaled by hand, as from ``to_data``, are not scaled again."""
        given = self._standardize_given
        if not self.standardize and store.schema is None and trained.finds_scaled(store, beyond_doubt=not given):
            if not given:
                log.warning(
                    "Warning: the features look scaled already, so they are used as they are. "
                    "Pass standardize=True if they are raw, or standardize=False to silence this."
                )
            return replace(trained, standardize=False, scaling=None)
        if given and self.standardize != trained.standardize:
            raise InputError(
                f"data.standardize is {self.standardize}, but the checkpoint was trained with "
                f"{trained.standardize}; set it to that."
            )
        return trained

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
