"""The files of a run, and its status."""

import hashlib
import itertools
import json
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from magna_scale import migrate
from magna_scale.errors import InputError
from magna_scale.files import write_text, writing
from magna_scale.settings.keys import Settings
from magna_scale.settings.roles import as_json, is_fixed

FORMAT_VERSION = 1


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.metrics = path / "metrics.csv"
        self.status = path / "run.json"
        self.best = path / "checkpoints" / "best.ckpt"
        self.last = path / "checkpoints" / "last.ckpt"
        self.own_files = [self.best, self.last, self.config, self.metrics, self.status]

    @classmethod
    def new(cls, dataset: str, settings: Settings) -> "RunDirectory":
        """A directory under ``runs/`` that no other run has. A requeued job gets the same one again."""
        job = os.environ.get("SLURM_JOB_ID")
        if job:
            experiment = sorted((key, as_json(key, value)) for key, value in settings.items() if is_fixed(key))
            digest = hashlib.sha256(json.dumps(experiment).encode()).hexdigest()[:6]
            return cls(Path("runs", f"{dataset}-job{job}-{digest}"))
        name = f"{dataset}-{time.strftime('%Y%m%d-%H%M%S')}"
        for count in itertools.count(1):
            path = Path("runs", name if count == 1 else f"{name}-{count}")
            with (
                writing(path, "Set trainer.default_root_dir to a writable folder."),
                suppress(FileExistsError),
            ):
                path.mkdir()
                break
        return cls(path)

    @classmethod
    def holding(cls, checkpoint: Path) -> "RunDirectory":
        """The run of a checkpoint; for one that was copied out, the folder that it lies in."""
        folder = checkpoint.absolute().parent
        return cls(Path(os.path.relpath(folder.parent if folder.name == "checkpoints" else folder)))

    def read_status(self) -> dict[str, Any]:
        if not self.status.exists():
            return {}
        try:
            status = json.loads(self.status.read_text(encoding="utf-8"))
            version = status["format_version"]
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self.status} is damaged, or is not magna-scale's; move it away.") from error
        migrate.check_version(self.path, version, FORMAT_VERSION)
        return migrate.run_status(status)

    def write_status(self, *, finished: bool, **facts: Any) -> None:
        status = {"format_version": FORMAT_VERSION, "finished": finished, **facts}
        write_text(self.status, json.dumps(status, indent=2) + "\n")

    def check_nothing_to_lose(self) -> None:
        """A run without ``last.ckpt`` starts from the beginning, and must not overwrite another's files."""
        for path in [self.best, self.metrics, *([] if self.read_status() else [self.config])]:
            if path.exists():
                raise InputError(
                    f"{path} exists, but there is no {self.last} to continue from. "
                    "Choose another trainer.default_root_dir, or move that file away."
                )

    def remove_leftovers(self) -> None:
        """Delete what a killed job was writing. Call it only while holding the run's lock."""
        for path in self.own_files:
            for leftover in path.parent.glob(f".{path.name}.*.tmp"):
                leftover.unlink()
