"""Starting and connecting a trainer's processes ahead of its run."""

import atexit
import gc
import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist
from pytorch_lightning import Trainer

from magna_scale.errors import InputError
from magna_scale.job.ranks import Ranks
from magna_scale.training.lightning_internals import timeout_of


def launch_ranks(trainer: Trainer) -> Ranks:
    if trainer.strategy.launcher is not None:
        trainer.strategy.launcher.launch(lambda: None, trainer=trainer)
        with _connecting():
            trainer.strategy.setup_environment()
    ranks = Ranks(trainer.global_rank, trainer.world_size)
    if ranks.rank > 0:  # one voice is enough
        logging.getLogger("magna_scale").setLevel(logging.WARNING)
    if ranks.size > 1:
        with _connecting():
            ranks.group = dist.new_group(backend="gloo", timeout=timeout_of(trainer))
        atexit.register(_disconnect, ranks)
        # trainer.max_time broadcasts after every step, and over NCCL the host would wait for its GPU.
        trainer.strategy.broadcast = ranks.broadcast  # type: ignore[method-assign]
    return ranks


def _disconnect(ranks: Ranks) -> None:
    """End gloo's threads while Python still runs: one that frees a tensor during shutdown aborts the process."""
    gc.collect()  # the threads end with the last reference to their group, and DDP's wrapper holds one
    ranks.group = None
    if dist.is_initialized():
        dist.destroy_process_group()


@contextmanager
def _connecting() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"The ranks could not connect: {cause}. They talk over gloo, beside NCCL on GPUs, and gloo listens at the "
            "address of the host's name, which may be a local one such as 127.0.1.1. If that is the cause, set "
            "GLOO_SOCKET_IFNAME to a network interface that joins the nodes, such as eth0 or ib0; `ip address` "
            "lists them."
        ) from error
