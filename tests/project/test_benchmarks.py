"""The benchmarks run, on tiny inputs, and would notice a peer that disagrees."""

import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
from commands import REPOSITORY, read_json
from ogb_files import write_ogb
from slurm_cluster import wait_for


@pytest.mark.slow
def test_the_cpu_benchmark_compares_what_is_there_and_reports_what_is_missing(tmp_path):
    write_ogb(tmp_path, "ogbn-products")
    works = "--only", "operation", "neighbors", "fit", "inference"
    command = [sys.executable, REPOSITORY / "benchmarks/cpu.py", f"--root={tmp_path}", "--shrink=1000", "--repeats=1"]
    report = subprocess.check_output([*command, *works], text=True)
    lines = [line.split() for line in report.splitlines() if line.startswith("  ")]
    assert [line[0] for line in lines if line[1] == "missing:"] == ["DGL", "PyG", *["GraphBolt", "pyg-lib"] * 2]
    assert [line[0] for line in lines if line[2] == "s"].count("torch.sparse") == 2
    assert "fit: skipped" in report


def test_a_peer_that_disagrees_ends_the_benchmark(monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY / "benchmarks")
    monkeypatch.setitem(sys.modules, "graphs", mock.Mock())  # the tests have a module of that name too
    check_agreement = runpy.run_path(str(REPOSITORY / "benchmarks/cpu.py"))["check_agreement"]
    with pytest.raises(SystemExit, match="Result 0 of Peer differs"):
        check_agreement("Peer", *({"exact": [torch.full([4], value)], "typical": []} for value in (1.01, 1.0)))


def planetoid(script, *flags):
    """A script's command, on a tiny graph, for two epochs a run."""
    write_ogb(Path("data"))
    brief = "--data.dataset=ogbn-arxiv", "--trainer.max_epochs=2", "--trainer.accelerator=cpu", "--workers=1"
    return [sys.executable, REPOSITORY / "benchmarks/planetoid" / script, *flags, *brief, "--out=out"]


@pytest.mark.slow
def test_a_stopped_table_leaves_no_worker_and_runs_nothing_twice():
    command = planetoid("table.py", "--datasets=cora", "--seeds=1")
    with subprocess.Popen(command, stdout=subprocess.PIPE) as script:
        script.stdout.readline()
        children = psutil.Process(script.pid).children()
        script.terminate()
    wait_for(lambda: not any(child.is_running() and child.status() != psutil.STATUS_ZOMBIE for child in children), 60)
    kept = len(list(Path("out/results").iterdir()))
    assert 0 < kept < 11
    assert subprocess.check_output(command, text=True).count("2 epochs") == 11 - kept
    (gat,) = (run for run in map(read_json, Path("out/results").iterdir()) if "--config=planetoid/gat" in run["flags"])
    assert f"| GAT | 1 | {100 * gat['test']:.1f} ± 0.0 | 83.0 |" in Path("out/table.md").read_text()


@pytest.mark.slow
def test_a_study_plots_each_line():
    assert subprocess.check_output(planetoid("studies.py", "reach", "--seeds=1"), text=True).count("±") == 10
    assert "K blocks of one hop" in Path("out/reach.svg").read_text()
