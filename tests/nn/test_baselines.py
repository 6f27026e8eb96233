"""Other networks in the same trainer, and what makes a small graph's epoch cheap."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch_geometric.nn as pyg
from commands import QUIET, assert_same_run, checkpoint, hook, metrics, read_json, run

from magna_scale import MAGNA, GraphDataModule, NodeClassifier, baselines
from magna_scale.ops.dropout import Dropout
from magna_scale.ops.sparse import if_sparse
from magna_scale.training.checkpoint_io import AtomicCheckpointIO

RUN = f"{QUIET} --auto false --trainer.default_root_dir run"
BEST = f"{QUIET} --ckpt_path run/checkpoints/best.ckpt"
OWN = """
import torch
from torch_geometric.nn import GCNConv, GraphConv

class Own(torch.nn.Module):
    def __init__(self, features: int, classes: int):
        super().__init__()
        self.conv = GraphConv(features, classes, aggr="mean")

    def forward(self, x, edge_index):
        return self.conv(x, edge_index)

class Untyped(Own):
    def __init__(self, features, classes):
        super().__init__(features, classes)

class TakesData(Own):
    def forward(self, data):
        return self.conv(data.x, data.edge_index)

class Lazy(Own):
    def __init__(self, out_channels, cached=False):
        super().__init__(1, 1)
        self.conv = GCNConv(-1, out_channels, cached=cached)
"""


@pytest.fixture
def own(tmp_path, monkeypatch):
    Path("own_network.py").write_text(OWN)
    monkeypatch.syspath_prepend(tmp_path)
    yield f"--model.network own_network.Own --model.network.features {GraphDataModule().num_features}"
    sys.modules.pop("own_network", None)


def test_a_users_network_with_its_own_argument_names(own):
    run(f"fit {own} --model.network.classes {GraphDataModule().num_classes} {RUN} --optimizer.lr 0.1")
    run(f"test {BEST}")
    assert read_json("run/test.json")["accuracy"] > 0.5
    assert type(NodeClassifier.load_from_checkpoint("run/checkpoints/best.ckpt").network).__name__ == "Own"


def test_a_network_with_too_few_outputs_is_told_so(own, capsys):
    run(f"fit {own} --model.network.classes 2 {RUN}", status=2)
    assert f"each of the {GraphDataModule().num_classes} classes" in capsys.readouterr().err


@pytest.mark.parametrize("evaluation", ["exact", "sampled"])
def test_a_network_with_too_many_outputs_is_warned_and_predicts_real_classes(own, evaluation):
    with pytest.warns(UserWarning, match="40 columns for 5 classes"):
        run(f"fit {own} --model.network.classes 40 {RUN} --optimizer.lr 1e-6 --trainer.max_epochs 1")
    run(f"predict {BEST} --data.evaluation {evaluation} --out predictions.csv")
    assert set(pd.read_csv("predictions.csv")["prediction"]) == set(range(5))


@pytest.mark.parametrize("flags", ["", "--model.network.cached true --data.sampler FullGraphSampler"])
def test_lazy_layers_train_and_load(own, flags):
    run(f"fit --model.network own_network.Lazy {flags} {RUN} --optimizer.lr 0.1")
    run(f"test {BEST}")
    assert read_json("run/test.json")["accuracy"] > 0.5
    network = NodeClassifier.load_from_checkpoint("run/checkpoints/last.ckpt").network
    assert network.conv.lin.weight.equal(checkpoint("run")["state_dict"]["network.conv.lin.weight"])


@pytest.mark.parametrize(
    ("network", "remedy"),
    [
        ("nowhere.Net", "No module named 'nowhere'. Check its spelling, or add"),
        ("own_network.Onw", "own_network has no class Onw. Check its spelling."),
        ("own_network.py", "own_network.py, a file; name a class in it"),
        ("own_network.Untyped", "set model.network.features and model.network.classes."),
        ("own_network.TakesData --model.network.features 2 --model.network.classes 2", "forward(x, edge_index)."),
    ],
)
def test_a_mistake_in_a_users_network_gets_the_remedy(own, network, remedy, capsys):
    run(f"fit --model.network {network}", status=2)
    assert remedy in capsys.readouterr().err


def test_gats_output_heads_are_averaged():
    network, x = baselines.GAT(5, 8, 1, 3, output_heads=4).eval(), torch.randn(6, 5)
    alone = network.convs[0].lin(x).view(6, 4, 3).mean(1)  # with no edges, each node attends to itself
    torch.testing.assert_close(network(x, torch.empty(2, 0, dtype=torch.long)), alone)


@pytest.mark.parametrize("name", baselines.__all__)
def test_a_baseline_learns_from_sampled_batches(name):
    run(f"fit --model.network magna_scale.baselines.{name} --model.network.dropout 0.1 {RUN} --trainer.max_epochs 4")
    run(f"test {BEST}")
    assert read_json("run/test.json")["accuracy"] > 0.5


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", ["GCN", "GraphSAGE"])
def test_a_baseline_equals_pygs_model(name, training, monkeypatch):
    monkeypatch.setattr(baselines, "ROWS", 16)
    ours, theirs = getattr(baselines, name)(5, 8, 3, 4, dropout=0).train(training), getattr(pyg, name)(5, 8, 3, 4)
    theirs.load_state_dict(ours.state_dict())
    x, edge_index = torch.randn(70, 5), torch.randint(60, (2, 200))
    torch.testing.assert_close(ours(x, edge_index), theirs(x, edge_index))


@pytest.mark.parametrize("kind", [MAGNA, *(getattr(baselines, name) for name in baselines.__all__)])
def test_sparse_features_give_the_same_outputs_and_gradients(kind):
    network, edge_index = kind(40, 16, 2, 3).eval(), torch.randint(30, (2, 90))
    x, results = torch.randn(30, 40) * (torch.rand(30, 40) < 0.05), []
    for features in (x, if_sparse(x, x != 0)):
        out = network(features, edge_index)
        results.append([out, *torch.autograd.grad(out.square().sum(), list(network.parameters()))])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    assert if_sparse(x, x == 0) is None


def test_dropout_of_sparse_features_drops_and_rescales_entries():
    x = (torch.rand(200, 500) < 0.1).float()
    dropped = Dropout(0.75)(if_sparse(x, x != 0)).to_dense()
    assert dropped[x == 0].unique().tolist() == [0]
    assert dropped[x == 1].unique().tolist() == [0, 4]
    assert dropped[x == 1].mean() == pytest.approx(1, abs=0.06)


@pytest.mark.parametrize("power", [1, 0.5])
def test_rows_are_normalised_and_label_columns_are_not(power):
    plain, scaled = (
        GraphDataModule(label_input=True),
        GraphDataModule(label_input=True, normalize_rows=True, feature_power=power),
    )
    width = plain.num_features - plain.num_classes
    x = plain.to_data().x.numpy()
    x = np.sign(x) * abs(x) ** power
    x[:, :width] /= abs(x[:, :width]).sum(1, keepdims=True)
    np.testing.assert_allclose(scaled.graph.scaler.nodes(scaled.to_data().x), x, rtol=1e-5)


def test_a_full_batch_runs_validation_is_the_exact_one(real_data):
    run(f"fit --config planetoid/citeseer --data.root {real_data / 'planetoid'} {RUN} --trainer.max_epochs 5")
    run(f"validate --ckpt_path run/checkpoints/last.ckpt {QUIET}")
    assert read_json("run/validate.json")["loss"] == pytest.approx(float(metrics("run")[-1]["val_loss"]), rel=1e-5)


def test_quick_full_batch_epochs_are_saved_by_the_clock_and_resume_exactly(monkeypatch):
    monkeypatch.setattr("magna_scale.training.callbacks.run_checkpoint.SHORT_EPOCH_SECONDS", 10**6)
    saved, save = [], AtomicCheckpointIO.save_checkpoint

    def counted(self, state, path, **options):
        saved.append((Path(path).stem, state["global_step"]))
        save(self, state, path, **options)

    monkeypatch.setattr(AtomicCheckpointIO, "save_checkpoint", counted)
    fit = f"fit --config planetoid/gat --data.dataset demo {QUIET} --trainer.max_epochs 6 --trainer.default_root_dir"
    run(f"{fit} unbroken")
    assert {step for name, step in saved if name == "last"} == {0, 6}
    run(f"{fit} broken {hook('Signal', name='SIGTERM', step=3)}", status=143)
    assert checkpoint("broken")["global_step"] == 3
    run(f"{fit} broken")
    assert_same_run("broken", "unbroken")
