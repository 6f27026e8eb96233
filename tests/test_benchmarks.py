"""The benchmarks run, on tiny inputs, and would notice a peer that disagrees."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from commands import REPOSITORY, read_json
from ogb_files import write_ogb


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


@pytest.mark.slow
def test_a_peer_that_disagrees_ends_the_benchmark():
    torch.save([{"exact": [torch.full([4], value)], "typical": []} for value in (1.01, 1.0)], "results.pt")
    script = "import cpu, torch; cpu.check_agreement('Peer', *torch.load('results.pt'))"
    command = [
        sys.executable,
        "-c",
        f"import sys; sys.path.insert(0, sys.argv[1]); {script}",
        REPOSITORY / "benchmarks",
    ]
    assert "Result 0 of Peer differs" in subprocess.run(command, capture_output=True, text=True).stderr


def planetoid(script, *flags):
    """On the demo graph, for two epochs a run."""
    brief = "--data.dataset=demo", "--trainer.max_epochs=2", "--trainer.accelerator=cpu", "--workers=1", "--out=out"
    command = [sys.executable, REPOSITORY / "benchmarks/planetoid" / script, *flags, *brief]
    return subprocess.check_output(command, text=True)


@pytest.mark.slow
def test_the_table_holds_the_runs_scores_and_runs_nothing_twice():
    assert planetoid("table.py", "--datasets=cora", "--seeds=1").count("2 epochs") == 10
    assert "epochs" not in planetoid("table.py", "--datasets=cora", "--seeds=1")
    (gat,) = (run for run in map(read_json, Path("out/results").iterdir()) if "--config=planetoid/gat" in run["flags"])
    assert f"| GAT | 1 | {100 * gat['test']:.1f} ± 0.0 | 83.0 |" in Path("out/table.md").read_text()


@pytest.mark.slow
def test_a_study_plots_each_line():
    assert planetoid("studies.py", "reach", "--seeds=1").count("±") == 10
    assert "K blocks of one hop" in Path("out/reach.svg").read_text()
