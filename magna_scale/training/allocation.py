"""Trainer settings that follow from how the job was started: by srun, by torchrun, or directly."""

import logging
import os
import platform
import re
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning.accelerators import CUDAAccelerator
from pytorch_lightning.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from magna_scale.errors import InputError
from magna_scale.job import cuda

log = logging.getLogger(__name__)

PORTS = range(15_000, 30_000)  # below those that Linux gives to outgoing connections
PORTS_A_JOB = 101  # it shares no factor with their number, so jobs take turns with all of them


def fit_to_allocation(trainer: dict[str, Any], training: bool) -> ClusterEnvironment:
    """Fill in ``devices`` and ``num_nodes`` or refuse a mismatch, and say who starts the processes."""
    on_gpus = trainer["accelerator"] in ("auto", "gpu", "cuda") and _gpus_are_usable(trainer)
    if TorchElasticEnvironment.detect():
        per_node = int(os.environ["LOCAL_WORLD_SIZE"])
        _adopt(trainer, "torchrun", int(os.environ["WORLD_SIZE"]) // per_node, per_node)
        return TorchElasticEnvironment()
    tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS", 0))
    if tasks > 1:
        nodes = int(os.environ["SLURM_STEP_NUM_NODES"])
        layout = os.environ["SLURM_STEP_TASKS_PER_NODE"]  # such as 4, 4(x2) or 3,1
        if "," in layout:
            raise InputError(f"The nodes run unequal numbers of tasks ({layout}); use --ntasks-per-node.")
        if on_gpus and torch.cuda.device_count() != tasks // nodes:
            raise InputError(
                f"This node runs {tasks // nodes} tasks, and each sees {torch.cuda.device_count()} GPUs. Give "
                "--ntasks-per-node and --gpus-per-node the same number, and leave out --gpus-per-task."
            )
        _adopt(trainer, "srun", nodes, tasks // nodes)
        # Lightning insists on this. `srun --ntasks` leaves it out, or leaves it at the job's number.
        os.environ["SLURM_NTASKS_PER_NODE"] = str(tasks // nodes)
        _choose_meeting_place()
        return SLURMEnvironment(auto_requeue=False)  # Lightning's requeue saves inside the signal handler
    allocated = int(os.environ.get("SLURM_NTASKS", 1))
    if trainer["num_nodes"] > 1:
        raise InputError(f"trainer.num_nodes is {trainer['num_nodes']}; start several nodes with srun or torchrun.")
    if training and not tasks and allocated > 1:
        raise InputError(
            f"This is one process, in a job of {allocated} tasks. "
            "Put srun before the command to use every task, or srun --ntasks=1 to use one."
        )
    return LightningEnvironment()  # this process starts a process for each further device itself


def _choose_meeting_place() -> None:
    """Give this step's ranks their own address and port. Lightning's are the same for all steps of a job."""
    nodes = os.environ.get("SLURM_STEP_NODELIST", "127.0.0.1")
    number = PORTS_A_JOB * int(os.environ.get("SLURM_JOB_ID", 0)) + int(os.environ.get("SLURM_STEP_ID", 0))
    os.environ.setdefault("MASTER_ADDR", SLURMEnvironment.resolve_root_node_address(nodes))
    os.environ.setdefault("MASTER_PORT", str(PORTS[number % len(PORTS)]))


def launched_ranks() -> int:
    """How many processes srun or torchrun has started with this one."""
    return max(int(os.environ.get(name, 1)) for name in ("SLURM_STEP_NUM_TASKS", "WORLD_SIZE"))


def names_one_device(devices: Any) -> bool:
    """Whether ``trainer.devices`` says so. auto does not."""
    return len(devices) == 1 if isinstance(devices, list) else str(devices) == "1"


def _gpus_are_usable(trainer: dict[str, Any]) -> bool:
    """GPUs that torch cannot use are refused if they were asked for. Otherwise the CPU runs, after a warning."""
    given = cuda.slurm_gave_gpus()
    if torch.cuda.is_available():
        reason = torch.version.cuda and cuda.why_unsupported(_chosen_gpus(trainer["devices"]))
        if not reason:
            return True
    elif given or cuda.machine_has_gpus():
        reason = cuda.why_unavailable()
    else:
        return False
    owner = "SLURM gave this job GPUs" if given else "This machine has GPUs"
    problem = f"{owner}, but torch {torch.__version__} cannot use them: {reason}. {cuda.install_advice()}"
    if given or trainer["accelerator"] != "auto":
        raise InputError(f"{problem} Or pass --trainer.accelerator cpu to run without them.")
    log.warning("running on the CPU. %s --trainer.accelerator cpu silences this.", problem)
    trainer["accelerator"] = "cpu"  # Lightning counts GPUs without asking whether they work
    return False


def _chosen_gpus(devices: Any) -> list[int]:
    try:
        return CUDAAccelerator.parse_devices(-1 if devices == "auto" else devices) or []
    except (MisconfigurationException, ValueError, TypeError):  # the Trainer refuses them next
        return []


def _adopt(trainer: dict[str, Any], launcher: str, nodes: int, per_node: int) -> None:
    devices = trainer["devices"]
    count = len(devices) if isinstance(devices, list) else devices
    if str(count) not in ("auto", "-1", str(per_node)) or trainer["num_nodes"] not in (1, nodes):
        raise InputError(
            f"{launcher} started {per_node} processes on each of {nodes} nodes, but trainer.devices is {devices} "
            f"and trainer.num_nodes is {trainer['num_nodes']}. Leave both out, and they follow {launcher}."
        )
    trainer.update(num_nodes=nodes, devices=devices if isinstance(devices, list) else per_node)


def hardware(device: torch.device) -> str:
    """The name of a rank's GPU or processor."""
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        return f"{properties.name} ({properties.total_memory / 2**30:.0f} GiB)"
    info = Path("/proc/cpuinfo")
    names = re.findall(r"^model name\s*: (.+)", info.read_text(), re.MULTILINE) if info.exists() else []
    return f"{names[0] if names else platform.machine()} ({device.type.upper()})"
