"""Whether the installed torch can use this machine's NVIDIA GPUs, and how it multiplies matrices on them."""

import os
import re
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch


def install_advice() -> str:
    install = f"pip install --force-reinstall torch=={torch.__version__.partition('+')[0]}"
    return (
        f"With NVIDIA's driver 580 or later and a GPU newer than the V100, install PyPI's CUDA 13 build: `{install}`. "
        f"Otherwise install the CUDA 12.6 build: `{install} --index-url https://download.pytorch.org/whl/cu126`."
    )


def why_unavailable() -> str:
    """For a machine that has GPUs, although ``torch.cuda.is_available()`` is false."""
    if torch.version.cuda is None:
        return "it is built without CUDA"
    return f"it is built for CUDA {torch.version.cuda}, and finds no driver for that"


def why_unsupported(gpus: Iterable[int]) -> str | None:
    """Torch calls a GPU available even if it has no code for it, and then fails at the first operation."""
    built = re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    for gpu in gpus if built else ():
        major, minor = torch.cuda.get_device_capability(gpu)
        # Machine code (sm) runs on later GPUs of its generation, and PTX (compute) on all later ones.
        if not any(int(n) <= 10 * major + minor and (kind == "compute" or int(n) // 10 == major) for kind, n in built):
            return f"it has no code for the {torch.cuda.get_device_name(gpu)}, of compute capability {major}.{minor}"
    return None


def slurm_gave_gpus() -> bool:
    names = "SLURM_GPUS_ON_NODE", "SLURM_JOB_GPUS", "SLURM_STEP_GPUS"
    return any(map(os.environ.get, names)) and os.environ.get(names[0]) != "0"


def only_cpu() -> bool:
    """Whether there is no GPU to use, and none to warn of."""
    return not (torch.cuda.is_available() or torch.mps.is_available() or slurm_gave_gpus() or machine_has_gpus())


def machine_has_gpus() -> bool:
    """Found without CUDA. GPUs that the user has hidden do not count."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    if torch.cuda.device_count():  # a CUDA build asks the driver's management library, which any version answers
        return True
    try:
        listed = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return False
    return bool(listed.stdout.strip())


@contextmanager
def tf32_products(enabled: bool) -> Iterator[None]:
    """``torch.set_float32_matmul_precision`` would change the results of some CPUs too."""
    if not enabled:
        yield
        return
    before = torch.backends.cuda.matmul.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before
