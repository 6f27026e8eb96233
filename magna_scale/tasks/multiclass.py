"""The scores of a split."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.functional.classification import binary_auroc, multiclass_f1_score
from torchmetrics.utilities import dim_zero_cat


class Scores(Metric):
    """Accuracy and loss from exact counts, macro-F1 and, where both of two classes occur, ROC-AUC.

    torchmetrics' own classes fail on a batch without nodes, which is what a padded or idle rank has.
    """

    full_state_update = False
    loss: Tensor
    predicted: list[Tensor]
    labels: list[Tensor]
    margins: list[Tensor]  # of the last class over the first

    def __init__(self) -> None:
        super().__init__()
        self.num_classes = 0
        self.add_state("loss", torch.tensor(0.0), "sum")
        for name in ("predicted", "labels", "margins"):
            self.add_state(name, [], "cat")

    def update(self, logits: Tensor, labels: Tensor) -> None:
        """The logits may be on the host. What is kept goes to this rank's device, since NCCL takes nothing else."""
        self.num_classes = logits.size(1)
        self.loss += F.cross_entropy(logits, labels, reduction="sum").to(self.device)
        self.predicted.append(logits.argmax(1).to(self.device))
        self.labels.append(labels.to(self.device))
        self.margins.append((logits[:, -1] - logits[:, 0]).to(self.device))

    def compute(self) -> dict[str, float]:
        predicted, labels, margins = (dim_zero_cat(each).cpu() for each in (self.predicted, self.labels, self.margins))
        divisor = max(len(labels), 1)
        scores = {
            "accuracy": int((predicted == labels).sum()) / divisor,
            "nodes": len(labels),
            "loss": float(self.loss) / divisor,
            "macro_f1": float(multiclass_f1_score(predicted, labels, self.num_classes, validate_args=False)),
        }
        if self.num_classes == 2 and len(labels.unique()) == 2:
            # Into (0, 1) in order, or torchmetrics applies a sigmoid, which makes ties of confident scores.
            scores["roc_auc"] = float(binary_auroc(0.5 + margins.double().atan() / 4, labels, validate_args=False))
        return scores
