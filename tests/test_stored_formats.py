"""What each format's first release wrote, in stored/, must keep opening. Never regenerate those files."""

import shutil

import pytest
from commands import QUIET, REPOSITORY, metrics, read_json, run

from magna_scale import NodeClassifier
from magna_scale.data.store import Store

V1 = REPOSITORY / "tests/stored/v1"


def test_a_store_of_format_1_opens():
    store = Store(V1 / "store")  # of the generated graph in ogb_files.py
    assert store.summary().endswith(
        "120 nodes (60 train, 29 valid, 31 test), 966 directed edges, 6 features, 40 classes"
    )
    assert store.fingerprint == "08d92d38c3f65820b9649e7acef6ee9c"


def test_a_run_of_format_1_scores_as_it_did_and_continues():
    shutil.copytree(V1 / "run", "run")  # on the demo graph, stopped in its second epoch
    run(f"test --ckpt_path run/checkpoints/best.ckpt {QUIET}")
    scores = read_json("run/test.json")
    assert (scores["accuracy"], scores["loss"]) == pytest.approx((527 / 1500, 1.50602), abs=1e-5)
    assert NodeClassifier.load_from_checkpoint("run/checkpoints/best.ckpt").network.out_channels == 5

    run("fit --config run/config.yaml --model.label_smoothing 0.1 --trainer.default_root_dir run", status=2)
    run("fit --config run/config.yaml --trainer.default_root_dir run")
    assert metrics("run")[0] == {**metrics(V1 / "run")[0], "val_macro_f1": ""}
    assert [row["step"] for row in metrics("run")] == ["5", "11", "17"]
    assert read_json("run/run.json")["best"]["accuracy"] > 0.35
