"""``magna_scale.fit``."""

import shlex
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import SMALL, assert_same_run, checkpoint, run
from torch_geometric.data import Data

import magna_scale

WORDS = shlex.split(SMALL)
OVERRIDES = {flag[2:]: value for flag, value in zip(WORDS[::2], WORDS[1::2], strict=True)}


def test_an_interrupted_call_continues_to_the_commands_run_and_returns_its_best():
    run(f"fit {SMALL} --optimizer.lr 1e-2 --data.sampler.num_neighbors [2,2] --trainer.default_root_dir command")
    stop = [{"class_path": "hooks.Signal", "init_args": {"name": "SIGINT", "step": 8}}]
    typed = {
        "optimizer.lr": np.float64(0.01),
        "data.sampler.num_neighbors": (2, np.int64(2)),
        "trainer.callbacks": stop,
    }
    with pytest.raises(KeyboardInterrupt):
        magna_scale.fit("demo", Path("call"), overrides=OVERRIDES | typed)
    predictor = magna_scale.fit("demo", Path("call"), overrides=OVERRIDES | typed)
    assert_same_run("call", "command")
    np.testing.assert_array_equal(
        predictor.predict().probabilities, magna_scale.load("command").predict().probabilities
    )


def test_a_data_object_trains_with_a_recipe_and_outside_the_main_thread():
    y = torch.arange(200) % 2
    data = Data(x=torch.randn(200, 4) + 3 * y[:, None], y=y, edge_index=torch.arange(200).repeat(2, 1))
    overrides = {"trainer.max_epochs": 20, "trainer.accelerator": "cpu", "data.store_dir": Path("elsewhere")}
    with ThreadPoolExecutor() as pool:
        predictor = pool.submit(magna_scale.fit, data, "run", "arxiv/neighbor", overrides).result()
    assert (predictor.predict(data).predictions == y.numpy()).mean() > 0.9
    assert checkpoint("run")["magna_scale"]["config"]["model"]["network"]["init_args"]["hops"] == 4
    assert not Path("stores").exists()


@pytest.mark.parametrize(
    ("graph", "overrides", "message"),
    [
        ("demo", {"optimizer": torch.optim.SGD}, "a class by its name"),
        ("demo", {"trainer.max_epoch": 3}, "max_epoch"),
        ("demo", {"trainer.fast_dev_run": True}, "comes from a checkpoint"),
        (np.zeros((3, 3)), {}, "a folder of tables, a dataset's name, a dictionary of tables"),
    ],
)
def test_a_mistake_raises_an_input_error(graph, overrides, message):
    with pytest.raises(magna_scale.InputError, match=message):
        magna_scale.fit(graph, overrides=overrides)
