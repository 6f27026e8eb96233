"""The rules by which settings follow from a graph."""

import pytest
import torch
from torch_geometric.data import Data

from magna_scale import GraphDataModule
from magna_scale.settings import auto
from magna_scale.settings.keys import AUTO_KEYS, AUTO_KEYS_OF_MAGNA
from magna_scale.settings.layers import merged
from magna_scale.training.experiment import training_parser


def graph(count=600, classes=3, features=4, filled=1.0, step=None, rare=False):
    """Each node is joined to the one ``step`` further on, by default the next of its class."""
    nodes = torch.arange(count)
    y = (nodes % 10 * (classes - 1) // 9 * (nodes % 10 > 7)) if rare else nodes % classes
    x = torch.rand(count, features) * (torch.rand(count, features) < filled) if features else None
    return Data(x, torch.stack([nodes, (nodes + (step or classes)) % count]), y=y, num_nodes=count)


def chosen(data, layer=None):
    layers = [layer or {}]
    choices = auto.choose(GraphDataModule.from_data(data).graph, training_parser(), layers)
    keys = merged(choice.settings for choice in choices)
    assert keys.keys() <= {*AUTO_KEYS, *AUTO_KEYS_OF_MAGNA}  # which the help and --print_config rely on
    return {key.removeprefix("model.network."): value for key, value in keys.items()}


def test_a_small_graph_trains_whole_and_a_large_one_in_batches_for_as_many_steps(monkeypatch):
    whole = chosen(graph())
    assert (whole["data.sampler"], whole["trainer.max_epochs"]) == ("magna_scale.FullGraphSampler", 200)
    monkeypatch.setattr(auto, "WHOLE_GRAPH_WORK", 5000)
    sampled = chosen(graph(count=2000))
    assert "data.sampler" not in sampled
    assert (sampled["data.sampler.batch_size"], sampled["trainer.max_epochs"]) == (64, 11)
    assert sampled["early_stopping.patience"] < sampled["trainer.max_epochs"]


def test_few_labels_on_words_get_the_shallow_block_only_if_neighbors_agree():
    words = {"features": 300, "filled": 0.05}
    assert chosen(graph(**words))["shallow"]
    for other in graph(**words, step=1), graph(**words, count=2000), graph(features=300):
        assert "shallow" not in chosen(other)
    assert "shallow" not in chosen(graph(**words), {"model.network.feed_forward": False})


def test_regularisation_on_words_follows_the_labels_a_feature():
    scarce, ample = (chosen(graph(count=2000, features=features, filled=0.05)) for features in (700, 500))
    assert (scarce["num_layers"], scarce["input_dropout"], scarce["optimizer.weight_decay"]) == (1, 0.7, 0.005)
    assert ample["input_dropout"] == 0.2
    assert not {"shallow", "num_layers", "optimizer"} & set(ample)
    assert "num_layers" not in chosen(graph(count=2000, features=700, filled=0.05, step=1))


def test_dropout_falls_as_labels_grow(monkeypatch):
    monkeypatch.setattr(auto, "MANY_LABELS", 2000)
    assert [chosen(graph(count))["dropout"] for count in (600, 2000, 4000)] == [0.5, 0.2, 0.1]


def test_a_dominant_class_changes_the_monitor():
    assert "model.monitor" not in chosen(graph(classes=2))
    assert chosen(graph(classes=2, rare=True))["model.monitor"] == "roc_auc"
    assert chosen(graph(classes=3, rare=True))["model.monitor"] == "macro_f1"


def test_without_features_all_targets_labels_are_hidden_in_sampled_batches():
    keys = chosen(graph(features=0))
    assert keys["data.hidden_share"] == 1
    assert not {"data.sampler", "data.standardize"} & set(keys)


def test_without_features_a_batch_never_hides_most_labels():
    keys = chosen(graph(features=0), {"trainer.max_epochs": 5})
    assert (keys["data.sampler.batch_size"], keys["data.hidden_share"]) == (16, 1)
    for layer in {"data.sampler.batch_size": 1024}, {"data.sampler": "ClusterSampler"}:
        assert "data.hidden_share" not in chosen(graph(features=0), layer)
    assert "data.hidden_share" not in chosen(graph(features=0, count=60))


@pytest.mark.parametrize("layer", [{"data.sampler.num_neighbors": [2]}, {"data.sampler": "NeighborSampler"}])
def test_a_key_that_needs_batches_gets_them_and_their_length(layer):
    keys = chosen(graph(), layer)
    assert "data.sampler" not in keys
    assert (keys["data.sampler.batch_size"], keys["trainer.max_epochs"]) == (16, 10)


def test_the_epochs_do_not_cut_a_given_number_of_steps_short():
    assert "trainer.max_epochs" not in chosen(graph(), {"trainer.max_steps": 900})


def test_another_network_gets_none_of_magnas_arguments():
    keys = chosen(graph(features=300, filled=0.05), {"model.network": "magna_scale.baselines.GCN"})
    assert not {"dropout", "num_layers", "optimizer"} & keys.keys()
