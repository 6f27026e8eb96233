"""The loaders that Lightning gets for validation, test and prediction."""

from collections.abc import Iterator

from magna_scale.inference.evaluation import Request
from magna_scale.sampling.loader import BatchLoader


class ExactBatch:
    """Exact evaluation is one step, so this is its own loader. Lightning would take the bare request apart."""

    def __init__(self, request: Request) -> None:
        self.request = request

    def __len__(self) -> int:
        return 1

    def __iter__(self) -> Iterator["ExactBatch"]:
        yield self


class FixedLoader(BatchLoader):
    """The loader of sampled evaluation. Its batches never change, so that scores can be compared."""

    def set_epoch(self, epoch: int) -> None:
        pass
