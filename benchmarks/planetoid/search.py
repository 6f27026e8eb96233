"""The search behind the Planetoid recipes, with Optuna. It scores no test node.

    python benchmarks/planetoid/search.py RECIPE [--trials N] [--out DIR] [flags of fit]

RECIPE is cora, cora-consistency or one of their siblings, and is itself the first trial. Most later ones vary the best
so far. A trial is the mean of several seeds, and ends early if its first seeds are below the median. The best few run
again with fresh seeds, which alone decide. The winner's keys are printed and kept in DIR/RECIPE.json. The same command
continues a search, or extends it.
"""

import argparse
import json
import random
import statistics
from typing import Any

import optuna
import yaml
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState
from runs import DATASETS, Result, Runner, Setting, mean_and_deviation

from magna_scale.cli.recipes import find_config
from magna_scale.runs.settings import flat_settings

Space = dict[str, BaseDistribution]
PLAIN: Space = {
    "model.network.hidden_channels": CategoricalDistribution([16, 32, 64]),
    "model.network.heads": CategoricalDistribution([1, 2, 4, 8]),
    "model.network.hops": IntDistribution(2, 24, log=True),
    "model.network.alpha": FloatDistribution(0, 0.3, step=0.025),
    "model.network.attention_scale": FloatDistribution(0.01, 3, log=True),
    "model.network.input_dropout": FloatDistribution(0, 0.9, step=0.1),
    "model.network.node_dropout": FloatDistribution(0, 0.8, step=0.1),
    "model.network.dropout": FloatDistribution(0, 0.9, step=0.1),
    "model.network.edge_dropout": FloatDistribution(0, 0.8, step=0.1),
    "optimizer.lr": FloatDistribution(0.004, 0.1, log=True),
    "optimizer.weight_decay": FloatDistribution(5e-5, 5e-3, log=True),
}
CONSISTENCY: Space = {
    "model.consistency_weight": FloatDistribution(0.3, 4, log=True),
    "model.consistency_temperature": FloatDistribution(0.1, 0.8, step=0.1),
    "model.consistency_passes": IntDistribution(2, 4),
    "model.consistency_warmup": IntDistribution(0, 300, step=50),
}
# Only PubMed's features are not 0 or 1. It is seven times the others' size, so its networks are kept narrow.
PUBMED: Space = {
    "data.feature_power": FloatDistribution(0.2, 1, step=0.1),
    "model.network.hidden_channels": CategoricalDistribution([8, 16, 32]),
    "model.network.heads": CategoricalDistribution([1, 2, 4]),
}
TRIAL_SEED, FRESH_SEED = 100, 200  # the table's seeds are 0 to 9
FINISHED = TrialState.COMPLETE, TrialState.PRUNED


def rounded(keys: dict[str, Any]) -> dict[str, Any]:
    """To the digits that a recipe states."""
    return {key: float(f"{value:.3g}") if isinstance(value, float) else value for key, value in keys.items()}


class Search:
    def __init__(self, runner: Runner, name: str) -> None:
        self.runner, self.options, self.recipe = runner, runner.options, f"planetoid/{name}"
        self.space = PLAIN | (CONSISTENCY if "consistency" in name else {}) | (PUBMED if "pubmed" in name else {})
        self.study = optuna.create_study(
            study_name=name,
            storage=optuna.storages.JournalStorage(
                optuna.storages.journal.JournalFileBackend(str(self.options.out / f"{name}.journal"))
            ),
            direction="maximize",
            sampler=optuna.samplers.TPESampler(n_startup_trials=10, multivariate=True, constant_liar=True),
            pruner=optuna.pruners.MedianPruner(n_startup_trials=3),
            load_if_exists=True,
        )
        if not self.study.trials:
            shipped = dict(flat_settings(yaml.safe_load(find_config(self.recipe).read_text())))
            self.study.enqueue_trial({key: json.loads(shipped[key]) for key in self.space if key in shipped})
        begun = [trial.params for trial in self.trials(*FINISHED)]
        begun += [trial.system_attrs["fixed_params"] for trial in self.trials(TrialState.WAITING)]
        for trial in self.trials(TrialState.RUNNING):
            self.study.tell(trial.number, state=TrialState.FAIL)
        for trial in self.trials(TrialState.FAIL):  # those that a kill or an error cut off
            if trial.params not in begun:
                self.study.enqueue_trial(trial.params)
                begun.append(trial.params)

    def trials(self, *states: TrialState) -> list[FrozenTrial]:
        return self.study.get_trials(states=states)

    def explore(self) -> None:
        left = self.options.trials - len(self.trials(*FINISHED))
        self.study.optimize(self.score, n_trials=max(left, 0), n_jobs=self.options.workers, callbacks=[self.vary_best])

    def vary_best(self, study: optuna.Study, finished: FrozenTrial) -> None:
        """Three trials in four change only three keys of the best so far, since few wholly new ones do well."""
        if finished.number % 4 != 3 and self.trials(TrialState.COMPLETE):
            kept = random.Random(finished.number).sample(list(self.space), len(self.space) - 3)
            study.enqueue_trial({key: study.best_params[key] for key in kept})

    def score(self, trial: optuna.Trial) -> float:
        keys, results = rounded({key: suggest(trial, key, each) for key, each in self.space.items()}), []
        for seed in range(TRIAL_SEED, TRIAL_SEED + self.options.seeds):
            results += self.runner.run([Setting(self.recipe, keys, range(seed, seed + 1))], test=False)[0]
            trial.set_user_attr("seconds", sum(result["seconds"] for result in results))
            trial.report(steady(results), len(results))
            if len(results) < self.options.seeds and trial.should_prune():
                raise optuna.TrialPruned
        return steady(results)

    def confirm(self) -> dict[str, Any]:
        distinct = {frozenset(trial.params.items()): trial for trial in self.trials(TrialState.COMPLETE)}
        best = sorted(distinct.values(), key=lambda trial: -trial.value)[: self.options.finalists]
        seeds = range(FRESH_SEED, FRESH_SEED + self.options.seeds)
        settings = [Setting(self.recipe, rounded(trial.params), seeds) for trial in best]
        groups = self.runner.run(settings, test=False)
        winner, results = max(zip(settings, groups, strict=True), key=lambda pair: steady(pair[1]))
        seconds = [trial.user_attrs["seconds"] for trial in self.trials(*FINISHED)]
        return {
            "keys": winner.keys,
            "validation": mean_and_deviation(results, "validation")[0],
            "trials": len(seconds),
            "minutes": (sum(seconds) + sum(result["seconds"] for group in groups for result in group)) / 60,
        }


def suggest(trial: optuna.Trial, key: str, values: BaseDistribution) -> Any:
    if isinstance(values, CategoricalDistribution):
        return trial.suggest_categorical(key, values.choices)
    draw = trial.suggest_int if isinstance(values, IntDistribution) else trial.suggest_float
    return draw(key, values.low, values.high, step=values.step, log=values.log)


def steady(results: list[Result]) -> float:
    return 100 * statistics.mean(result["steady"] for result in results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", choices=[name + loss for name in DATASETS for loss in ("", "-consistency")])
    parser.add_argument("--trials", type=int, default=40, help="in all, with those of earlier commands")
    parser.add_argument("--seeds", type=int, default=3, help="for a trial, and again for a finalist")
    parser.add_argument("--finalists", type=int, default=3, help="0 only explores")
    runner = Runner(parser)
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    search = Search(runner, runner.options.recipe)
    search.explore()
    if runner.options.finalists:
        winner = json.dumps(search.confirm(), indent=2)
        (runner.options.out / f"{runner.options.recipe}.json").write_text(winner + "\n")
        print(winner)


if __name__ == "__main__":
    main()
