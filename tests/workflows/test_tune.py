"""The command ``tune``, with real training."""

import re
import shutil
from pathlib import Path

import pytest
from commands import QUIET, REPOSITORY, SMALL, checkpoint, hook, metrics, run

TUNE = f"tune {SMALL} --trainer.max_epochs 1 --out out"


@pytest.fixture(autouse=True)
def short_final(monkeypatch):
    monkeypatch.setattr("magna_scale.workflows.tune.study.FINALS", [(1, 1)])


def test_the_best_config_repeats_the_winning_run_and_another_search_is_refused(capsys):
    Path("space.yaml").write_text("optimizer.lr: {low: 0.05, high: 0.1}\ndata.sampler.num_neighbors: [[4, 4]]")
    run(f"{TUNE} --trials 2 --space space.yaml")
    assert capsys.readouterr().out.count("Converting") == 1
    run("fit --config out/best.yaml --seed_everything 1000 --trainer.accelerator cpu --trainer.default_root_dir best")
    assert metrics("best") == metrics("out/trials/1/seed-1000") != metrics("out/trials/0/seed-1000")
    assert f"Trial 1 scores {float(metrics('best')[0]['val_accuracy']):.4f}" in Path("out/report.md").read_text()
    assert "Best so far" in Path("out/trials.svg").read_text()
    assert not [*Path("out").rglob("*.ckpt"), *Path("out").rglob("test.json")]
    for flags, cause in [("", "in its space"), ("--model.network.hops 3", "model.network.hops was 2 and is now 3")]:
        run(f"{TUNE} {flags}", status=2)
        assert cause in capsys.readouterr().err


def test_a_signal_saves_the_trial_and_the_same_command_goes_on_from_there(capsys):
    command = f"{TUNE} --trials 1 {hook('Signal', name='SIGTERM', step=2)}"
    run(command, status=143)
    assert checkpoint("out/trials/0/seed-100")["global_step"] == 2
    run(command, status=143)  # in the run with a fresh seed
    run(command)
    assert capsys.readouterr().out.count("Trial 0:") == 1
    assert "No trial beat" in Path("out/report.md").read_text()


def test_a_stored_search_continues(capsys):
    shutil.copytree(REPOSITORY / "tests/stored/search1", "out")  # two trials of this command
    run(f"{TUNE} --trials 3")
    assert capsys.readouterr().out.count("Changes:") == 1
    assert "The search ran 3 trials" in Path("out/report.md").read_text()


def test_a_stored_search_of_format_2_goes_on_with_its_leads(capsys):
    shutil.copytree(REPOSITORY / "tests/stored/search2", "out")  # one trial of this command
    run(f"tune {QUIET} --trainer.max_steps 15 --model.network.hidden_channels 8 --trials 2 --out out")
    assert re.search(r"Trial 1: .* Changes: model.network.num_layers \d+\.\n", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--trials 0", "--trials is 0"),
        ("--minutes 0", "--minutes is 0"),
        ("--trainer.devices 2", "start tune once for each"),
        ("--trainer.default_root_dir run", "give --out DIR"),
        ("--trainer.limit_val_batches 0", "scored on validation"),
    ],
)
def test_a_search_that_cannot_work_is_refused_before_it_writes(flags, message, capsys):
    run(f"{TUNE} {flags}", status=2)
    assert message in capsys.readouterr().err
    assert not list(Path().iterdir())
