"""What a search found, as a page of Markdown and a plot."""

import statistics
from itertools import accumulate
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from optuna.trial import FrozenTrial, TrialState

from magna_scale.files import atomic, write_text, writing
from magna_scale.workflows.leaderboard.markdown import plus_minus, summary, table
from magna_scale.workflows.tune.study import ENDED, Finalist, Study


def write_report(study: Study, finalists: list[Finalist], dataset: str) -> str:
    """Returns the page's headline and its table of finalists."""
    trials = study.trials(*ENDED)
    title = f"Validation {study.metric.title}"
    winner = finalists[0]
    first = next(each for each in finalists if each.trial.number == 0)
    best, start = (statistics.fmean(each.scores) for each in (winner, first))
    verdict = f"Trial {winner.trial.number} scores {best:.4f}, and the config that the search began with {start:.4f}."
    unbeaten = f"No trial beat the config that the search began with, at {start:.4f}, by more than seeds differ."
    rows = [[each.trial.number, plus_minus(summary(each.scores)), changes(each.trial)] for each in finalists]
    final = [
        unbeaten if winner is first else verdict,
        table(["Trial", f"With {len(winner.scores)} fresh seeds", "Changes"], rows),
    ]
    parts = [
        f"# {title} on {dataset}",
        *final,
        f"The search ran {len(trials)} trials in {study.minutes():.1f} minutes, and scored no test node. "
        "The fresh seeds chose `best.yaml`.",
        "![Each trial's score](trials.svg)",
        table(["Trial", title, "Changes"], ([trial.number, outcome(trial), changes(trial)] for trial in trials)),
    ]
    _plot(study, title, study.out / "trials.svg")
    write_text(study.out / "report.md", "\n\n".join(parts) + "\n")
    return "\n\n".join(final)


def outcome(trial: FrozenTrial) -> str:
    if trial.state == TrialState.FAIL:
        return f"none. {trial.user_attrs['problem']}"
    return f"{trial.value:.4f}, and pruned there" if trial.state == TrialState.PRUNED else f"{trial.value:.4f}"


def changes(trial: FrozenTrial) -> str:
    return ", ".join(f"{key} {value}" for key, value in sorted(trial.user_attrs["flags"].items())) or "none"


def _plot(study: Study, title: str, path: Path) -> None:
    figure = Figure((6, 3.2), layout="constrained")
    axes = figure.subplots()
    for state, style in [(TrialState.PRUNED, "x"), (TrialState.COMPLETE, "o")]:
        trials = study.trials(state)
        numbers = [trial.number for trial in trials]
        scores = [trial.value or 0 for trial in trials]
        axes.plot(numbers, scores, style, markersize=4, label=state.name.capitalize())
    leading = list(accumulate(scores, lambda *pair: max(pair, key=study.metric.merit)))
    axes.step(numbers, leading, where="post", color="0.5", label="Best so far")
    axes.set(xlabel="Trial", ylabel=title)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    with writing(path), atomic(path) as temporary:
        figure.savefig(temporary, format="svg")
