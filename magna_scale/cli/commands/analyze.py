"""``magna-scale analyze``."""

import logging

from magna_scale.cli.config import Config
from magna_scale.cli.scoring import Scoring
from magna_scale.errors import InputError, check_choice, check_count
from magna_scale.files import write_text
from magna_scale.graph.ids import NodeIds
from magna_scale.inference.exact.in_memory import is_plain_magna
from magna_scale.workflows.analyze import page, sections

log = logging.getLogger(__name__)

SPLITS = {"valid": "validation", "test": "test"}


def analyze(config: Config) -> None:
    split, name, top = (config.config[key] for key in ("split", "node", "top"))
    check_choice("split", split, SPLITS)
    check_count("top", top)
    scoring = Scoring(config, "analysis.html")
    network = scoring.network.eval()
    node = None if name is None else int(NodeIds(scoring.graph.store).numbers([name])[0])
    if node is not None and not is_plain_magna(network):
        raise InputError(f"--node lists MAGNA's attention, and this is a {type(network).__name__}; leave it out.")
    about_the_run = {
        "origin": scoring.origin(),
        "warnings": scoring.warnings,
        "training": sections.training(scoring.run.metrics, config.checkpoint["epoch"], scoring.graph.task),
        "split": SPLITS[split],
    }
    write_text(scoring.destination, page.render(about_the_run | page.measure(network, config.data, split, node, top)))
    log.info("Wrote %s", scoring.destination)
