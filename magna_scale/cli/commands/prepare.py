"""``magna-scale prepare``."""

import logging
from pathlib import Path

from magna_scale.cli.config import Config
from magna_scale.readers.datasets import LEAST_MEMORY
from magna_scale.readers.tables.options import TableError
from magna_scale.readers.tables.problems import all_problems, unused_note
from magna_scale.readers.tables.source import TableSource

log = logging.getLogger(__name__)


def prepare(config: Config) -> None:
    data = config.data
    if config.config["download_only"]:
        if not isinstance(data.source, Path):
            data.source.download()
        log.info(
            "%s needs no further download. Run prepare without --download_only to convert it.",
            data.dataset,
        )
        return
    tables = data.source if isinstance(data.source, TableSource) else None
    try:
        store = data.graph.store
    except TableError as error:
        if tables is None:
            raise
        raise all_problems(tables, error, data.store_dir, max(data.memory_bytes, LEAST_MEMORY)) from error
    store.verify()
    if len(store.splits["train"]):
        data.training_labels()
    data.graph_for("valid")
    data.sampler.prepare(data.training_graph.store)
    lines = [store.summary(), *store.notes, *([] if tables is None else unused_note(tables))]
    log.info("\n".join([*lines, "Every byte of the store is verified.", f"Store: {store.path}"]))
