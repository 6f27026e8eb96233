"""Scoring a checkpoint under a Trainer, for its devices, ranks, precision, loggers and callbacks."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from magna_scale.graph.encoding import Encoding
from magna_scale.inference.evaluation import Outputs, Request
from magna_scale.training.classifier import NodeClassifier
from magna_scale.training.loaders import ExactBatch


class ScoringClassifier(NodeClassifier):
    """Evaluates by the command's own function, and keeps a summary of each batch for it."""

    def __init__(
        self,
        network: nn.Module,
        encoding: Encoding,
        evaluate: Callable[[Request], Outputs],
        summarize: Callable[[Outputs], Any],
        **options: Any,
    ) -> None:
        super().__init__(network, **options)
        self._encoding, self._evaluate, self._summarize = encoding, evaluate, summarize
        self.summaries: list[Any] = []

    def predict_step(self, batch: Any, batch_idx: int) -> dict[str, Tensor]:
        """The probabilities are for callbacks alone, which go without where a copy would exceed the budget."""
        outputs, _ = self._outputs(batch)
        if isinstance(batch, ExactBatch) and outputs.values.is_cpu:
            budget = batch.request.budget
            if 2 * outputs.values.nbytes * budget.local_ranks > budget.host_bytes:
                return {"node_id": outputs.nodes}
        return self._predicted(outputs)

    def _exact_outputs(self, request: Request) -> tuple[Outputs, Tensor]:
        outputs = self._evaluate(request)
        return outputs, request.graph.targets(outputs.nodes.numpy())

    def _outputs(self, batch: Any) -> tuple[Outputs, Tensor]:
        outputs, targets = super()._outputs(batch)
        self.summaries.append(self._summarize(outputs))
        return outputs, targets
