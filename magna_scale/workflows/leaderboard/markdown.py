"""Figures and tables in Markdown, in which a user's text stays text."""

import re
import statistics
from collections.abc import Iterable, Sequence
from typing import Any


def summary(values: Sequence[float]) -> dict[str, Any]:
    """The mean and the unbiased standard deviation, which one value does not have."""
    return {"mean": statistics.fmean(values), "std": statistics.stdev(values) if len(values) > 1 else None}


def plus_minus(figure: dict[str, Any]) -> str:
    """As the leaderboard prints it, unless that would round a small error away."""
    layout = ".3g" if 0 < abs(figure["mean"]) < 0.01 else ".4f"
    return f"{figure['mean']:{layout}}" + ("" if figure["std"] is None else f" ± {figure['std']:{layout}}")


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *([_escape(str(cell)) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _escape(text: str) -> str:
    """An underscore inside a word, and an ampersand before a space, mean nothing to Markdown."""
    return re.sub(r"[\\`*\[\]<>|~$]|&(?! )|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def dataset_title(record: dict) -> str:
    return f"{record['dataset']} (stand-in)" if record["stand_in"] else record["dataset"]
