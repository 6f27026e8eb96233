"""Lightning's own callbacks, and the flags that choose which batches run, in ``magna-scale fit``."""

import json
import shlex
from pathlib import Path

import pytest
import torch
from commands import QUIET, assert_same_run, checkpoint, hook, metrics, read_json, run
from table_files import learnable, write_rows

# Three steps an epoch.
FIT = (
    f"fit {QUIET} --data.dataset graph --data.tables.ignore_columns [colour] --data.sampler.batch_size 16 "
    "--model.network.hidden_channels 8 --model.network.heads 1 --model.network.num_layers 1 --trainer.max_epochs 4 "
    "--trainer.default_root_dir run"
)


def stock(name, **arguments):
    described = {"class_path": f"pytorch_lightning.callbacks.{name}", "init_args": arguments}
    return shlex.quote(f"--trainer.callbacks+={json.dumps(described)}")


SWA = stock("StochasticWeightAveraging", swa_lrs=0.05, swa_epoch_start=2, annealing_epochs=1)


@pytest.fixture(autouse=True)
def graph():
    for name, rows in zip(["nodes", "edges"], learnable(60), strict=True):
        write_rows(f"graph/{name}.csv", rows)


@pytest.mark.parametrize(
    "flags",
    [
        SWA,
        stock("EMAWeightAveraging", decay=0.5),
        stock("GradientAccumulationScheduler", scheduling={1: 2}),
        stock("EarlyStopping", monitor="val_loss", patience=2, min_delta=9),
        f"{stock('LearningRateMonitor')} {stock('SpikeDetection')} {stock('Timer', duration='01:00:00:00')}",
    ],
    ids=["SWA", "EMA", "accumulation", "early stopping", "watchers"],
)
def test_a_run_with_a_callback_resumes_exactly_and_stays_finished(flags):
    run(f"{FIT} {flags} --trainer.default_root_dir unbroken")
    run(f"{FIT} {flags} {hook('Signal', name='SIGTERM', step=6)}", status=143)
    for _ in range(2):
        run(f"{FIT} {flags}")
        assert_same_run("run", "unbroken")


def test_the_averaged_weights_are_saved_and_validated_and_the_config_repeats_the_run():
    run(f"{FIT} {SWA}")
    last = checkpoint("run")
    torch.testing.assert_close(
        last["state_dict"], last["callbacks"]["StochasticWeightAveraging"]["average_model_state"]
    )
    run(f"validate {QUIET} --ckpt_path run/checkpoints/last.ckpt")
    assert float(metrics("run")[-1]["val_loss"]) == pytest.approx(read_json("run/validate.json")["loss"])
    run("fit --config run/config.yaml --trainer.default_root_dir again")
    assert_same_run("again", "run")


def test_the_schedule_spans_a_run_whose_accumulation_changes():
    run(f"{FIT} {stock('GradientAccumulationScheduler', scheduling={1: 3})} {hook('Record', prefix='steps')}")
    rates = [step["lr"] for step in torch.load("steps0.pt")]
    assert len(rates) == 6
    assert rates[-1] < max(rates) / 20


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (stock("LearningRateFinder"), "does not take the callback LearningRateFinder"),
        (stock("EarlyStopping", monitor="val_acc"), "monitors 'val_acc', which is not logged; choose from"),
        (stock("EarlyStopping", monitor="epoch"), "monitors 'epoch', which is not logged"),
        (f"{SWA} --trainer.max_epochs -1 --trainer.max_steps 9", "counts epochs"),
    ],
    ids=["finder", "monitor", "counter", "epochs"],
)
def test_a_callback_that_cannot_work_is_refused_before_training(flags, message, capsys):
    run(f"{FIT} {flags}", status=2)
    assert message in capsys.readouterr().err
    assert not Path("run/checkpoints").exists()


def test_overfitting_sees_the_same_targets_in_every_epoch():
    run(f"{FIT} --trainer.overfit_batches 1 {hook('Record', prefix='steps')}")
    assert len({frozenset(step["nodes"][:16]) for step in torch.load("steps0.pt")}) == 1


def test_a_plateau_counts_validations_that_are_further_apart_than_epochs():
    plateau = "--lr_scheduler ReduceLROnPlateau --lr_scheduler.patience 0 --lr_scheduler.threshold 99"
    steps = "--trainer.check_val_every_n_epoch null --trainer.val_check_interval 5"
    run(f"{FIT} --optimizer.lr 0.1 {plateau} --lr_scheduler.monitor val_loss {steps} {hook('Record', prefix='steps')}")
    assert [step["lr"] for step in torch.load("steps0.pt")] == pytest.approx([0.1] * 5 + [0.01] * 5 + [0.001] * 2)


@pytest.mark.parametrize("name", ["EarlyStopping", "ModelCheckpoint"])
def test_lightnings_default_mode_is_refused_where_it_prefers_the_worst(name, capsys):
    run(f"{FIT} --trainer.callbacks+={name} --trainer.callbacks.monitor val_accuracy", status=2)
    assert "prefers a worse val_accuracy; set its mode to max" in capsys.readouterr().err
