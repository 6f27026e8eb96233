"""``magna-scale validate``, ``test`` and ``predict``."""

import logging
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from magna_scale.cli.config import Config
from magna_scale.cli.keys import METRICS
from magna_scale.data.readers.ogb import OGBSource
from magna_scale.errors import NOT_FINITE, InputError
from magna_scale.inference.exact import is_plain_magna
from magna_scale.runs.predictions import write_predictions
from magna_scale.runs.provenance import checkpoint_warnings, destination_of, origin_of, restore, run_of
from magna_scale.runs.ranks import Ranks
from magna_scale.runs.results import check_destination, write_scores
from magna_scale.tasks.ogb_evaluator import official_score
from magna_scale.training.refining import Refining
from magna_scale.training.trainer import build_trainer

log = logging.getLogger(__name__)

# Each command's default file, and its other formats.
RESULT_FILES = {"validate": ["validate.json"], "test": ["test.json"], "predict": ["predictions.parquet", ".csv"]}


def evaluate(config: Config) -> None:
    run = run_of(config)
    destination = destination_of(config, run, *RESULT_FILES[config.command])
    trainer, data = build_trainer(config), config.datamodule
    model, store = config.build_model(), data.graph.store
    if data.evaluation == "sampled":
        data.prepare_data()
    ranks = Ranks(trainer)
    ranks.run_on_rank_zero(lambda: check_destination(destination))
    restore(config, model)
    if config.smoothing is not None:
        backend = getattr(model.network, "backend", "auto")
        model.refine = Refining(config.smoothing, ranks, trainer.strategy.root_device, backend)

    for doubt in checkpoint_warnings(config, run) if ranks.rank == 0 else []:
        log.warning("Warning: %s.", doubt)
    origin = origin_of(config, model)
    if config.command == "predict":
        if config.config.embeddings:
            if not is_plain_magna(model.network):
                raise InputError(
                    f"--embeddings needs MAGNA, and this is a {type(model.network).__name__}; leave it out."
                )
            if data.evaluation != "exact":
                raise InputError("--embeddings needs data.evaluation exact; set that, or leave it out.")
            model.embeddings = []
        batches: Any = trainer.predict(model, datamodule=data)
        shares = {"probabilities": ranks.gather([(batch["node_id"], batch["probabilities"]) for batch in batches])}
        if model.embeddings is not None:
            shares["embedding"] = ranks.gather(model.embeddings)
        ranks.run_on_rank_zero(lambda: write_predictions(destination, store, *_in_order(shares), origin))
    else:
        model.answers = [] if isinstance(data.source, OGBSource) else None
        getattr(trainer, config.command)(model, datamodule=data, verbose=False)
        if not math.isfinite(model.scores["loss"]):
            raise InputError(NOT_FINITE)
        if model.answers is not None and (answers := ranks.gather(torch.cat(model.answers, 1))):
            origin["ogb"] = official_score(store.name, *torch.cat(answers, 1))
        ranks.run_on_rank_zero(lambda: write_scores(destination, model.scores, origin))
        name = "Test" if config.command == "test" else "Validation"
        accuracy, nodes = model.scores["accuracy"], model.scores["nodes"]
        how = data.evaluation + ", after Correct & Smooth" * (config.smoothing is not None)
        log.info(f"{name} accuracy on {store.title}: {accuracy:.2%} of {nodes:,} nodes, {how}.")
        if store.schema is not None or model.monitor != "accuracy":
            others = [f"{title} {model.scores[key]:.2%}" for key, title in METRICS.items() if key in model.scores]
            log.info(f"{name} {', '.join(others[1:])}.")
    log.info("Wrote %s", destination)


def _in_order(shares: dict[str, list[list[tuple[Tensor, Tensor]]]]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """From each rank's pairs of nodes and rows to the rising nodes, and each result's rows in that order."""
    results = {}
    for name, ranks in shares.items():
        nodes, rows = map(torch.cat, zip(*(pair for pairs in ranks for pair in pairs), strict=True))
        nodes, order = nodes.sort()
        results[name] = rows[order].float().numpy()
    if not np.isfinite(results["probabilities"]).all():
        raise InputError(NOT_FINITE)
    return nodes.numpy(), results
