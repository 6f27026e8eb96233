"""The rules by which settings follow from a graph."""

import pytest
import torch
from torch_geometric.data import Data

from magna_scale import GraphDataModule
from magna_scale.cli.given_keys import GivenKeys
from magna_scale.settings import auto as graph_defaults


def graph(count=600, classes=3, features=4, filled=1.0, step=None, rare=False):
    """Each node is joined to the one ``step`` further on, by default the next of its class."""
    nodes = torch.arange(count)
    y = (nodes % 10 * (classes - 1) // 9 * (nodes % 10 > 7)) if rare else nodes % classes
    x = torch.rand(count, features) * (torch.rand(count, features) < filled) if features else None
    return Data(x, torch.stack([nodes, (nodes + (step or classes)) % count]), y=y, num_nodes=count)


def chosen(data, *flags, epochs=None):
    choices = graph_defaults.choose(GraphDataModule.from_data(data), epochs, GivenKeys(flags, []).__contains__)
    return {key.removeprefix("model.network."): value for choice in choices for key, value in choice.keys.items()}


def test_a_small_graph_trains_whole_and_a_large_one_in_batches_for_as_many_steps(monkeypatch):
    whole = chosen(graph())
    assert (whole["data.sampler.class_path"], whole["trainer.max_epochs"]) == ("magna_scale.FullGraphSampler", 200)
    monkeypatch.setattr(graph_defaults, "WHOLE_GRAPH_WORK", 5000)
    sampled = chosen(graph(count=2000))
    assert "data.sampler.class_path" not in sampled
    assert (sampled["data.sampler.batch_size"], sampled["trainer.max_epochs"]) == (64, 11)
    assert sampled["early_stopping.patience"] < sampled["trainer.max_epochs"]


def test_few_labels_on_words_get_the_shallow_block_only_if_neighbors_agree():
    words = {"features": 300, "filled": 0.05}
    assert chosen(graph(**words))["shallow"]
    for other in graph(**words, step=1), graph(**words, count=2000), graph(features=300):
        assert "shallow" not in chosen(other)
    assert "shallow" not in chosen(graph(**words), "--model.network.feed_forward")


def test_regularisation_on_words_follows_the_labels_a_feature():
    scarce, ample = (chosen(graph(count=2000, features=features, filled=0.05)) for features in (700, 500))
    assert (scarce["num_layers"], scarce["input_dropout"], scarce["optimizer.weight_decay"]) == (1, 0.7, 0.005)
    assert ample["input_dropout"] == 0.2
    assert not {"shallow", "num_layers", "optimizer.class_path"} & set(ample)
    assert "num_layers" not in chosen(graph(count=2000, features=700, filled=0.05, step=1))


def test_dropout_falls_as_labels_grow(monkeypatch):
    monkeypatch.setattr(graph_defaults, "MANY_LABELS", 2000)
    assert [chosen(graph(count))["dropout"] for count in (600, 2000, 4000)] == [0.5, 0.2, 0.1]


def test_a_dominant_class_changes_the_monitor():
    assert "model.monitor" not in chosen(graph(classes=2))
    assert chosen(graph(classes=2, rare=True))["model.monitor"] == "roc_auc"
    assert chosen(graph(classes=3, rare=True))["model.monitor"] == "macro_f1"


def test_without_features_all_targets_labels_are_hidden_in_sampled_batches():
    keys = chosen(graph(features=0))
    assert keys["data.hidden_share"] == 1
    assert not {"data.sampler.class_path", "data.standardize"} & set(keys)


@pytest.mark.parametrize("length", ["--trainer.max_epochs", "--trainer.max_steps"])
def test_without_features_a_batch_never_hides_most_labels(length):
    keys = chosen(graph(features=0), length, epochs=5)
    assert (keys["data.sampler.batch_size"], keys["data.hidden_share"]) == (16, 1)
    assert "data.hidden_share" not in chosen(graph(features=0), "--data.sampler.batch_size")
    assert "data.hidden_share" not in chosen(graph(features=0, count=60))


@pytest.mark.parametrize("args", [['--trainer={"max_steps": 3}'], ["--trainer", "{max_steps: 3}", "--out", "{a"]])
def test_a_section_in_a_flag_sets_only_the_keys_in_it(args):
    given = GivenKeys(args, [])
    assert "trainer.max_steps" in given
    assert "trainer.limit_val_batches" not in given


@pytest.mark.parametrize(
    "flag",
    ["data.sampler.num_neighbors", "trainer.val_check_interval", "trainer.limit_train_batches", "trainer.max_epochs"],
)
def test_a_flag_that_counts_on_batches_keeps_them(flag):
    assert "data.sampler.class_path" not in chosen(graph(), f"--{flag}", epochs=5)


@pytest.mark.parametrize("features", [0, 4, 300])
def test_no_key_that_the_user_set_is_chosen(features):
    data = GraphDataModule.from_data(graph(features=features, filled=0.05, rare=True))
    keys = [key for choice in graph_defaults.choose(data, None, lambda _: False) for key in choice.keys]
    assert len(keys) > 8
    for key in keys:
        choices = graph_defaults.choose(data, 300, GivenKeys([f"--{key}=1"], []).__contains__)
        assert not any(key in choice.keys for choice in choices)
