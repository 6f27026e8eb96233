"""A search that any number of workers share through a folder. See docs/reference/formats.md.

Optuna's journal holds the trials. A worker claims a trial's folder as ``fit`` claims a run directory, and so the trial
of a dead worker is continued by the next that comes along.
"""

import json
import math
import random
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import optuna
from optuna.trial import FrozenTrial, TrialState

from magna_scale import migrate
from magna_scale.errors import InputError
from magna_scale.files import one_builder, writing
from magna_scale.job.lock import InUse, RunLock
from magna_scale.tasks.task import Metric
from magna_scale.workflows.tune.journal import Journal
from magna_scale.workflows.tune.leads import Lead
from magna_scale.workflows.tune.space import Space

FORMAT_VERSION = 2
JOURNAL = "study.journal"
REMEDY = "Give --out a writable folder."
TRIAL_SEED = 100
FRESH_SEED = 1000  # a leaderboard's seeds count from 0
# Finalists beside the first trial, and fresh seeds for each: the first of these that takes a third of the minutes.
FINALS = (3, 3), (2, 3), (2, 2), (1, 2), (1, 1)
CHECKS = 10  # a run is compared with the others after each tenth
ENDED = TrialState.COMPLETE, TrialState.PRUNED, TrialState.FAIL

Watch = Callable[[float, float], None]  # takes the share of a run that is done, and its best score so far
Train = Callable[[Path, dict[str, str], int, Watch], float]  # run directory, flags, seed → best validation score


class Budget(NamedTuple):
    trials: float = math.inf
    minutes: float = math.inf


class Finalist(NamedTuple):
    trial: FrozenTrial
    scores: list[float]  # with the fresh seeds


def recorded_facts(out: Path) -> dict[str, Any] | None:
    """What all trials of the search in ``out`` share, if one has begun there."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    journal = out / JOURNAL
    if not journal.exists():
        return None
    with writing(journal, REMEDY), one_builder(journal):
        studies = optuna.storages.JournalStorage(Journal(journal)).get_all_studies()
    facts = studies[0].user_attrs.get("magna_scale") if studies else None
    if facts is None:
        return None
    migrate.check_version(out, facts["format_version"], FORMAT_VERSION)
    return migrate.search(facts)


class Study:
    def __init__(self, out: Path, space: Space, metric: Metric, seeds: int, budget: Budget, train: Train) -> None:
        self.leads: list[Lead] = []  # they make the trials after the first
        self.out = out
        self.space = space
        self.metric = metric
        self.seeds = seeds
        self.budget = budget
        self.train = train
        self.journal = out / JOURNAL
        with writing(self.journal, REMEDY), one_builder(self.journal):
            self.optuna = optuna.create_study(
                study_name="magna-scale",
                storage=optuna.storages.JournalStorage(Journal(self.journal)),
                direction="maximize" if metric.higher_is_better else "minimize",
                # Strong dropout learns late, so only the worst quarter goes, and not before 4 tenths.
                pruner=optuna.pruners.PercentilePruner(75, n_startup_trials=3, n_warmup_steps=4),
                load_if_exists=True,
            )

    def begun_with(self, facts: dict[str, Any]) -> dict[str, Any]:
        """Record what all trials must share, unless that is done. Returns what is on record."""
        with one_builder(self.journal):
            known = self.optuna.user_attrs.get("magna_scale")
            if known is None:
                known = json.loads(json.dumps({"format_version": FORMAT_VERSION, **facts}))
                self.optuna.set_user_attr("magna_scale", known)
        return migrate.search(known)

    def trials(self, *states: TrialState) -> list[FrozenTrial]:
        return self.optuna.get_trials(deepcopy=False, states=states)

    def ranked(self) -> list[FrozenTrial]:
        return sorted(self.trials(TrialState.COMPLETE), key=lambda trial: -self.metric.merit(trial.value or 0))

    def minutes(self) -> float:
        """For how long at least one trial that has ended was running."""
        total = 0.0
        reached = 0.0
        for start, end in sorted(trial.user_attrs["span"] for trial in self.trials(*ENDED)):
            total = total + max(end - max(start, reached), 0)
            reached = max(end, reached)
        return total / 60

    def explore(self) -> Iterator[FrozenTrial]:
        """Run trials until the budget is spent, and yield each as it ends. Abandoned ones come first, and last."""
        yield from self._abandoned()
        while (trial := self._ask()) is not None:
            yield from self._run(trial)
        yield from self._abandoned()

    def confirm(self) -> list[Finalist] | None:
        """Train the finalists with fresh seeds, and put the winner first. None if another worker is still busy."""
        if self.trials(TrialState.RUNNING):
            return None
        trials, seeds = self._final()
        finalists = []
        pending = trials
        for _ in range(2):  # the second time for those that another worker has finished meanwhile
            busy = []
            for trial in pending:
                try:
                    with self._claim(trial.number) as folder:
                        flags = trial.user_attrs["flags"]
                        fresh = range(FRESH_SEED, FRESH_SEED + seeds)
                        scores = [self.train(folder / f"seed-{seed}", flags, seed, lambda *_: None) for seed in fresh]
                    finalists.append(Finalist(trial, scores))
                except InUse:
                    busy.append(trial)
            pending = busy
        finalists.sort(key=lambda each: (-self.metric.merit(statistics.fmean(each.scores)), each.trial.number))
        if pending:
            return None
        first = next(each for each in finalists if not each.trial.number)
        return sorted(finalists, key=lambda each: not (each is first or self._beats(each, first)))

    def _beats(self, finalist: Finalist, first: Finalist) -> bool:
        """Whether it leads by more than seeds differ. Each trial's own seeds count towards their spread."""
        variances = [statistics.variance([*each.scores, each.trial.value or 0]) for each in (finalist, first)]
        ours, theirs = (self.metric.merit(statistics.fmean(each.scores)) for each in (finalist, first))
        return ours - theirs > statistics.fmean(variances) ** 0.5

    def _abandoned(self) -> Iterator[FrozenTrial]:
        for running in self.trials(TrialState.RUNNING):
            yield from self._run(optuna.Trial(self.optuna, running.number))  # in a study of its own, that is its id

    def _ask(self) -> optuna.Trial | None:
        with one_builder(self.journal):
            count = len(self.trials(TrialState.RUNNING, *ENDED))
            ranked = self.ranked()
            if count >= self.budget.trials or (ranked and self._minutes_needed() > self.budget.minutes):
                return None
            if not self.trials(TrialState.WAITING):
                self._enqueue(count, ranked[0] if ranked else None)
            self.optuna.sampler = optuna.samplers.TPESampler(seed=count)
            return self.optuna.ask(self.space.distributions)

    def _enqueue(self, number: int, best: FrozenTrial | None) -> None:
        """A trial that is not enqueued draws all keys of the space anew."""
        flags = {} if best is None else best.user_attrs["flags"]
        led = self.leads[number - 1](flags) if 0 < number <= len(self.leads) else None
        if led is not None and all(each.user_attrs["flags"] != led for each in self.trials(*ENDED)):
            self.optuna.enqueue_trial(self.space.nearest(led), {"flags": led})
        elif number == 0 or number % 4:
            others = {key: text for key, text in flags.items() if key not in self.space.distributions}
            point = self._kept(self.space.nearest() if best is None else best.params, number)
            self.optuna.enqueue_trial(point, {"kept": others})

    def _kept(self, best: dict[str, Any], number: int) -> dict[str, Any]:
        """Three trials in four draw only three keys anew, since few wholly new settings beat the best so far."""
        kept = len(best) if number == 0 else max(len(best) - 3, 0)
        return dict(random.Random(number).sample(sorted(best.items()), kept))

    def _run(self, trial: optuna.Trial) -> Iterator[FrozenTrial]:
        try:
            with self._claim(trial.number) as folder:
                if self.optuna.get_trials(deepcopy=False)[trial.number].state.is_finished():
                    return
                start = time.time()
                state, score = self._outcome(trial, folder)
                trial.set_user_attr("span", [start, time.time()])
                ended = self.optuna.tell(trial, score, state)
        except InUse:
            return
        yield ended

    def _outcome(self, trial: optuna.Trial, folder: Path) -> tuple[TrialState, float | None]:
        drawn = trial.user_attrs.get("kept", {}) | self.space.flags(trial.params) if trial.number else {}
        flags = trial.user_attrs.get("flags", drawn)
        trial.set_user_attr("flags", flags)
        same = [each for each in self.ranked() if each.user_attrs["flags"] == flags]
        if same:
            trial.set_user_attr("problem", f"It repeats trial {same[0].number}.")
            return TrialState.FAIL, None
        scores: list[float] = []
        reported = max(self.optuna.get_trials(deepcopy=False)[trial.number].intermediate_values, default=0)

        def watch(done: float, best: float) -> None:
            nonlocal reported
            while reported < int(CHECKS * (len(scores) + done)):
                reported += 1
                trial.report(statistics.fmean([*scores, best]), reported)
            if trial.number and reported < CHECKS * self.seeds and trial.should_prune():
                raise optuna.TrialPruned

        try:
            for seed in range(TRIAL_SEED, TRIAL_SEED + self.seeds):
                score = self.train(folder / f"seed-{seed}", flags, seed, watch)
                watch(1, score)
                scores.append(score)
        except optuna.TrialPruned:
            return TrialState.PRUNED, None
        except InputError as error:
            if trial.number == 0 or isinstance(error.__cause__, OSError):  # no fault of this trial's settings
                raise
            trial.set_user_attr("problem", str(error))
            return TrialState.FAIL, None
        return TrialState.COMPLETE, statistics.fmean(scores)

    def _final(self) -> tuple[list[FrozenTrial], int]:
        ranked = self.ranked()
        first = [each for each in ranked if not each.number]
        others = [each for each in ranked if each.number]
        for count, seeds in FINALS:
            trials = [*first, *others[:count]]
            if 3 * seeds * sum(map(self._run_minutes, trials)) <= self.budget.minutes:
                break
        return trials, seeds

    def _minutes_needed(self) -> float:
        """In all, with one more trial like the best, and the final."""
        trials, seeds = self._final()
        further = self.seeds * self._run_minutes(self.ranked()[0])
        return self.minutes() + further + seeds * sum(map(self._run_minutes, trials))

    def _run_minutes(self, trial: FrozenTrial) -> float:
        start, end = trial.user_attrs["span"]
        return (end - start) / 60 / self.seeds

    @contextmanager
    def _claim(self, number: int) -> Iterator[Path]:
        folder = self.out / "trials" / str(number)
        lock = RunLock(folder)
        lock.acquire()
        try:
            yield folder
        finally:
            lock.release()
