"""What ``auto`` takes from a graph before any race."""

import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.utils import to_undirected

from magna_scale import GraphDataModule
from magna_scale.settings import auto, candidates
from magna_scale.settings.keys import AUTO_KEYS, AUTO_KEYS_OF_MAGNA
from magna_scale.settings.layers import merged
from magna_scale.training.experiment import training_parser


def graph(count=600, classes=3, features=4, filled=1.0, rare=0):
    """Each node is joined to the next of its class. With ``rare``, so many in a hundred are not of class 0."""
    nodes = torch.arange(count)
    y = (1 + nodes % (classes - 1)) * (nodes % 100 < rare) if rare else nodes % classes
    x = torch.rand(count, features) * (torch.rand(count, features) < filled) if features else None
    return Data(x, torch.stack([nodes, (nodes + classes) % count]), y=y, num_nodes=count)


def entrants(data, layer=None):
    found = {}
    for entrant in auto.entrants(GraphDataModule.from_data(data).graph, training_parser(), [layer or {}]):
        keys = merged(choice.settings for choice in entrant.choices)
        assert keys.keys() <= {*AUTO_KEYS, *AUTO_KEYS_OF_MAGNA}  # which the help and --print_config rely on
        found[entrant.name] = {key.removeprefix("model.network."): value for key, value in keys.items()}
    return found


def chosen(data, layer=None):
    return next(iter(entrants(data, layer).values()))


def test_a_small_graph_trains_whole_and_a_large_one_in_batches_for_as_many_steps(monkeypatch):
    whole = chosen(graph())
    assert (whole["data.sampler"], whole["trainer.max_epochs"]) == ("magna_scale.FullGraphSampler", auto.MOST_STEPS)
    monkeypatch.setattr(auto, "WHOLE_GRAPH_WORK", 5000)
    found = entrants(graph(count=2000))
    sampled = found["two blocks"]
    assert "data.sampler" not in sampled
    assert (sampled["data.sampler.batch_size"], sampled["trainer.max_epochs"]) == (64, -(-auto.MOST_STEPS // 19))
    assert sampled["early_stopping.patience"] < sampled["trainer.max_epochs"]
    assert "ten one-hop blocks" not in found


def test_slow_steps_shorten_a_run_down_to_ten_epochs(monkeypatch):
    monkeypatch.setattr(auto, "step_seconds", lambda *_: 9.0)
    assert chosen(graph())["trainer.max_epochs"] == 200
    assert chosen(graph(), {"data.sampler.batch_size": 2})["trainer.max_epochs"] == 10


def test_the_shallow_block_enters_for_words_unless_it_would_ignore_a_key():
    words = graph(features=300, filled=0.05)
    assert entrants(words)["shallow"]["data.normalize_rows"]
    assert "shallow" not in entrants(graph(features=300)) | entrants(words, {"model.network.feed_forward": False})


def test_dropout_falls_as_labels_grow(monkeypatch):
    monkeypatch.setattr(candidates, "MANY_LABELS", 600)
    few, many = (chosen(graph(count))["dropout"] for count in (600, 4000))
    assert (few, many) == (0.3, pytest.approx(0.15, abs=0.01))


def test_a_direction_that_may_be_only_the_listings_is_left_to_some_entrants():
    def directed(edges):
        found = entrants(Data(torch.randn(600, 2), edges, y=torch.arange(600) % 2))
        return {"data.direction_as_relation" in keys for keys in found.values()}

    edges = torch.randint(600, (2, 900))
    assert directed(edges) == {True}
    assert directed(edges.sort(0).values) == {True, False}
    assert directed(to_undirected(edges)) == {False}


def test_a_dominant_class_changes_the_monitor():
    assert "model.monitor" not in chosen(graph(classes=2))
    assert chosen(graph(classes=2, rare=20))["model.monitor"] == "roc_auc"
    assert chosen(graph(classes=2, rare=5))["model.monitor"] == "average_precision"
    assert chosen(graph(classes=3, rare=20))["model.monitor"] == "macro_f1"


def test_without_features_all_seeds_labels_are_hidden_in_sampled_batches():
    keys = chosen(graph(features=0))
    assert keys["data.hidden_share"] == 1
    assert not {"data.sampler", "data.standardize"} & set(keys)


def test_without_features_a_batch_never_hides_most_labels():
    keys = chosen(graph(features=0), {"trainer.max_epochs": 5})
    assert (keys["data.sampler.batch_size"], keys["data.hidden_share"]) == (16, 1)
    for layer in {"data.sampler.batch_size": 1024}, {"data.sampler": "ClusterSampler", "data.sampler.num_parts": 9}:
        assert "data.hidden_share" not in chosen(graph(features=0), layer)
    assert "data.hidden_share" not in chosen(graph(features=0, count=60))


@pytest.mark.parametrize("layer", [{"data.sampler.num_neighbors": [2]}, {"data.sampler": "NeighborSampler"}])
def test_a_key_that_needs_batches_gets_them_and_their_length(layer):
    keys = chosen(graph(), layer)
    assert "data.sampler" not in keys
    assert (keys["data.sampler.batch_size"], keys["trainer.max_epochs"]) == (16, 10)


def test_the_epochs_do_not_cut_a_given_number_of_steps_short():
    assert "trainer.max_epochs" not in chosen(graph(), {"trainer.max_steps": 9000})


def test_another_network_enters_alone_and_gets_none_of_magnas_arguments():
    (keys,) = entrants(graph(features=300, filled=0.05), {"model.network": "magna_scale.baselines.GCN"}).values()
    assert keys.keys() <= {*AUTO_KEYS}


def test_entrants_fit_the_users_heads_and_optimiser():
    assert entrants(graph(), {"model.network.heads": 16})["ten one-hop blocks"]["hidden_channels"] == 32
    assert (
        max(keys.get("optimizer.weight_decay", 0) for keys in entrants(graph(), {"optimizer": "SGD"}).values()) < 0.01
    )
    assert not any("optimizer" in keys for keys in entrants(graph(), {"optimizer.weight_decay": 0.1}).values())
    assert "linear" not in entrants(graph(), {"model.network.linear": False})
