"""The rules by which ``auto`` chooses settings from a graph.

They read only the graph and the values of other keys, so every machine chooses alike. The user's keys win over them.
"""

import json
import math
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from magna_scale.graph.graph import Graph
from magna_scale.migrate import class_defaults
from magna_scale.settings.keys import DEFAULTS, MAGNA, NEIGHBOR_SAMPLER, Settings, prefixed, section_of
from magna_scale.settings.layers import merged
from magna_scale.settings.parser import Parser
from magna_scale.settings.resolve import resolve

HEADS = 4
STEPS = 200
VALIDATIONS = 40
LEAST_EPOCHS = 10
WHOLE_GRAPH_WORK = 1_500_000  # a step on the whole of such a graph takes about half a second on two cores
FEW_LABELS = 1000
MANY_LABELS = 30_000
LABELS_A_FEATURE = 2  # with fewer, a network can learn the training nodes by heart
WIDE = 256  # features
SAMPLE_ROWS = 4096
FULL_GRAPH_SAMPLER = "magna_scale.FullGraphSampler"
DEEP_BLOCK_ARGUMENTS = ("layer_norm", "feed_forward", "expansion")  # a shallow block would ignore them


class Choice(NamedTuple):
    reason: str
    settings: Settings


def choose(graph: Graph, parser: Parser, layers: Sequence[Settings]) -> list[Choice]:
    """The choices for a graph, beside the user's ``layers``."""
    settings = resolve(parser, layers)
    train = graph.split("train")
    visible = graph.visible_to("train")
    filled = _filled_features(visible)
    whole = _fits_in_one_batch(visible, filled) and _allows_whole_graph(layers)
    batch_size = len(train) if whole else _batch_size(len(train))
    size = f"{visible.store.num_nodes:,} nodes and {len(visible.store.col):,} edges"
    choices = [_scaling(visible)]
    if settings["model.network"] == MAGNA:
        choices.append(_network(visible, filled, settings))
    if whole:
        choices.append(Choice(size, {"data.sampler": FULL_GRAPH_SAMPLER}))
    elif settings["data.sampler"] == NEIGHBOR_SAMPLER:
        choices.append(Choice(size, _neighbor_batches(visible, batch_size, layers)))
    in_effect = resolve(parser, layers, chosen=merged(choice.settings for choice in choices))
    steps_an_epoch = _steps_an_epoch(in_effect, len(train))
    return [*choices, _length(steps_an_epoch, settings), _monitor(graph)]


def describe(title: str, settings: Settings) -> str:
    """A line that lists settings, with each section's name once."""
    words = []
    previous = None
    for key, value in settings.items():
        section, _, name = key.rpartition(".")
        text = value.removeprefix("magna_scale.") if isinstance(value, str) else json.dumps(value)
        words.append(f"{name if section == previous else key}={text}")
        previous = section
    return textwrap.fill(f"{title}: {', '.join(words)}", 120, subsequent_indent="    ")


def _scaling(graph: Graph) -> Choice:
    scalable = graph.store.num_features or graph.edge_dim
    return Choice("each kind of column", {"data.standardize": True, "data.keep_zeros": True} if scalable else {})


def _network(graph: Graph, filled: float, settings: Settings) -> Choice:
    labels = len(graph.store.splits["train"])
    wide = graph.num_features >= WIDE
    scarce = labels < min(max(FEW_LABELS, LABELS_A_FEATURE * graph.num_features), MANY_LABELS)
    words = wide and 2 * filled < graph.num_features and not graph.label_input
    defaults = class_defaults(MAGNA)
    plain_blocks = all(settings[f"model.network.{name}"] == defaults[name] for name in DEEP_BLOCK_ARGUMENTS)
    if scarce and words and plain_blocks and _neighbors_agree(graph):
        return Choice(f"{labels:,} training labels on sparse features", _one_block(graph, labels < FEW_LABELS))
    dropout = _dropout(labels, wide)
    network = {"heads": HEADS, "hops": 3, "alpha": 0.15, "dropout": dropout}
    if wide:
        network |= {"input_dropout": dropout if scarce else min(dropout, 0.2), "edge_dropout": 0.3}
    return Choice(f"{labels:,} training labels", prefixed("model.network", network))


def _dropout(labels: int, wide: bool) -> float:
    if labels > MANY_LABELS:
        return 0.1
    return 0.5 if wide or labels < FEW_LABELS else 0.2


def _one_block(graph: Graph, shallow: bool) -> Settings:
    """For words that could tell every training node apart: a small network, with much dropout and weight decay."""
    settings: Settings = {}
    network = {"num_layers": 1, "heads": HEADS, "dropout": 0.5, "edge_dropout": 0.3}
    if shallow:
        network |= {"shallow": True, "hops": 10, "alpha": 0.1, "share_weights": True, "degree_normalization": True}
        network |= {"attention_scale": 0.2, "input_dropout": 0.5, "node_dropout": 0.5}
    else:
        network |= {"hops": 4, "alpha": 0.15, "attention_scale": 0.3, "input_dropout": 0.7, "node_dropout": 0.3}
    if shallow and not graph.store.node_types:  # beside rows that sum to 1, the 1 that marks a type would drown all
        settings["data.normalize_rows"] = True
    settings |= prefixed("model.network", network)
    return settings | {"optimizer": "torch.optim.Adam", "optimizer.weight_decay": 0.0005 if shallow else 0.005}


def _fits_in_one_batch(graph: Graph, filled: float) -> bool:
    work = len(graph.store.col) + graph.store.num_nodes * (10 + filled / 20)
    return work <= WHOLE_GRAPH_WORK and not graph.label_input


def _allows_whole_graph(layers: Sequence[Settings]) -> bool:
    """Whether that sampler would be the one in effect, and be left with no argument that it cannot take."""
    outcome = merged([DEFAULTS, {"data.sampler": FULL_GRAPH_SAMPLER}, *layers])
    return outcome["data.sampler"].endswith("FullGraphSampler") and not section_of(outcome, "data.sampler")


def _batch_size(labels: int) -> int:
    """The power of two that makes about 20 batches."""
    return min(2 ** max(round(math.log2(labels / 20)), 4), 4096)


def _neighbor_batches(graph: Graph, batch_size: int, layers: Sequence[Settings]) -> Settings:
    settings: Settings = {"data.sampler.batch_size": batch_size}
    in_effect = int(merged([DEFAULTS, settings, *layers]).get("data.sampler.batch_size", batch_size))
    if graph.label_input and 4 * in_effect <= len(graph.store.splits["train"]):  # or too few labels would be left
        settings["data.hidden_share"] = 1.0
    return settings


def _steps_an_epoch(settings: Settings, labels: int) -> int:
    arguments = section_of(settings, "data.sampler")
    if "batch_size" not in arguments:
        return 1
    return math.ceil(int(arguments.get("num_parts", labels)) / int(arguments["batch_size"]))


def _length(steps_an_epoch: int, settings: Settings) -> Choice:
    epochs = max(math.ceil(STEPS / steps_an_epoch), LEAST_EPOCHS)
    interval = max(epochs // VALIDATIONS, 1)
    length = {
        "trainer.max_epochs": epochs,
        "trainer.check_val_every_n_epoch": interval,
        "early_stopping.patience": math.ceil(epochs / interval / 2),
    }
    if settings["trainer.max_steps"] != -1:  # the epochs must not end the run sooner
        del length["trainer.max_epochs"]
    return Choice(f"about {epochs * steps_an_epoch:,} steps", length)


def _monitor(graph: Graph) -> Choice:
    monitor = graph.task.suited_monitor(graph.training_labels(), graph.store.labels[graph.store.splits["valid"]])
    is_usual = monitor == next(iter(graph.task.metrics))
    return Choice("the balance of the labels", {} if is_usual else {"model.monitor": monitor})


def _filled_features(graph: Graph) -> float:
    """How many of a node's features are not 0, on average."""
    store = graph.store
    nodes = store.visible_nodes().nonzero()[0]
    sample = nodes[:: math.ceil(len(nodes) / SAMPLE_ROWS)]
    entries = np.count_nonzero(store.dense.rows(sample))
    if store.sparse is not None:
        entries += store.sparse.rows(sample).nnz
    return entries / len(sample)


def _neighbors_agree(graph: Graph) -> bool:
    """Whether at least half of the edges between training nodes join like labels. Under ten edges tell nothing."""
    store = graph.store
    train = store.splits["train"]
    neighbors = [store.col[store.rowptr[node] : store.rowptr[node + 1]] for node in train]
    src = np.concatenate(neighbors)
    dst = train.repeat(list(map(len, neighbors)))
    between = np.flatnonzero(store.in_split("train", src) & (src != dst))
    between = between[:: len(between) // SAMPLE_ROWS + 1]
    dst_labels = graph.task.as_inputs(store.labels[dst[between]])
    src_labels = graph.task.as_inputs(store.labels[src[between]])
    return len(between) < 20 or 2 * (dst_labels * src_labels).sum() >= (dst_labels * dst_labels).sum()
