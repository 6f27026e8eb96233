"""A trained network with all that it needs to classify the nodes of a graph. Nothing here imports Lightning."""

import logging
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn

from magna_scale.errors import InputError
from magna_scale.formats.checkpoint import KEY, dataset_doubt, load_weights, read_checkpoint, read_encoding
from magna_scale.formats.run_directory import RunDirectory
from magna_scale.graph.encoding import Encoding
from magna_scale.inference.evaluation import Request, evaluate
from magna_scale.inference.exact.budget import budget_of, free_gpu_bytes
from magna_scale.inference.open_graphs import OpenGraphs
from magna_scale.inference.predictions import Predictions
from magna_scale.inference.receptive_field import narrowed
from magna_scale.inference.smoothing import CorrectAndSmooth
from magna_scale.job.cuda import install_advice
from magna_scale.job.ranks import Ranks
from magna_scale.nn.networks import build_network, evaluating
from magna_scale.readers.tables.options import Tables
from magna_scale.settings.data import DataSettings
from magna_scale.settings.roles import restorable

if TYPE_CHECKING:
    from torch_geometric.data import Data

log = logging.getLogger(__name__)


class Predictor:
    """Classifies nodes as ``magna-scale predict`` does. ``magna_scale.load`` makes one.

    Attributes:
        network: The torch module. It takes encoded features, and not raw ones.
    """

    def __init__(
        self,
        network: nn.Module,
        encoding: Encoding,
        data: dict[str, Any],
        smoothing: CorrectAndSmooth | None,
        doubt: str | None = None,
    ) -> None:
        """``doubt`` says why the training graph's place is not certain."""
        self.network, self._encoding, self._smoothing = network, encoding, smoothing
        self._doubt = doubt
        labelled = smoothing is not None or encoding.label_input or not encoding.num_features
        self._graphs = OpenGraphs(data, encoding, labelled)
        limits = "store_dir", "chunk_size", "scratch_dtype"
        self._limits = DataSettings(**{name: data[name] for name in limits if name in data})

    @property
    def classes(self) -> list[str | int]:
        """The name of each column of the probabilities, or of the numeric targets."""
        return list(self._encoding.task.classes)

    def predict(
        self,
        graph: "str | os.PathLike | Data | None" = None,
        nodes: Iterable[Any] | None = None,
        embeddings: bool = False,
    ) -> Predictions:
        """Classify nodes, exactly as one pass over the whole graph would.

        Args:
            graph: A folder of tables, a dataset's name, or a PyG ``Data`` with raw features in the order of the
                training columns. None is the training graph. It needs labels only if they are the network's input,
                or for Correct & Smooth.
            nodes: Your ids, or row numbers for a ``Data``. The result keeps their order. None takes every node.
                With node types, an id is of the labelled type unless it comes as a pair (type, id), and None takes
                the other types only for ``embeddings``.
            embeddings: Also return the output of MAGNA's last block.
        """
        if graph is None and self._doubt is not None:
            raise InputError(f"{self._doubt}. Pass one of them to predict.")
        opened, device = self._graphs.get(graph), next(self.network.parameters()).device
        count = opened.graph.store.type_starts[-1 if embeddings else 1]
        numbers = np.arange(count) if nodes is None else opened.ids.numbers(nodes)
        distinct, rows = np.unique(numbers, return_inverse=True)
        budget = budget_of(self._limits, free_gpu_bytes(device) if device.type == "cuda" else math.inf)
        request = Request(opened.graph, distinct, self._limits.chunk_size, budget)
        if self._smoothing is None:  # which takes its scale from all training nodes
            request = narrowed(request, self.network)
        with evaluating(self.network):
            outputs = evaluate(
                self.network,
                request,
                Ranks(),
                width=opened.graph.task.width,
                smoothing=self._smoothing,
                embeddings=embeddings,
            )
        return Predictions._of([outputs], opened.graph, opened.ids.ids[numbers], numbers, rows)


def load(path: str | os.PathLike, device: str | torch.device = "cpu") -> Predictor:
    """The predictor of a run directory's best.ckpt, or of a checkpoint file, with its network on ``device``."""
    if torch.device(device).type == "cuda" and not torch.cuda.is_available():
        raise InputError(f"device is {device!r}, but torch {torch.__version__} finds no GPU. {install_advice()}")
    file = Path(path).expanduser()
    if file.is_dir():
        run = RunDirectory(file)
        if not (file := run.best).exists():
            remedy = f"Name {run.last}" if run.last.exists() else "Name a run directory or a checkpoint file"
            raise InputError(f"There is no {file}. {remedy} instead.")
        if run.read_status().get("finished") is False:
            log.warning("Warning: the run in %s has not finished.", run.path)
    checkpoint = read_checkpoint(file)
    config = restorable(checkpoint[KEY]["config"])
    if "model" not in config:
        raise InputError(
            f"{file} does not say how to build its network. Train with `magna-scale fit`, "
            "or use NodeClassifier.load_from_checkpoint(path, network=...) with a Trainer."
        )
    with torch.random.fork_rng(devices=[]):
        network = build_network(config["model"]["network"])
    load_weights(network, checkpoint)
    data = config.get("data", {})
    kept = "dataset", "task", "feature_file", "root", "store_dir", "chunk_size", "feature_dtype", "scratch_dtype"
    data = {name: data[name] for name in kept if name in data} | {"tables": Tables(**data.get("tables", {}))}
    smoothing = CorrectAndSmooth.from_settings(config.get("correct_and_smooth", {}))
    encoding = read_encoding(checkpoint)
    if not encoding.task.width:  # an older checkpoint of a network that was not told its number of classes
        encoding = OpenGraphs(data, encoding, labelled=True).get(None).graph.encoding
    return Predictor(network.to(device).eval(), encoding, data, smoothing, dataset_doubt(checkpoint, file))
