"""``magna-scale prepare``."""

import logging
from pathlib import Path

from magna_scale.cli.config import Config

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
    (store := data.graph.store).verify()
    data.sampler.prepare(store)
    log.info("\n".join([store.summary(), *store.notes, "Every byte of the store is verified.", f"Store: {store.path}"]))
