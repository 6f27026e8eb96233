"""What a command makes of the job that it is in, and of the machine's GPUs."""

import os
from pathlib import Path

import pytest
import torch
from commands import SMALL, read_json, run
from pretend_gpus import pretend_gpus
from pytorch_lightning import Trainer

from magna_scale import GraphDataModule
from magna_scale.errors import InputError
from magna_scale.training.allocation import fit_to_allocation

pytestmark = pytest.mark.filterwarnings("ignore:The `srun` command")


def srun(tasks, nodes, layout):
    step = {"NUM_TASKS": tasks, "NUM_NODES": nodes, "TASKS_PER_NODE": layout}
    return {"SLURM_JOB_ID": 1, "SLURM_NTASKS": tasks, **{f"SLURM_STEP_{key}": value for key, value in step.items()}}


def allocate(monkeypatch, environment, gpus=0, **trainer):
    for name, value in environment.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.version, "cuda", None)
    trainer = {"accelerator": "auto", "devices": "auto", "num_nodes": 1, **trainer}
    return trainer, fit_to_allocation(trainer, training=True)


def test_devices_and_nodes_follow_the_allocation(monkeypatch):
    trainer, environment = allocate(monkeypatch, {**srun(8, 2, "4(x2)"), "SLURM_NTASKS_PER_NODE": 4}, gpus=4)
    assert (trainer["devices"], trainer["num_nodes"], environment.auto_requeue) == (4, 2, False)


@pytest.mark.parametrize(
    ("environment", "options", "message"),
    [
        (srun(4, 2, "2(x2)"), {"devices": 4}, "srun started 2 processes on each of 2 nodes"),
        (srun(4, 2, "2(x2)"), {"num_nodes": 3}, "trainer.num_nodes is 3"),
        (srun(4, 2, "3,1"), {}, "unequal numbers of tasks"),
        (srun(4, 2, "2(x2)"), {"gpus": 4}, "runs 2 tasks, and each sees 4 GPUs"),
        (srun(4, 2, "2(x2)"), {"gpus": 1}, "leave out --gpus-per-task"),
        (srun(2, 2, "1(x2)") | {"SLURM_GPUS_ON_NODE": 1}, {}, "SLURM gave this job GPUs"),
        ({"SLURM_JOB_ID": 1, "SLURM_JOB_GPUS": 0}, {}, "SLURM gave this job GPUs"),
        ({"SLURM_JOB_ID": 1, "SLURM_NTASKS": 4}, {}, "Put srun before the command"),
        ({}, {"num_nodes": 2}, "srun or torchrun"),
        ({"TORCHELASTIC_RUN_ID": "x", "WORLD_SIZE": 4, "LOCAL_WORLD_SIZE": 4}, {"devices": 2}, "torchrun started 4"),
    ],
)
def test_a_mismatch_with_the_allocation_is_refused(monkeypatch, environment, options, message):
    with pytest.raises(InputError, match=message):
        allocate(monkeypatch, environment, **options)


@pytest.mark.parametrize("stale", [{}, {"SLURM_NTASKS_PER_NODE": 4}], ids=["no_count", "the_jobs_count"])
def test_srun_needs_no_ntasks_per_node(monkeypatch, stale):
    trainer, environment = allocate(monkeypatch, srun(2, 1, "2") | stale)
    environment.validate_settings(trainer["devices"], trainer["num_nodes"])
    assert (trainer["devices"], trainer["num_nodes"]) == (2, 1)


def test_each_step_of_a_job_meets_on_its_own_first_node_at_its_own_port(monkeypatch):
    places = []
    for job, step, nodes in [(7, 0, "gpu[03-04]"), (7, 1, "gpu[03-04]"), (7, 2, "gpu05,gpu09"), (8, 0, "gpu03")]:
        for name in ("MASTER_ADDR", "MASTER_PORT"):
            monkeypatch.delenv(name, raising=False)
        own = {"SLURM_JOB_ID": job, "SLURM_STEP_ID": step, "SLURM_STEP_NODELIST": nodes, "SLURM_NODELIST": "gpu[01-09]"}
        environment = allocate(monkeypatch, srun(2, 1, "2") | own)[1]
        places.append((environment.main_address, environment.main_port))
    assert [address for address, _ in places] == ["gpu03", "gpu03", "gpu05", "gpu03"]
    assert len(set(places)) == 4


@pytest.fixture(params=["CPU build", "old driver", "V100"])
def unusable_gpu(request, monkeypatch, tmp_path):
    """A machine with a GPU that its torch cannot use. Gives the reason."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.version, "cuda", None if request.param == "CPU build" else "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: request.param == "V100")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: int(request.param != "CPU build"))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "sm_90a", "compute_120"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla V100")
    monkeypatch.setattr(torch.cuda, "get_rng_state_all", list)
    Path("nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: Tesla V100'\n")
    Path("nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    return {"CPU build": "built without CUDA", "old driver": "CUDA 13.0", "V100": "no code for the Tesla V100"}[
        request.param
    ]


@pytest.mark.filterwarnings("ignore:GPU available but not used")
def test_a_gpu_that_torch_cannot_use_is_warned_of_or_refused(unusable_gpu, monkeypatch, capsys):
    fit = f"fit {SMALL} --trainer.max_epochs 1"
    run(f"{fit} --trainer.accelerator auto --trainer.default_root_dir run")
    assert read_json("run/run.json")["hardware"].endswith("(CPU)")
    messages = [capsys.readouterr().out]
    run(f"{fit} --trainer.accelerator cuda", status=2)
    messages.append(capsys.readouterr().err)
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "1")
    run(f"{fit} --trainer.accelerator auto", status=2)
    messages.append(capsys.readouterr().err)
    for message, start in zip(messages, ["running on the CPU", "This machine has", "SLURM gave"], strict=True):
        assert [part in message for part in (start, unusable_gpu, "driver 580", "whl/cu126")] == [True] * 4
    run(f"{fit} --trainer.accelerator cpu")
    assert "GPU" not in capsys.readouterr().out


@pytest.mark.parametrize("unusable_gpu", ["V100"], indirect=True)
@pytest.mark.parametrize("capability", [(7, 5), (8, 9), (9, 0), (13, 0)])
def test_a_gpu_needs_only_code_of_its_generation_or_ptx(unusable_gpu, monkeypatch, capability):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda gpu: [(7, 0), capability][gpu])
    fit_to_allocation(trainer := {"accelerator": "auto", "devices": [1], "num_nodes": 1}, training=True)
    assert trainer["accelerator"] == "auto"


@pytest.mark.parametrize("unusable_gpu", ["CPU build"], indirect=True)
def test_hidden_gpus_get_no_warning(unusable_gpu, monkeypatch, caplog):
    allocate(monkeypatch, {"CUDA_VISIBLE_DEVICES": ""})
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("environment", "ranks", "threads"),
    [
        ({}, 1, 11),
        ({}, 2, 5),
        ({"SLURM_CPUS_PER_TASK": 8}, 2, 3),  # one task that starts both ranks
        (srun(2, 1, "2") | {"SLURM_CPUS_PER_TASK": 8}, 2, 7),
        (srun(2, 1, "2") | {"SLURM_CPUS_ON_NODE": 2}, 2, 1),
        ({"SLURM_CPUS_PER_TASK": 72}, 1, 16),
    ],
)
def test_sampling_threads_follow_the_ranks_cores(monkeypatch, environment, ranks, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(12)), raising=False)
    data = GraphDataModule(features_on_gpu=False)
    place = {"SLURM_PROCID": 0, "SLURM_LOCALID": 0, "SLURM_NODEID": 0}
    with pytest.MonkeyPatch.context() as inner:
        options, cluster = allocate(inner, environment | place, gpus=ranks, devices=ranks)
        with pretend_gpus(ranks):
            data.trainer = Trainer(**options, plugins=[cluster], logger=False)
            assert data.train_dataloader().num_workers == threads
