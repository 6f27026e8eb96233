"""The settings that follow from a graph, for a command that names neither its network nor its sampler.

The rules depend on nothing but the graph and the user's keys, so every machine chooses alike. See docs/training.md.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from magna_scale.graph.graph import Graph
from magna_scale.sampling.neighbor import NeighborSampler
from magna_scale.settings.data import DataSettings

Keys = dict[str, Any]  # as in flags

HEADS = 4
STEPS, VALIDATIONS, LEAST_EPOCHS = 200, 40, 10
WHOLE_GRAPH_WORK = 1_500_000  # a step on the whole of such a graph takes about half a second on two cores
FEW_LABELS, MANY_LABELS = 1000, 30_000
LABELS_A_FEATURE = 2  # with fewer, a network can learn the training nodes by heart
WIDE = 256  # features
SAMPLE_ROWS = 4096

# Setting any of these keeps the rule from acting, since it would change what they mean.
LENGTH_KEYS = "trainer.max_epochs", "trainer.max_steps"
VALIDATION_KEYS = "trainer.val_check_interval", "trainer.limit_val_batches", "trainer.callbacks", "lr_scheduler"
STEP_KEYS = "trainer.val_check_interval", "trainer.limit_train_batches", "trainer.accumulate_grad_batches"
BATCH_KEYS = "data.sampler", "data.hidden_share", "data.evaluation", "data.sampled_validation", *STEP_KEYS
BLOCK_KEYS = [f"model.network.{name}" for name in ("shallow", "layer_norm", "feed_forward", "expansion")]


class Choice(NamedTuple):
    reason: str
    keys: Keys


def choose(data: DataSettings, epochs: int | None, is_set: Callable[[str], bool]) -> list[Choice]:
    """``is_set`` tells whether the user has set a key, or one beneath it. ``epochs`` is their limit, if any."""
    rules = _Rules(data, epochs, lambda *keys: any(map(is_set, keys)))
    choices = [*rules.scaling(), *rules.network(), *rules.batches_and_length(), *rules.monitor()]
    left = [Choice(reason, {key: x for key, x in keys.items() if not is_set(key)}) for reason, keys in choices]
    return [choice for choice in left if choice.keys]


class _Rules:
    def __init__(self, data: DataSettings, epochs: int | None, sets: Callable[..., bool]) -> None:
        self.data, self.epochs, self.sets = data, epochs, sets
        self.train = data.split("train")
        self.graph = data.training_graph
        self.store = self.graph.store
        visible = self.store.visible_nodes().nonzero()[0]
        sample = visible[:: math.ceil(len(visible) / SAMPLE_ROWS)]
        entries = np.count_nonzero(self.store.features[sample])
        if self.store.sparse is not None:
            entries += self.store.sparse.rows(sample).nnz
        self.filled = entries / len(sample)  # features a node that are not 0
        self.wide = self.graph.num_features >= WIDE

    def scaling(self) -> Iterator[Choice]:
        scalable = self.store.num_features or self.graph.edge_dim
        if scalable and not self.sets("data.standardize", "data.normalize_rows", "data.feature_power"):
            yield Choice("each kind of column", {"data.standardize": True, "data.keep_zeros": True})

    def network(self) -> Iterator[Choice]:
        labels, features = len(self.train), self.graph.num_features
        scarce = labels < min(max(FEW_LABELS, LABELS_A_FEATURE * features), MANY_LABELS)
        words = self.wide and 2 * self.filled < features and not self.graph.label_input
        free = not self.sets(*BLOCK_KEYS, "optimizer.class_path")
        if scarce and words and free and _neighbors_agree(self.graph, self.train):
            # Beside rows that sum to 1, the 1 that marks a node's type would drown all else.
            keys: Keys = {"data.normalize_rows": True} if labels < FEW_LABELS and not self.store.node_types else {}
            yield Choice(f"{labels:,} training labels on sparse features", keys | _one_block(labels < FEW_LABELS))
            return
        strength = 0.1 if labels > MANY_LABELS else 0.5 if self.wide or labels < FEW_LABELS else 0.2
        keys = _network(heads=HEADS, hops=3, alpha=0.15, dropout=strength)
        if self.wide:
            keys |= _network(input_dropout=strength if scarce else min(strength, 0.2), edge_dropout=0.3)
        yield Choice(f"{labels:,} training labels", keys)

    def batches_and_length(self) -> Iterator[Choice]:
        store, sampler = self.store, self.data.sampler
        assert isinstance(sampler, NeighborSampler)
        size = f"{store.num_nodes:,} nodes and {len(store.col):,} edges"
        work = len(store.col) + store.num_nodes * (10 + self.filled / 20)
        long_enough = not self.sets("trainer.max_epochs") or (self.epochs or 0) >= STEPS / 2
        if work <= WHOLE_GRAPH_WORK and long_enough and not self.sets(*BATCH_KEYS) and not self.graph.label_input:
            batch_size = len(self.train)
            yield Choice(size, {"data.sampler.class_path": "magna_scale.FullGraphSampler"})
        else:
            batch_size, label_input = sampler.batch_size, self.graph.label_input
            keys: Keys = {}
            if not self.sets("data.sampler.batch_size", *STEP_KEYS) and (label_input or not self.sets(*LENGTH_KEYS)):
                batch_size = min(2 ** max(round(math.log2(len(self.train) / 20)), 4), 4096)
                keys["data.sampler.batch_size"] = batch_size
            if label_input and 4 * batch_size <= len(self.train):  # or too few labels would be left to learn from
                keys["data.hidden_share"] = 1.0
            yield Choice(size, keys)
        if not self.sets(*LENGTH_KEYS):
            steps = math.ceil(len(self.train) / batch_size)
            epochs = max(math.ceil(STEPS / steps), LEAST_EPOCHS)
            keys = {"trainer.max_epochs": epochs}
            if not self.sets(*VALIDATION_KEYS, "trainer.check_val_every_n_epoch", "early_stopping"):
                interval = math.ceil(epochs / VALIDATIONS)
                keys |= {"trainer.check_val_every_n_epoch": interval}
                keys |= {"early_stopping.patience": math.ceil(epochs / interval / 2)}
            yield Choice(f"{epochs * steps:,} steps", keys)

    def monitor(self) -> Iterator[Choice]:
        whole, task = self.data.graph.store, self.graph.task
        monitor = task.suited_monitor(self.data.training_labels(), whole.labels[whole.splits["valid"]])
        if monitor != next(iter(task.metrics)) and not self.sets("trainer.limit_val_batches"):
            yield Choice("the balance of the labels", {"model.monitor": monitor})


def _network(**arguments: Any) -> Keys:
    return {f"model.network.{name}": value for name, value in arguments.items()}


def _one_block(shallow: bool) -> Keys:
    """For words that could tell every training node apart: a small network, with much dropout and weight decay."""
    keys = _network(num_layers=1, heads=HEADS, dropout=0.5, edge_dropout=0.3)
    if shallow:
        keys |= _network(shallow=True, hops=10, alpha=0.1, share_weights=True, degree_normalization=True)
        keys |= _network(attention_scale=0.2, input_dropout=0.5, node_dropout=0.5)
    else:
        keys |= _network(hops=4, alpha=0.15, attention_scale=0.3, input_dropout=0.7, node_dropout=0.3)
    return keys | {"optimizer.class_path": "torch.optim.Adam", "optimizer.weight_decay": 0.0005 if shallow else 0.005}


def _neighbors_agree(graph: Graph, train: np.ndarray) -> bool:
    """Whether at least half of the edges between training nodes join like targets. Under ten edges tell nothing."""
    store, as_rows = graph.store, graph.task.as_inputs
    neighbors = [store.col[store.rowptr[node] : store.rowptr[node + 1]] for node in train]
    sources, targets = np.concatenate(neighbors), train.repeat(list(map(len, neighbors)))
    between = np.flatnonzero(store.in_split("train", sources) & (sources != targets))
    between = between[:: len(between) // SAMPLE_ROWS + 1]
    ours, theirs = (as_rows(store.labels[ends[between]]) for ends in (targets, sources))
    return len(between) < 20 or 2 * (ours * theirs).sum() >= (ours * ours).sum()
