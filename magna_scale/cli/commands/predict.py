"""``magna-scale predict``."""

import logging

import torch

from magna_scale.cli.config import Config
from magna_scale.cli.scoring import Scoring
from magna_scale.errors import InputError
from magna_scale.inference.evaluation import check_has_embeddings
from magna_scale.inference.predictions import Predictions
from magna_scale.runs.predictions import write_predictions

log = logging.getLogger(__name__)


def predict(config: Config) -> None:
    scoring, embeddings = Scoring(config, "predictions.parquet", ".csv"), config.config.embeddings
    if embeddings:
        check_has_embeddings(scoring.network)
        if config.data.evaluation != "exact":
            raise InputError("--embeddings needs data.evaluation exact; set that, or leave it out.")
    outputs = scoring.summaries(
        lambda each: each._replace(nodes=each.nodes.cpu(), values=each.values.cpu()), embeddings
    )

    def write() -> None:
        graph, nodes = scoring.graph, torch.cat([each.nodes for each in outputs]).sort().values
        found = Predictions._of(outputs, graph, graph.store.ids()[nodes.numpy()])
        outputs.clear()
        answers = {"node_id": found.ids, "prediction": found.predictions}
        results = {"probabilities": found.probabilities} | (
            {} if found.embeddings is None else {"embedding": found.embeddings}
        )
        write_predictions(scoring.destination, answers, results, graph, scoring.origin())
        log.info("Wrote %s", scoring.destination)

    scoring.ranks.run_on_rank_zero(write)
