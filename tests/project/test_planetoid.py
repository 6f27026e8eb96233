"""The scripts behind benchmarks/README.md."""

import importlib
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from commands import QUIET, REPOSITORY, read_json, run
from graphs import awkward_graph
from ogb_files import write_ogb
from slurm_cluster import wait_for
from torch_geometric.nn import ChebConv, GraphUNet
from torch_geometric.utils import remove_self_loops, to_undirected

from magna_scale.formats.config_files import read_config
from magna_scale.settings.resolve import resolve
from magna_scale.training.experiment import training_parser

pytestmark = pytest.mark.system


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY / "benchmarks/planetoid")
    return importlib.import_module


def planetoid(script, *flags):
    """A script's command, on a tiny graph, for two epochs a run."""
    write_ogb(Path("data"))
    brief = "--data.dataset=ogbn-arxiv", "--trainer.max_epochs=2", "--trainer.accelerator=cpu", "--workers=1"
    return [sys.executable, REPOSITORY / "benchmarks/planetoid" / script, *flags, *brief, "--out=out"]


def test_a_stopped_table_leaves_no_worker_and_runs_nothing_twice():
    command = planetoid("table.py", "--datasets=cora", "--seeds=1", "--tables", "recipes", "paper")
    with subprocess.Popen(command, stdout=subprocess.PIPE) as script:
        script.stdout.readline()
        children = psutil.Process(script.pid).children()
        script.terminate()
    wait_for(lambda: not any(child.is_running() and child.status() != psutil.STATUS_ZOMBIE for child in children), 60)
    kept = len(list(Path("out/results").iterdir()))
    assert 0 < kept < 7
    assert subprocess.check_output(command, text=True).count("2 epochs") == 7 - kept
    (ablated,) = (
        result
        for result in map(read_json, Path("out/results").iterdir())
        if {"--config=planetoid/cora-paper", "--model.network.hops=1"} <= {*result["flags"]}
    )
    assert f"| No diffusion | 1 | {100 * ablated['test']:.1f} ± 0.0 | 83.0 |" in Path("out/table.md").read_text()


def test_a_study_plots_each_line():
    assert subprocess.check_output(planetoid("studies.py", "reach", "--seeds=1"), text=True).count("±") == 10
    assert "K blocks of one hop" in Path("out/reach.svg").read_text()


def test_tune_takes_the_recipes_space():
    write_ogb(Path("data"))
    space, brief = REPOSITORY / "benchmarks/planetoid/space.yaml", "--data.dataset ogbn-arxiv --trainer.max_epochs 1"
    run(f"tune --config planetoid/cora {brief} {QUIET} --space {space} --minutes 0.0001 --out out")
    assert "shallow: true" in Path("out/best.yaml").read_text()


@pytest.fixture
def graph():
    edge_index, n = awkward_graph("hub")
    return torch.randn(n, 6), to_undirected(remove_self_loops(edge_index)[0], num_nodes=n)


def test_projecting_first_gives_pygs_chebyshev_convolution(script, graph):
    conv = ChebConv(6, 4, 4)
    torch.testing.assert_close(script("networks").projected_first(conv, *graph), conv(*graph), rtol=1e-4, atol=1e-4)


def test_pooling_densely_gives_pygs_graph_unet(script, graph):
    unet = GraphUNet(6, 8, 3, 3, 0.6, act=torch.nn.Identity())
    torch.testing.assert_close(script("networks").pooled_densely(unet, *graph), unet(*graph), rtol=1e-4, atol=1e-4)


def test_each_baselines_row_builds_its_network(script):
    for row in script("table").TABLES["baselines"]:
        setting = row.setting("cora", 1)
        settings = resolve(training_parser(), [read_config(setting.recipe), setting.keys])
        assert settings["model.network"].endswith(row.name.replace("-", "").replace(" ", ""))


def test_lgcn_takes_each_channels_largest_values(script, graph):
    (x, edge_index), networks = graph, script("networks")
    matrix = networks.symmetric(edge_index, len(x))
    expected = (matrix.to_dense()[:, None] * x.T).relu().topk(8).values
    torch.testing.assert_close(networks.largest(matrix, x, 8), expected)


@pytest.mark.parametrize("name", ["Chebyshev", "DualGCN", "LGCN", "GraphUNet", "DiffusionGCN"])
def test_every_weight_of_a_baseline_gets_a_gradient(script, graph, name):
    network = getattr(script("networks"), name)(6, 3)
    network(*graph).square().sum().backward()
    assert all(weight.grad.isfinite().all() and weight.grad.any() for weight in network.parameters())
