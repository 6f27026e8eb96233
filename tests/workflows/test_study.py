"""The search itself, with a function in the place of training."""

import math
import resource
import threading
from pathlib import Path

import pytest
from optuna.trial import TrialState

from magna_scale import InputError
from magna_scale.job.signals import Interrupted
from magna_scale.tasks.task import Metric
from magna_scale.workflows.tune.space import Space
from magna_scale.workflows.tune.study import ENDED, FRESH_SEED, Budget, Study

CONFIG = {"optimizer.lr": 0.5, "model.network.hops": 3, "model.network.dropout": 0.0, "data.sampler.num_neighbors": [5]}
RATE = {"optimizer.lr": {"low": 0.01, "high": 1}}


class Training:
    """Its score is the learning rate, all along. ``before`` may raise."""

    def __init__(self, before=lambda *_: None, score=lambda rate, seed: rate):
        self.before, self.score, self.runs = before, score, []

    def __call__(self, path, flags, seed, watch):
        self.runs.append((int(path.parent.name), flags, seed))
        self.before(*self.runs[-1])
        score = self.score(float(flags.get("optimizer.lr", 0.5)), seed)
        for done in (0.5, 0.9):
            watch(done, score)
        return score


def study(train, entries=RATE, seeds=1, higher=True, **budget):
    return Study(Path("out"), Space(entries, CONFIG), Metric("score", None, higher), seeds, Budget(**budget), train)


@pytest.mark.parametrize("higher", [True, False])
def test_the_config_goes_first_hopeless_trials_are_pruned_and_the_best_wins(higher):
    search = study(train := Training(), seeds=2, higher=higher, trials=12)
    trials, sign = list(search.explore()), 1 if higher else -1
    assert train.runs[:2] == [(0, {}, 100), (0, {}, 101)]
    best = max((trial.value for trial in trials if trial.state != TrialState.FAIL), key=lambda value: sign * value)
    pruned = [trial for trial in trials if trial.state == TrialState.PRUNED]
    assert pruned
    assert all(sign * trial.value < sign * best for trial in pruned)
    assert not {trial.number for trial in pruned} & {number for number, _, seed in train.runs if seed == 101}
    assert search.confirm()[0].scores == [best] * 3


def test_fresh_seeds_alone_decide_and_the_config_is_always_a_finalist():
    search = study(Training(score=lambda rate, seed: -rate if seed >= FRESH_SEED else rate), trials=12)
    list(search.explore())
    assert 0 not in [trial.number for trial in search.ranked()[:3]]
    finalists = search.confirm()
    assert (len(finalists), finalists[0].trial.number) == (4, 0)


@pytest.mark.parametrize(("noise", "keeps_the_config"), [(0.001, False), (1, True)])
def test_other_settings_win_only_by_more_than_seeds_differ(noise, keeps_the_config):
    search = study(Training(score=lambda rate, seed: rate + noise * (seed % 3)), trials=12)
    list(search.explore())
    assert search.ranked()[0].number
    assert (search.confirm()[0].trial.number == 0) == keeps_the_config


def test_a_stopped_search_goes_on_as_an_unbroken_one():
    def stop(number, *_):
        if number == 3:
            raise Interrupted(15)

    list(study(unbroken := Training(), trials=7).explore())
    Path("out").rename("unbroken")
    with pytest.raises(Interrupted):
        list(study(first := Training(stop), trials=7).explore())
    list(study(second := Training(), trials=7).explore())
    assert first.runs[:-1] + second.runs == unbroken.runs
    assert first.runs[-1] == second.runs[0]


def test_a_live_workers_trial_is_left_to_it_and_the_last_worker_gets_the_result(monkeypatch):
    monkeypatch.setattr("magna_scale.job.lock.HEARTBEAT_SECONDS", 0.02)
    begun, go_on = threading.Event(), threading.Event()
    slow = study(Training(lambda *_: (begun.set(), go_on.wait(60))), trials=4)
    worker = threading.Thread(target=lambda: list(slow.explore()))
    worker.start()
    begun.wait(60)
    quick = study(Training(), trials=4)
    assert [trial.number for trial in quick.explore()] == [1, 2, 3]
    assert quick.confirm() is None
    go_on.set()
    worker.join()
    assert len(slow.trials(*ENDED)) == 4
    assert 0 in [each.trial.number for each in slow.confirm()]


@pytest.mark.parametrize(("minutes", "finalists", "seeds"), [(60, 4, 3), (20, 3, 2), (5, 2, 1)])
def test_the_minutes_cover_the_final_too(monkeypatch, minutes, finalists, seeds):
    train = Training(score=lambda rate, seed: 0.5)  # a run takes a minute
    monkeypatch.setattr(
        "magna_scale.workflows.tune.study.time", type("Clock", (), {"time": lambda: 60.0 * len(train.runs)})
    )
    search = study(train, minutes=minutes)
    list(search.explore())
    assert [len(each.scores) for each in search.confirm()] == [seeds] * finalists
    assert len(train.runs) == minutes


def test_bad_settings_fail_their_trial_and_a_full_disk_fails_none():
    def fail(number, *_):
        if number == 1:
            raise InputError("diverged")
        if number == 2:
            raise InputError("no space") from OSError()

    with pytest.raises(InputError, match="no space"):
        list(study(Training(fail), trials=3).explore())
    list((search := study(Training(), trials=3)).explore())
    assert [trial.user_attrs.get("problem") for trial in search.trials(*ENDED)] == [None, "diverged", None]


def test_settings_that_have_been_scored_are_not_trained_again():
    list(study(train := Training(), {"optimizer.lr": [0.5, 0.7]}, trials=8).explore())
    assert [flags for _, flags, _ in train.runs] == [{}, {"optimizer.lr": "0.7"}]


def test_a_space_is_read_as_people_write_it():
    lines = "optimizer:", "  init_args: {lr: {low: 1e-4, high: 1e-2, log: true}}", "model.network:"
    lines += "  hops: {low: 1, high: 4}", "  dropout: {low: 0, high: 1}", "data.sampler.num_neighbors: [[9, 2], [5]]"
    Path("space.yaml").write_text("\r\n".join(lines), encoding="utf-8-sig")
    space = Space.read(Path("space.yaml"), CONFIG)
    assert space.flags(space.nearest()) == {"optimizer.lr": "0.01"}
    kinds = [type(each).__name__.removesuffix("Distribution") for each in space.distributions.values()]
    assert kinds == ["Float", "Int", "Float", "Categorical"]
    assert space.flags({"optimizer.lr": math.pi, "model.network.hops": 3}) == {"optimizer.lr": "3.14"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no keys"),
        ("optimizer.lr: [", "cannot be read as UTF-8 YAML"),
        ("optimizer.rate: [1]", "optimizer.rate is no key"),
        ("optimizer.lr: 0.1", "optimizer.lr is 0.1. Give each key a list"),
        ("optimizer.lr: {low: 1}", "Give each key a list"),
        ("optimizer.lr: {min: 0.1, max: 1}", "Give each key a list"),
        ("optimizer.lr: {low: 0, high: 1, log: true}", "optimizer.lr is no valid range"),
        ("optimizer.lr: {low: 2, high: 1}", "optimizer.lr is no valid range"),
        ("model.monitor: [accuracy]", "cannot be compared"),
    ],
)
def test_a_bad_space_names_its_file_and_the_cause(text, message):
    Path("space.yaml").write_text(text)
    with pytest.raises(InputError, match=f"(?s)space.yaml.*{message}"):
        Space.read(Path("space.yaml"), CONFIG | {"model.monitor": "accuracy"})


@pytest.mark.parametrize("lost", [1, 2, 40, 200, 700])
def test_a_search_goes_on_after_its_journal_broke_off_anywhere(lost):
    list(study(Training(), trials=3).explore())
    journal = Path("out/study.journal")
    journal.write_bytes(journal.read_bytes()[:-lost])
    for trials in (4, 5):
        search = study(Training(), trials=trials)
        list(search.explore())
        assert [trial.number for trial in search.trials(*ENDED)] == list(range(trials))


def test_a_full_disk_under_the_journal_is_explained_and_loses_no_trial():
    search = study(Training(), trials=3)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2500, limits[1]))
    try:
        with pytest.raises(InputError, match=r"Cannot write .*study\.journal.* continues the search"):
            list(search.explore())
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    search = study(Training(), trials=3)
    list(search.explore())
    assert len(search.trials(*ENDED)) == 3


def test_a_journal_with_a_zeroed_sector_is_refused():
    list(study(Training(), trials=3).explore())
    journal = Path("out/study.journal")
    content = journal.read_bytes()
    end = content.index(b"\n", 1024)
    journal.write_bytes(content[: end - 512] + bytes(512) + content[end:])
    with pytest.raises(InputError, match="damaged in line"):
        study(Training(), trials=3)
