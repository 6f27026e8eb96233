"""What SLURM knows of the job that this process is in, and asking it for a requeue."""

import logging
import math
import os
import re
import subprocess
from contextlib import suppress
from functools import cache

log = logging.getLogger(__name__)

ANSWER_SECONDS = 60
MEBIBYTES = {"": 1, "M": 1, "G": 2**10, "T": 2**20, "P": 2**30}
# Each way of asking for memory: sbatch's variable, scontrol's field, and the variable that counts its units on a node.
MEMORY_REQUESTS = (
    ("SLURM_MEM_PER_GPU", "MemPerTres", "SLURM_GPUS_ON_NODE"),
    ("SLURM_MEM_PER_NODE", "MinMemoryNode", ""),
    ("SLURM_MEM_PER_CPU", "MinMemoryCPU", "SLURM_CPUS_ON_NODE"),
)


def job_id() -> str | None:
    """A task of an array is named by its index, since one task has the id of the whole array."""
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")


def memory_bytes() -> float:
    """The memory that the job has on this node. It is infinite outside a job, and for a job that has all of it."""
    job = job_id()
    in_environment = any(variable in os.environ for variable, _, _ in MEMORY_REQUESTS)
    record = {} if in_environment or job is None else _first_record(job)  # srun without sbatch sets no such variable
    for variable, field, counter in MEMORY_REQUESTS:
        amount = re.search(r"([0-9.]+)([MGTP]?)$", os.environ.get(variable) or record.get(field, "0"))
        count = int(os.environ.get(counter, 0)) if counter else 1
        if amount and float(amount[1]) and count:
            return float(amount[1]) * MEBIBYTES[amount[2]] * 2**20 * count
    return math.inf


def requeue(only_if_preempted: bool) -> None:
    """Put the job back in the queue, unless it has been cancelled.

    SLURM requeues a preempted job by itself only if that is still running when its grace time ends.
    """
    job = job_id()
    if job is None:
        return
    try:
        record = _record(job)
        preempted = record.get("PreemptTime", "None") != "None"
        if record.get("JobState") == "RUNNING" and (preempted or not only_if_preempted):
            log.info("Requeueing job %s", job)
            subprocess.run(["scontrol", "requeue", job], check=True, timeout=ANSWER_SECONDS)
    except (OSError, subprocess.SubprocessError) as error:
        log.warning("Job %s could not be requeued (%s). Submit it again, and it continues.", job, error)


def _record(job: str) -> dict[str, str]:
    command = ["scontrol", "show", "job", job]
    text = subprocess.check_output(command, text=True, errors="replace", timeout=ANSWER_SECONDS)
    return dict(re.findall(r"(?<!\S)(\w+)=(\S*)", text))


@cache
def _first_record(job: str) -> dict[str, str]:
    """For facts that do not change. It is empty where scontrol cannot be reached, as in a container."""
    with suppress(OSError, subprocess.SubprocessError):
        return _record(job)
    return {}
