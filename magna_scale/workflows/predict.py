"""The command ``predict``. Rank 0 writes the file, and gets the others' rows a piece at a time."""

import logging
from collections import deque
from collections.abc import Iterator

import torch

from magna_scale.errors import InputError
from magna_scale.files import check_space
from magna_scale.inference.evaluation import Outputs, check_has_embeddings
from magna_scale.inference.exact.budget import FLOAT
from magna_scale.inference.prediction_files import write_predictions
from magna_scale.inference.predictions import Predictions
from magna_scale.ops.native.memory import machine_bytes
from magna_scale.progress import progress_bar
from magna_scale.settings.resolve import Layers
from magna_scale.workflows.scoring import Scoring

log = logging.getLogger(__name__)

PIECES_IN_BUDGET = 16  # a piece is copied a few times on its way to the file
MOST_PIECE_BYTES = 2**28
ID_BYTES = 128


def predict(layers: Layers, *, ckpt_path: str | None = None, out: str | None = None, embeddings: bool = False) -> None:
    """Predict for every node with a checkpoint, and write predictions.parquet, or a CSV file.

    Args:
        ckpt_path: The checkpoint. It supplies the model and data settings; flags win.
        out: The file or folder for the result, instead of the checkpoint's run directory.
        embeddings: Also write each node's output of the last block.
    """
    scoring = Scoring("predict", layers, ckpt_path, out, ["predictions.parquet", "predictions.csv"], None)
    network = scoring.predictor.network
    data = scoring.predictor.data
    ranks = scoring.ranks
    if embeddings:
        check_has_embeddings(network)
        if data.evaluation != "exact":
            raise InputError("--embeddings needs data.evaluation exact; set that, or leave it out.")
    count = scoring.graph.store.type_starts[-1 if embeddings else 1]  # the types without labels have only embeddings
    row_bytes = FLOAT * (scoring.graph.task.width + embeddings * getattr(network, "hidden_channels", 0))
    piece_bytes = min(data.memory_bytes / PIECES_IN_BUDGET, MOST_PIECE_BYTES)
    step = ranks.broadcast(max(int(piece_bytes / (row_bytes + ID_BYTES)), 1))
    ranks.run_on_rank_zero(lambda: _check_room(scoring, count * row_bytes, in_pieces=step < count))
    ours = scoring.summaries(lambda each: each._replace(nodes=each.nodes.cpu(), values=each.values.cpu()), embeddings)

    spans = [slice(start, min(start + step, count)) for start in range(0, count, step)]
    gathered = ((span, ranks.gather([each.between(span.start, span.stop) for each in ours])) for span in spans)

    def write() -> None:
        try:
            write_predictions(scoring.destination, _pieces(scoring, gathered, count), scoring.graph, scoring.origin())
        finally:
            deque(gathered if ranks.size > 1 else (), maxlen=0)  # after a failure, the others are still sending

    if ranks.rank > 0:
        deque(gathered, maxlen=0)
    ranks.run_on_rank_zero(write)
    log.info("Wrote %s", scoring.destination)


def _pieces(
    scoring: Scoring, gathered: Iterator[tuple[slice, list[list[Outputs]]]], count: int
) -> Iterator[Predictions]:
    graph = scoring.graph
    with progress_bar("Writing predictions", count, " nodes") as bar:
        for span, shares in gathered:
            outputs = [each for share in shares for each in share]
            nodes = torch.cat([each.nodes for each in outputs]).sort().values.numpy()
            if len(nodes):
                yield Predictions.from_outputs(outputs, graph, graph.store.ids(span)[nodes - span.start], nodes)
            bar.update(span.stop - span.start)


def _check_room(scoring: Scoring, size: int, in_pieces: bool) -> None:
    if in_pieces:
        remedy = "Name a folder on a larger disk in --out."
        check_space(scoring.destination.parent, size, "Writing the predictions", remedy)
    held = 2 * size / scoring.ranks.size
    if scoring.predictor.data.evaluation == "sampled" and held > machine_bytes():
        raise InputError(
            f"Sampled predictions stay in memory, and need {held / 1e9:.3g} GB for each rank. "
            "Set data.evaluation to exact, which keeps them on disk."
        )
