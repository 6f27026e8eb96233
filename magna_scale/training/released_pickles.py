"""Lets a whole NodeClassifier that was pickled by an earlier release be loaded."""

import sys
from types import ModuleType
from typing import Any

from torch import nn

from magna_scale.data.encoding import Encoding
from magna_scale.runs.checkpoint import state_as_encoding
from magna_scale.training.epoch_loss import EpochLoss

# Such a pickle names the class of a submodule that it no longer needs.
_module = sys.modules["magna_scale.evaluation.metrics"] = ModuleType("magna_scale.evaluation.metrics")
vars(_module)["Scores"] = nn.Module


def upgraded(state: dict[str, Any]) -> dict[str, Any]:
    if "_encoding" not in state:
        del state["_modules"]["metric"]
        data = state.pop("_trained_on")
        state.update(
            _encoding=Encoding(**state_as_encoding(data)) if data else None, _tallies=[], _epoch_loss=EpochLoss()
        )
    return {"consistency_passes": 2, "consistency_warmup": 0, **state}
