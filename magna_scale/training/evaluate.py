"""``magna-scale validate``, ``test`` and ``predict``."""

import logging
import math
from pathlib import Path
from typing import Any

import torch

from magna_scale.data.ogb import OGBSource
from magna_scale.errors import NOT_FINITE, InputError
from magna_scale.evaluation.official import official_score
from magna_scale.evaluation.results import check_destination, write_predictions, write_scores
from magna_scale.training.config import Config
from magna_scale.training.ranks import Ranks
from magna_scale.training.refining import Refining
from magna_scale.training.restoring import destination_of, doubts, origin_of, restore, run_of
from magna_scale.training.trainer import build_trainer

log = logging.getLogger(__name__)

RESULT_FILES = {"validate": "validate.json", "test": "test.json", "predict": "predictions.parquet"}


def evaluate(config: Config) -> None:
    run = run_of(config)
    destination = destination_of(config, run, RESULT_FILES[config.command])
    trainer, data = build_trainer(config), config.datamodule
    model, store = config.build_model(), data.graph.store
    if data.evaluation == "sampled":
        data.prepare_data()
    ranks = Ranks(trainer)
    ranks.first_does(lambda: check_destination(destination))
    restore(config, model)
    if config.smoothing is not None:
        backend = getattr(model.network, "backend", "auto")
        model.refine = Refining(config.smoothing, ranks, trainer.strategy.root_device, backend)

    for doubt in doubts(config, run) if ranks.rank == 0 else []:
        log.warning("Warning: %s.", doubt)
    origin = origin_of(config, model)
    if config.command == "predict":
        shares: Any = ranks.gather(trainer.predict(model, datamodule=data))
        ranks.first_does(lambda: _write_predictions(destination, shares, origin))
    else:
        model.answers = [] if isinstance(data.source, OGBSource) else None
        getattr(trainer, config.command)(model, datamodule=data, verbose=False)
        if not math.isfinite(model.scores["loss"]):
            raise InputError(NOT_FINITE)
        if model.answers is not None and (answers := ranks.gather(torch.cat(model.answers, 1))):
            origin["ogb"] = official_score(store.name, *torch.cat(answers, 1))
        ranks.first_does(lambda: write_scores(destination, model.scores, origin))
        name = "Test" if config.command == "test" else "Validation"
        accuracy, nodes = model.scores["accuracy"], model.scores["nodes"]
        how = data.evaluation + ", after Correct & Smooth" * (config.smoothing is not None)
        log.info(f"{name} accuracy on {store.title}: {accuracy:.2%} of {nodes:,} nodes, {how}.")
    log.info("Wrote %s", destination)


def _write_predictions(path: Path, shares: list[list[dict[str, torch.Tensor]]], origin: dict[str, Any]) -> None:
    batches = [batch for share in shares for batch in share]
    nodes, probabilities = (torch.cat([batch[key] for batch in batches]) for key in ("node_id", "probabilities"))
    write_predictions(path, nodes.numpy(), probabilities.float().numpy(), origin)
