"""How much memory exact inference takes, on a GPU and on the host, and so where it keeps its rows."""

import math
import os
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from magna_scale.errors import InputError
from magna_scale.inference.scratch import RowAllocator, check_space
from magna_scale.nn.model import MAGNA
from magna_scale.ops import reference
from magna_scale.ops.backends import choose
from magna_scale.ops.cpu.diffusion import padded_width
from magna_scale.runs.data_settings import DataSettings

FLOAT = 4


class Budget(NamedTuple):
    gpu_bytes: float = math.inf  # for each rank
    host_bytes: float = math.inf  # for all ranks of the machine
    local_ranks: int = 1
    scratch_dir: Path = Path()


class Sizes(NamedTuple):
    nodes: int
    edges: int
    rows: int  # the nodes that this rank holds
    wanted: int  # those of them that need logits
    chunk: int


def working_bytes(network: MAGNA, sizes: Sizes, fused: bool = True) -> int:
    """A bound on what must be on the GPU: the edges, one head's diffusion and one chunk's dense layers."""
    args = network.init_args
    # Source, target and weight; then the relation; then what sorting and the reference backend add.
    per_edge = 13 + 8 * bool(args["num_relations"]) + 56 * bool(args["top_k"]) + 40 * (not fused)
    channels = network.hidden_channels // args["heads"]
    normalized = args.get("degree_normalization", False)  # it counts each node's edges, and copies the head
    per_edge += 5 * normalized
    # The head as it arrives and as ranks exchange it, its start, and two states; then offsets and row sums.
    per_node = FLOAT * ((5 if fused else 8) + normalized) * (channels + 2) + 48
    per_row = FLOAT * (network.in_channels + network.out_channels + (args["expansion"] + 6) * network.hidden_channels)
    partial_sums = FLOAT * channels * sizes.edges // 256
    edges = sizes.edges + sizes.nodes
    return per_edge * edges + per_node * sizes.nodes + partial_sums + per_row * min(sizes.chunk, sizes.nodes)


def holding_bytes(network: MAGNA, sizes: Sizes) -> int:
    """What the rows add if they stay on the GPU: each block's input and heads, or later the logits and their loss."""
    width = network.hidden_channels
    during = sizes.rows * (2 * width + 2 * network.init_args["heads"])
    return FLOAT * max(during, sizes.rows * width + 2 * sizes.wanted * network.out_channels)


def rows_fit_on_gpu(network: MAGNA, sizes: Sizes, budget: float) -> bool:
    weight = network.classifier.weight
    wide = weight.element_size() > FLOAT
    fused = not wide and choose(network.backend, weight.device, torch.float32) is not reference
    working = working_bytes(network, sizes, fused) * (1 + wide)
    if working > budget:
        raise InputError(
            f"Exact evaluation needs {working / 1e9:.1f} GB on the GPU for the edges and one head, and "
            f"data.gpu_memory_gb is {budget / 1e9:.3g}. Raise it, use more heads, or set data.evaluation to sampled."
        )
    return working + holding_bytes(network, sizes) * (1 + wide) <= budget


def host_working_bytes(network: MAGNA, sizes: Sizes) -> int:
    """A bound on what one rank keeps in the host's memory even when its rows are elsewhere."""
    args, weight = network.init_args, network.classifier.weight
    number = max(weight.element_size(), FLOAT)
    # The edges as renumbered and with their loops, which later make way for one head's weights; then the relations.
    edges = (4 + number + 40 * bool(args["num_relations"])) * (sizes.edges + sizes.nodes) + 48 * sizes.nodes
    results = (2 * number * network.out_channels + 32) * sizes.wanted
    channels = padded_width(network.hidden_channels // args["heads"]) + 2
    if not weight.is_cpu:
        return edges + results + number * channels * sizes.nodes
    if network.backend in ("reference", "triton"):
        return edges + results + working_bytes(network, sizes, fused=False) * number // FLOAT
    # The head as it is held and as ranks exchange it, three states, and the outcome.
    head = number * channels * sizes.nodes * (5 + (sizes.rows < sizes.nodes) + args.get("degree_normalization", False))
    per_row = number * (network.in_channels + network.out_channels + (args["expansion"] + 6) * network.hidden_channels)
    return edges + max(head, results) + per_row * min(sizes.chunk, sizes.nodes)


def allocator_for_rows(network: MAGNA, sizes: Sizes, budget: Budget) -> RowAllocator:
    """The GPU, the host's memory or the scratch folder: the first that has room. A hopeless budget is refused."""
    weight, ranks = network.classifier.weight, budget.local_ranks
    if not weight.is_cpu and (not weight.is_cuda or rows_fit_on_gpu(network, sizes, budget.gpu_bytes)):
        return RowAllocator(weight.dtype, weight.device)
    working = ranks * host_working_bytes(network, sizes)
    if working > budget.host_bytes:
        raise InputError(
            f"Exact evaluation needs {working / 1e9:.3g} GB for the edges and one head on each of this machine's ranks "
            f"({ranks}), and data.memory_gb is {budget.host_bytes / 1e9:.3g}. Raise it, use fewer ranks or more "
            "heads, or set data.evaluation to sampled."
        )
    rows = ranks * sizes.rows * 2 * (network.hidden_channels + network.init_args["heads"]) * weight.element_size()
    if working + rows <= budget.host_bytes:
        return RowAllocator(weight.dtype, torch.device("cpu"))
    check_space(budget.scratch_dir, rows)
    return RowAllocator(weight.dtype, torch.device("cpu"), budget.scratch_dir)


def budget_of(data: DataSettings, free_gpu_bytes: float = math.inf, local_ranks: int = 1) -> Budget:
    gpu_bytes = 0.75 * free_gpu_bytes if data.gpu_memory_gb is None else 1e9 * data.gpu_memory_gb
    host_bytes = default_host_bytes() if data.memory_gb is None else 1e9 * data.memory_gb
    return Budget(gpu_bytes, host_bytes, local_ranks, data.scratch_dir)


def free_gpu_bytes(device: torch.device) -> int:
    """What torch holds for reuse counts as free."""
    reusable = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(torch.cuda.mem_get_info(device)[0]) + reusable


def default_host_bytes() -> float:
    """Three quarters of the machine's memory, or of what SLURM gave the job on it."""
    per_cpu = int(os.environ.get("SLURM_MEM_PER_CPU", 0)) * int(os.environ.get("SLURM_CPUS_ON_NODE", 0))
    mebibytes = int(os.environ.get("SLURM_MEM_PER_NODE", 0)) or per_cpu  # 0 stands for all
    return 0.75 * min(mebibytes * 2**20 or math.inf, psutil.virtual_memory().total)
