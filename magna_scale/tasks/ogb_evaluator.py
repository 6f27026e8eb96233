"""Scoring with ogb's own Evaluator."""

from importlib.metadata import distribution
from importlib.util import module_from_spec, spec_from_file_location
from typing import Any

from torch import Tensor


def official_score(dataset: str, predicted: Tensor, labels: Tensor) -> dict[str, Any]:
    """Only the Evaluator's file is loaded, because ``import ogb`` starts a version check over the network."""
    ogb = distribution("ogb")
    spec = spec_from_file_location("ogb_evaluate", str(ogb.locate_file("ogb/nodeproppred/evaluate.py")))
    assert spec is not None
    assert spec.loader is not None
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    score = module.Evaluator(dataset).eval(
        {"y_true": labels.reshape(len(labels), -1), "y_pred": predicted.reshape(len(labels), -1)}
    )
    return {"version": ogb.version, **{name: float(value) for name, value in score.items()}}
