"""Ranking the configs of a folder's runs. It reads no test score."""

import json
import logging
from pathlib import Path
from typing import Any

from magna_scale.errors import InputError
from magna_scale.files import write_text
from magna_scale.formats.overwriting import check_folder_is_free, is_record
from magna_scale.settings.keys import section_of
from magna_scale.settings.roles import as_json, is_compared
from magna_scale.tasks.scores import METRICS
from magna_scale.workflows.leaderboard.finished_run import FinishedRun
from magna_scale.workflows.leaderboard.markdown import dataset_title, plus_minus, summary, table

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


def write_ranking(out: Path) -> None:
    if not is_record(out / "ranking.json"):
        check_folder_is_free(out, ["ranking.json", "ranking.md"])
    runs = []
    left_out = []
    for status in sorted(out.rglob("run.json")):
        try:
            run = FinishedRun(status.parent)
            run.validation_score()  # which may be missing
            runs.append(run)
        except InputError as error:
            left_out.append(str(error))
    if not runs:
        raise InputError(f"{out} holds no run to rank. {left_out[0] if left_out else 'Give --out a folder of runs.'}")
    _check_one_dataset(runs)
    other = next((run for run in runs if run.monitor != runs[0].monitor), None)
    if other:
        raise InputError(f"{other.path} and {runs[0].path} differ in model.monitor. Give each score its own folder.")
    configs = _by_config(runs, out)
    data = {key: runs[0].status[key] for key in ("dataset", "stand_in")}
    ranking = {
        "format_version": FORMAT_VERSION,
        **data,
        "metric": runs[0].monitor,
        "configs": configs,
        "left_out": left_out,
    }
    write_text(out / "ranking.json", json.dumps(ranking, indent=2) + "\n")
    rows = [
        [
            plus_minus(config["validation"]),
            len(config["runs"]),
            ", ".join(f"{key} {value}" for key, value in config["settings"].items()),
            config["runs"][0],
        ]
        for config in configs
    ]
    parts = [
        f"# Validation {METRICS[runs[0].monitor].title} on {dataset_title(data)}",
        table(["Validation", "Seeds", "Settings that differ", "First run"], rows),
        *([table(["Left out"], ([reason] for reason in left_out))] if left_out else []),
    ]
    text = "\n\n".join(parts) + "\n"
    write_text(out / "ranking.md", text)
    log.info("%s\nWrote %s and .json", text, out / "ranking.md")


def _by_config(runs: list[FinishedRun], out: Path) -> list[dict[str, Any]]:
    """Runs that differ only in their seed count together, and a seed counts once. The best config is first."""
    groups: dict[frozenset[tuple[str, str]], dict[int, FinishedRun]] = {}
    for run in runs:
        compared = [(key, as_json(key, value)) for key, value in run.hyperparameters.items() if is_compared(key)]
        settings = frozenset([*compared, ("ranks", str(run.status["ranks"]))])
        groups.setdefault(settings, {}).setdefault(run.seed, run)
    shared = frozenset.intersection(*groups)
    configs: list[dict[str, Any]] = [
        {
            "validation": summary([run.validation_score() for run in seeds.values()]),
            "settings": {key: json.loads(value) for key, value in sorted(settings - shared)},
            "runs": [str(run.path.relative_to(out)) for run in seeds.values()],
        }
        for settings, seeds in groups.items()
    ]
    return sorted(configs, key=lambda config: -METRICS[runs[0].monitor].merit(config["validation"]["mean"]))


def _check_one_dataset(runs: list[FinishedRun]) -> None:
    """Some settings change a dataset's fingerprint, so only runs that agree on them must share it."""
    firsts: dict[str, FinishedRun] = {}
    for run in runs:
        data = section_of(run.hyperparameters, "data")
        layout = [data["symmetrize"], data["use_features"], data["feature_dtype"], section_of(data, "tables")]
        alike = firsts.setdefault(json.dumps(layout, sort_keys=True), run)
        for other, key in [(runs[0], "dataset"), (runs[0], "stand_in"), (alike, "fingerprint")]:
            if run.status[key] != other.status[key]:
                raise InputError(
                    f"{run.path} and {other.path} were trained on different data: {key} is {run.status[key]} and "
                    f"{other.status[key]}. Give each dataset its own folder."
                )
