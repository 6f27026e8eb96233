"""The training objective of one batch."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from magna_scale.data.schema import listing
from magna_scale.errors import InputError
from magna_scale.sampling.batch import NO_LABEL

ClassWeights = dict[str | int, float] | str | None


def cross_entropy(passes: list[Tensor], labels: Tensor, smoothing: float, weights: Tensor | None = None) -> Tensor:
    """Summed over the first rows that have a label, and averaged over the forward passes."""
    losses = [
        F.cross_entropy(
            logits[: len(labels)], labels, weights, reduction="sum", ignore_index=NO_LABEL, label_smoothing=smoothing
        )
        for logits in passes
    ]
    return losses[0] if len(losses) == 1 else torch.stack(losses).mean()


def check_weights(weights: ClassWeights) -> None:
    by_name = isinstance(weights, dict) and all(0 < weight < math.inf for weight in weights.values())
    if not (by_name or weights in (None, "balanced")):
        raise InputError(
            f"model.class_weights is {weights!r}; set it to balanced, or to weights above 0, as in {{spam: 5}}."
        )


def weight_vector(weights: dict[str | int, float] | str, classes: list[str] | list[int], train: np.ndarray) -> Tensor:
    """Scaled to a mean of 1 over the training labels, so that a batch's loss is still divided by its node count."""
    counts, names = np.bincount(train, minlength=len(classes)), list(map(str, classes))
    if isinstance(weights, str):
        vector = 1 / counts.clip(min=1)
    else:
        vector = np.ones(len(names))
        for name, weight in weights.items():
            if str(name) not in names:
                hint = " Put yes, no, true and false in quotes." * isinstance(name, bool)
                raise InputError(f"model.class_weights names {name!r}; the classes are: {listing(names)}.{hint}")
            vector[names.index(str(name))] = weight
    return torch.from_numpy(vector * len(train) / (vector @ counts))


def disagreement(passes: list[Tensor], temperature: float) -> Tensor:
    """Each pass's squared distance from the sharpened mean of all, summed over rows and averaged over passes.

    This is the consistency loss of GRAND (Feng et al., NeurIPS 2020). No gradient flows through the mean.
    """
    probabilities = torch.stack(passes).softmax(2)
    sharpened = (probabilities.detach().mean(0).log() / temperature).softmax(1)
    return (probabilities - sharpened).square().sum() / len(passes)
