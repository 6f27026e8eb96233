"""Other features for a named dataset."""

from pathlib import Path

import numpy as np
import pytest
from commands import SMALL, read_json, run
from ogb_files import NODES, write_ogb

import magna_scale


def test_they_replace_the_official_ones_and_the_report_declares_them(monkeypatch):
    write_ogb(Path("data"))
    np.save("text.npy", rows := np.random.default_rng(0).normal(size=(NODES, 3)).astype(np.float16))
    data = magna_scale.GraphDataModule("ogbn-arxiv", feature_file="text.npy")
    np.testing.assert_array_equal(data.graph.store.features, rows)
    flags = "--data.dataset ogbn-arxiv --data.feature_file text.npy --trainer.max_epochs 1"
    run(f"leaderboard {SMALL} {flags} --seeds 1 --out runs")
    report = read_json("runs/report.json")
    assert report["external_data"] == "node features from text.npy"
    assert report["method"] == "MAGNA (with node features from text.npy)"
    assert report["ogb_version"] is not None
    assert len(magna_scale.load("runs/seed-0").predict().ids) == NODES


def test_a_file_with_other_rows_is_refused():
    np.save("short.npy", np.ones((5, 2)))
    with pytest.raises(magna_scale.InputError, match="has 5 rows; save one for each of the 6,000 nodes"):
        magna_scale.GraphDataModule("demo", feature_file="short.npy").graph  # noqa: B018
