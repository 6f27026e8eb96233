"""``magna-scale analyze``: one exact pass over the graph on the CPU, and one page about it."""

import logging
from typing import Any

import numpy as np
import torch
from jinja2 import Environment, PackageLoader, StrictUndefined

from magna_scale.analysis import sections
from magna_scale.analysis.statistics import AttentionStatistics
from magna_scale.cli.config import Config
from magna_scale.data.store import Store
from magna_scale.errors import NOT_FINITE, InputError, check_choice, check_count
from magna_scale.files import write_text
from magna_scale.inference.exact import exact_logits, is_plain_magna
from magna_scale.runs.provenance import checkpoint_warnings, destination_of, origin_of, restore, run_of
from magna_scale.runs.results import check_destination

log = logging.getLogger(__name__)

SPLITS = {"valid": "validation", "test": "test"}


def analyze(config: Config) -> None:
    run, (split, name, top) = run_of(config), (config.config[key] for key in ("split", "node", "top"))
    check_choice("split", split, SPLITS)
    check_count("top", top)
    destination = destination_of(config, run, "analysis.html")
    model, data = config.build_model(), config.datamodule
    restore(config, model)
    network, graph, store = model.network.eval(), data.graph, data.graph.store
    node = None if name is None else _number_of(name, store)
    if node is not None and not is_plain_magna(network):
        raise InputError(f"--node lists MAGNA's attention, and this is a {type(network).__name__}; leave it out.")
    check_destination(destination)
    warnings = list(checkpoint_warnings(config, run))
    for doubt in warnings:
        log.warning("Warning: %s.", doubt)

    scored = data.split(split)
    wanted = scored if node is None else np.union1d(scored, [node])
    statistics = AttentionStatistics(None if node is None else int(graph.locality[1][node]))
    logits = exact_logits(network, graph, wanted, data.chunk_size, budget=data.budget(), observe=statistics)[1]
    if not logits.isfinite().all():
        raise InputError(NOT_FINITE)
    predicted, labels = logits.argmax(1)[wanted.searchsorted(scored)], torch.from_numpy(store.labels[scored])

    names = [*store.classes, *range(store.num_classes, logits.size(1))]
    page: dict[str, Any] = {
        "origin": origin_of(config, model),
        "network": type(network).__name__,
        "store": store,
        "warnings": warnings,
        "training": sections.training(run.metrics, config.checkpoint["epoch"]),
        "split": SPLITS[split],
        "scored": len(scored),
        "accuracy": (predicted == labels).double().mean().item(),
        "classes": list(sections.classes(predicted, labels, names)),
        "blocks": [sections.block(block) for block in statistics.blocks.values()],
        "subgraph": len(statistics.subgraph),
        "node": None,
    }
    if node is not None and statistics.rows is not None:
        found = statistics.rows.result()
        found = found._replace(nodes=torch.from_numpy(graph.locality[0])[found.nodes])
        probability, prediction = logits[wanted.searchsorted(node)].softmax(0).max(0)
        page["node"] = {
            "name": name,
            "prediction": names[int(prediction)],
            "probability": probability.item(),
            "reach": len(found.nodes),
            "blocks": list(sections.node_lists(found, store, top)),
        }
    write_text(destination, _render(page))
    log.info("Wrote %s", destination)


def _number_of(name: str, store: Store) -> int:
    ids = store.ids()
    for number, each in enumerate(ids):
        if str(each) == name:
            return number
    first, last = str(ids[0]), str(ids[-1])
    raise InputError(f"{store.title} has no node {name!r}; name one of its ids, such as {first!r} or {last!r}.")


def _render(page: dict[str, Any]) -> str:
    templates = Environment(
        loader=PackageLoader("magna_scale.analysis", "."), autoescape=True, undefined=StrictUndefined
    )
    templates.filters.update(
        count="{:,}".format,
        share=lambda value, digits=1: "–" if value is None else f"{value:.{digits}%}",
    )
    return templates.get_template("page.html").render(page)
