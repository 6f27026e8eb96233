"""The settings that a search varies, and the values that each may take."""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import optuna
import yaml
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
    json_to_distribution,
)

from magna_scale.errors import InputError
from magna_scale.settings.roles import is_hyperparameter

# A space file's contents. A config gets those of the keys that its network and optimiser have.
BUILT_IN: dict[str, Any] = {
    "model.network.hidden_channels": [24, 32, 48, 64, 128],
    "model.network.num_layers": {"low": 1, "high": 4},  # or up to twice the config's
    "model.network.hops": {"low": 1, "high": 10, "log": True},
    "model.network.alpha": {"low": 0.0, "high": 0.5, "step": 0.05},
    "model.network.attention_scale": [0.1, 0.3, 1.0, 3.0],
    "model.network.degree_normalization": [False, True],
    "model.network.input_dropout": {"low": 0.0, "high": 0.8, "step": 0.1},
    "model.network.dropout": {"low": 0.0, "high": 0.7, "step": 0.1},
    "model.network.edge_dropout": {"low": 0.0, "high": 0.7, "step": 0.1},
    "optimizer.lr": {"low": 0.002, "high": 0.03, "log": True},
    "optimizer.weight_decay": {"low": 0.0001, "high": 1.0, "log": True},
}
DEPTH = "model.network.num_layers"
RANGE_KEYS = {"low", "high", "log", "step"}
NOT_COMPARABLE = (
    "data.dataset",
    "data.tables.",
    "data.evaluation",
    "data.sampled_validation",
    "model.monitor",
    "trainer.limit_val_batches",
)
EXAMPLE = "Give each key a list of choices, or a range such as {low: 0.001, high: 0.1, log: true}."


class Space:
    """``config`` has the value of each key before the search. A choice is kept as the text of a flag."""

    def __init__(self, entries: Mapping[str, Any], config: Mapping[str, Any]) -> None:
        self.config = config
        self.distributions = {key: _distribution(key, entry, config[key]) for key, entry in entries.items()}

    @classmethod
    def built_in(cls, config: Mapping[str, Any]) -> "Space":
        entries = {key: entry for key, entry in BUILT_IN.items() if key in config}
        if DEPTH in entries:
            entries[DEPTH] = entries[DEPTH] | {"high": max(entries[DEPTH]["high"], 2 * config[DEPTH])}
        return cls(entries, config)

    @classmethod
    def described(cls, description: Mapping[str, str], config: Mapping[str, Any]) -> "Space":
        """That of a search that has begun."""
        space = cls({}, config)
        space.distributions = {key: json_to_distribution(text) for key, text in description.items()}
        return space

    @classmethod
    def read(cls, path: Path, config: Mapping[str, Any]) -> "Space":
        try:
            entries = dict(_entries(yaml.safe_load(path.read_text(encoding="utf-8"))))
        except (OSError, UnicodeError, yaml.YAMLError) as error:
            raise InputError(f"--space {path} cannot be read as UTF-8 YAML: {error}. Correct it.") from error
        try:
            if "" in entries:
                raise InputError(f"it holds no keys. {EXAMPLE}")
            for key in entries:
                if key not in config:
                    raise InputError(
                        f"{key} is no key of this config; correct it, or set it with a flag too. {EXAMPLE}"
                    )
                if key.startswith(NOT_COMPARABLE) or not is_hyperparameter(key):
                    raise InputError(f"trials that differ in {key} cannot be compared. Leave it out.")
            return cls(entries, config)
        except InputError as error:
            raise InputError(f"{path}: {error}") from error

    def describe(self) -> dict[str, str]:
        return {key: optuna.distributions.distribution_to_json(each) for key, each in self.distributions.items()}

    def nearest(self, flags: Mapping[str, str] | None = None) -> dict[str, Any]:
        """The point that is most like the config with those flags, which may itself lie outside the space."""
        config = {**self.config, **{key: yaml.safe_load(text) for key, text in (flags or {}).items()}}
        return {key: _nearest(values, config[key]) for key, values in self.distributions.items()}

    def flags(self, point: Mapping[str, Any]) -> dict[str, str]:
        """The keys in which ``point`` differs from the config."""
        texts = {key: as_text(float(f"{x:.3g}") if isinstance(x, float) else x) for key, x in point.items()}
        return {key: text for key, text in texts.items() if text != as_text(self.config[key])}


def as_text(value: Any) -> str:
    """As a flag takes it."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _entries(section: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Keys may be dotted, or nested as in a config."""
    if not isinstance(section, dict) or not section or (key and RANGE_KEYS & section.keys()):
        yield key, section
        return
    for name, value in section.items():
        yield from _entries(value, f"{key}.{name}".replace(".init_args", "").lstrip("."))


def _distribution(key: str, entry: Any, current: Any) -> BaseDistribution:
    if isinstance(entry, list) and entry:
        return CategoricalDistribution(list(dict.fromkeys(map(as_text, entry))))
    if not isinstance(entry, dict) or not {"low", "high"} <= entry.keys() <= RANGE_KEYS:
        raise InputError(f"{key} is {as_text(entry)}. {EXAMPLE}")
    numbers = {name: value for name, value in entry.items() if name != "log"}
    try:
        if not isinstance(current, float) and all(isinstance(value, int) for value in numbers.values()):
            return IntDistribution(**entry)
        fractions: dict[str, Any] = {name: float(value) for name, value in numbers.items()}  # to YAML, 1e-3 is text
        return FloatDistribution(**entry | fractions)
    except (ValueError, TypeError) as error:
        raise InputError(f"{key} is no valid range: {str(error).rstrip('.')}. {EXAMPLE}") from error


def _nearest(values: Any, value: Any) -> Any:
    if isinstance(values, CategoricalDistribution):
        return min(values.choices, key=lambda choice: _distance(str(choice), as_text(value)))
    value = min(max(value if isinstance(value, int | float) else values.low, values.low), values.high)
    if values.step is None:
        return value
    return min(values.low + round((value - values.low) / values.step) * values.step, values.high)


def _distance(one: str, other: str) -> float:
    try:
        return abs(float(one) - float(other))
    except ValueError:
        return 0 if one == other else math.inf
