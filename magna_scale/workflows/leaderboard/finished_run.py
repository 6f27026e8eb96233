"""Reading finished runs, and deciding which may be reported together."""

import json
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from magna_scale import migrate
from magna_scale.errors import InputError
from magna_scale.formats.checkpoint import Checkpoint
from magna_scale.formats.results import FORMAT_VERSION
from magna_scale.formats.run_directory import RunDirectory
from magna_scale.readers.ogb import DATASETS
from magna_scale.settings.layers import flattened
from magna_scale.settings.roles import differences, hyperparameters, is_compared

SPLIT_COMMANDS = {"validation": "validate", "test": "test"}


class FinishedRun:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.directory = RunDirectory(path)
        self.status = self.directory.read_status()
        if not self.status.get("finished"):
            raise InputError(f"The run in {path} has not finished. Run its command or submit its job again.")
        if not (self.status["best"] and self.directory.best.exists()):
            raise InputError(f"{path} has no best.ckpt. Train it afresh, with validation and checkpoints on.")
        settings = _read(self.directory.config, yaml.safe_load)
        try:
            settings = flattened(migrate.config(settings))
            self.seed: int = settings["seed_everything"]
            self.hyperparameters = hyperparameters(settings)
            self.tf32: bool = settings["tf32"]  # like the hardware, it changes only the rounding
        except (KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{self.directory.config} is not as `fit` wrote it; restore it.") from error
        self.monitor: str = self.hyperparameters["model.monitor"]
        if self.hyperparameters["data.evaluation"] != "exact":
            raise InputError(f"{path} was validated on sampled batches. Train it afresh with data.evaluation exact.")

    def validation_score(self) -> float:
        """The exact one of the best checkpoint, which ``fit`` does not know if it validated on batches."""
        sampled = self.hyperparameters["data.sampled_validation"]
        return (self.result("validate") if sampled else self.status["best"])[self.monitor]

    def check_same(self, settings: dict[str, Any], fingerprint: str, where: str) -> None:
        """Refuse other hyperparameters or other data."""
        changes = differences(self.hyperparameters, settings, is_compared, "{key} is {before} against {after}")
        if fingerprint != self.status["fingerprint"]:
            changes.append(f"the data's fingerprint is {self.status['fingerprint'][:8]} against {fingerprint[:8]}")
        if changes:
            raise InputError(
                f"{self.path} is another experiment than {where}: {'; '.join(changes)}. "
                "A report takes one config and one dataset, so give each its own --out."
            )

    def result(self, command: str) -> dict[str, Any]:
        """What ``validate`` or ``test`` wrote, if that is the exact score of the run's best checkpoint."""
        path = self.path / f"{command}.json"
        remedy = f"Run: magna-scale {command} --ckpt_path {shlex.quote(str(self.directory.best))}"
        if not path.exists():
            raise InputError(f"{path} is missing. {remedy}")
        result = _read(path, json.loads)
        if result.get("format_version", 0) > FORMAT_VERSION:
            raise InputError(f"{path} has a later format than this release reads. Upgrade magna-scale.")
        needed = {"evaluation", "fingerprint", "overrides", "step", "parameters", "correct_and_smooth"}
        needed.add("accuracy" if "accuracy" in self.status["best"] else self.monitor)
        missing = (needed | ({"ogb"} if self.status["dataset"] in DATASETS else set())) - result.keys()
        if missing:
            raise InputError(f"{path} lacks {', '.join(sorted(missing))}. {remedy}")
        faults = {
            "holds a sampled score": result["evaluation"] != "exact",
            "is from other data than the run's": result["fingerprint"] != self.status["fingerprint"],
            f"is from other settings than the run's ({'; '.join(result['overrides'])})": result["overrides"],
            "is not of best.ckpt as it now is": result["step"] != Checkpoint.read(self.directory.best).step,
        }
        for fault, found in faults.items():
            if found:
                raise InputError(f"{path} {fault}. {remedy}")
        return result


def _read(path: Path, parse: Callable[[str], Any]) -> dict[str, Any]:
    try:
        return dict(parse(path.read_text(encoding="utf-8")))
    except (OSError, ValueError, TypeError, yaml.YAMLError) as error:
        raise InputError(f"{path} is missing or damaged; restore it, or run the command that wrote it.") from error
