"""``magna-scale predict``. Rank 0 writes the file, and gets the others' rows a run of nodes at a time."""

import logging
from contextlib import ExitStack
from functools import partial

import torch

from magna_scale.cli.config import Config
from magna_scale.cli.scoring import Scoring
from magna_scale.errors import InputError
from magna_scale.files import check_space, temporary_beside
from magna_scale.formats.prediction_files import PredictionsWriter
from magna_scale.inference.evaluation import Outputs, check_has_embeddings
from magna_scale.inference.exact.budget import FLOAT
from magna_scale.inference.predictions import Predictions
from magna_scale.ops.native.memory import machine_bytes
from magna_scale.progress import progress_bar

log = logging.getLogger(__name__)

RUNS_IN_BUDGET = 16  # a run of nodes is copied a few times on its way to the file
ID_BYTES = 128


def predict(config: Config) -> None:
    scoring, embeddings = Scoring(config, "predictions.parquet", ".csv"), config.config.embeddings
    if embeddings:
        check_has_embeddings(scoring.network)
        if config.data.evaluation != "exact":
            raise InputError("--embeddings needs data.evaluation exact; set that, or leave it out.")
    ranks, graph, path = scoring.ranks, scoring.graph, scoring.destination
    count = graph.store.type_starts[-1 if embeddings else 1]  # the types without labels have only their embeddings
    row_bytes = FLOAT * (graph.task.width + embeddings * getattr(scoring.network, "hidden_channels", 0))
    step = min(config.data.memory_bytes / RUNS_IN_BUDGET / (row_bytes + ID_BYTES), count)
    step = ranks.broadcast(max(int(step), 1))
    ranks.run_on_rank_zero(lambda: _check_room(scoring, count * row_bytes, in_pieces=step < count))
    ours = scoring.summaries(lambda each: each._replace(nodes=each.nodes.cpu(), values=each.values.cpu()), embeddings)
    with ExitStack() as stack:
        folder = None
        if step < count and ranks.rank == 0:
            folder = stack.enter_context(temporary_beside(path))
        writer = PredictionsWriter(path, graph, folder)
        bar = stack.enter_context(progress_bar("Writing predictions", count, " nodes", shown=folder is not None))
        for start in range(0, count, step):
            stop = min(start + step, count)
            whole = step == graph.store.num_nodes
            shares = ranks.gather(ours if whole else [each.between(start, stop) for each in ours])
            ranks.run_on_rank_zero(partial(_add, writer, shares, slice(start, stop)))
            bar.update(stop - start)
        if ranks.rank == 0:  # the others do not wait, since this may outlast their timeout
            writer.finish(scoring.origin())
            log.info("Wrote %s", path)


def _check_room(scoring: Scoring, size: int, in_pieces: bool) -> None:
    if in_pieces:
        remedy = "Name a folder on a larger disk in --out."
        check_space(scoring.destination.parent, 2 * size, "Writing the predictions", remedy)
    if scoring.config.data.evaluation == "sampled" and (held := 2 * size / scoring.ranks.size) > machine_bytes():
        raise InputError(
            f"Sampled predictions stay in memory, and need {held / 1e9:.3g} GB for each rank. "
            "Set data.evaluation to exact, which keeps them on disk."
        )


def _add(writer: PredictionsWriter, shares: list[list[Outputs]], span: slice) -> None:
    outputs = [each for share in shares for each in share]
    if len(nodes := torch.cat([each.nodes for each in outputs]).sort().values.numpy()):
        found = Predictions._of(outputs, writer.graph, writer.graph.store.ids(span)[nodes - span.start], nodes)
        for each in (outputs, *shares):
            each.clear()
        writer.add(found.ids, found._estimates, found.embeddings, found.node_types)
