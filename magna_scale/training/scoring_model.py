"""Running a Predictor under a Trainer, for its devices, ranks, precision, loggers and callbacks."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from magna_scale.inference.evaluation import Outputs, Request
from magna_scale.training.datamodule import ExactBatch
from magna_scale.training.node_model import NodeClassifier


class ScoringModel(NodeClassifier):
    """Takes exact outputs from ``evaluate``, and hands each batch's outputs to ``collect``."""

    evaluate: Callable[[Request], Outputs]
    collect: Callable[[Outputs], None]

    def predict_step(self, batch: Any, batch_idx: int) -> dict[str, Tensor]:
        """The probabilities are for callbacks alone, which go without where a copy would exceed the budget."""
        outputs, _ = self._outputs(batch)
        if isinstance(batch, ExactBatch) and outputs.values.is_cpu:
            budget = batch.request.budget
            if 2 * outputs.values.nbytes * budget.local_ranks > budget.host_bytes:
                return {"node_id": outputs.nodes}
        return self._predicted(outputs)

    def _exact_outputs(self, request: Request) -> Outputs:
        return self.evaluate(request)

    def _outputs(self, batch: Any) -> tuple[Outputs, Tensor]:
        outputs, labels = super()._outputs(batch)
        self.collect(outputs)
        return outputs, labels
