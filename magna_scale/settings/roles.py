"""The role of every config key, and what follows from it: what is compared, stored, restored and reported.

It imports no torch. A test fails for a key that has no row in ``SETTINGS``.
"""

import inspect
import json
from collections.abc import Callable, Iterator
from dataclasses import fields
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

from magna_scale.migrate import class_defaults
from magna_scale.readers.tables.options import Tables

Settings = dict[str, Any]  # a config, as nested plain values


class Role(Enum):
    FIXED = auto()  # it makes the experiment, so a run is not resumed with another value
    MAY_CHANGE = auto()
    MACHINE = auto()  # it may change too, and stays out of checkpoints


class Setting(NamedTuple):
    role: Role
    shapes_weights: bool = False  # it may change, but is reported among the hyperparameters


def _rows(setting: Setting, section: str, names: str) -> dict[str, Setting]:
    return {f"{section}.{name}": setting for name in names.split()}


_FIXED, _FREE, _MACHINE = Setting(Role.FIXED), Setting(Role.MAY_CHANGE), Setting(Role.MACHINE)
_SHAPING = Setting(Role.MAY_CHANGE, shapes_weights=True)

# A class's arguments stand under its key, as in flags. Those of other people's classes have the role of that key.
SETTINGS: dict[str, Setting] = {
    "seed_everything": _FIXED,
    "data.dataset": _SHAPING,  # the data itself is compared by its fingerprint
    **_rows(_FREE, "data", "root store_dir chunk_size"),
    **_rows(_MACHINE, "data", "stage_dir num_workers features_on_gpu gpu_memory_gb memory_gb scratch_dir"),
    **_rows(_FIXED, "data", "standardize symmetrize direction_as_relation evaluation sampler"),
    **_rows(_FIXED, "data", "task inductive use_features label_input hidden_share sampled_validation"),
    **_rows(_FIXED, "data", "normalize_rows feature_power keep_zeros feature_dtype"),
    "data.scratch_dtype": _FREE,
    "data.feature_file": _SHAPING,  # as the dataset
    **_rows(_FIXED, "data.sampler", "batch_size subgraph_type num_parts partitioner max_edges num_neighbors"),
    **_rows(_FIXED, "data.tables", " ".join(field.name for field in fields(Tables))),
    "model.network": _FIXED,
    **_rows(_FIXED, "model.network", "in_channels hidden_channels num_layers out_channels num_relations"),
    **_rows(_FIXED, "model.network", "dropout input_dropout edge_dropout layer_norm feed_forward expansion"),
    **_rows(_FIXED, "model.network", "heads hops alpha negative_slope share_weights top_k add_self_loops"),
    **_rows(_FIXED, "model.network", "residual output_heads mode batch_norm"),
    **_rows(_FIXED, "model.network", "node_dropout shallow scale_residuals degree_normalization"),
    **_rows(_FIXED, "model.network", "attention_scale edge_dim"),
    "model.network.backend": _MACHINE,
    **_rows(_FIXED, "model", "label_smoothing class_weights monitor"),
    **_rows(_FIXED, "model", "consistency_weight consistency_temperature consistency_passes consistency_warmup"),
    "optimizer": _FIXED,
    "lr_scheduler": _FIXED,
    **_rows(_FIXED, "lr_scheduler", "warmup total_steps"),
    **_rows(_SHAPING, "early_stopping", "patience min_delta"),
    "checkpoint_minutes": _FREE,
    "tf32": _FREE,
    **_rows(_FREE, "correct_and_smooth", "enabled num_correction_layers correction_alpha correction_norm scale"),
    **_rows(_FREE, "correct_and_smooth", "num_smoothing_layers smoothing_alpha smoothing_norm"),
    **_rows(_MACHINE, "trainer", "accelerator strategy devices num_nodes plugins default_root_dir"),
    **_rows(_SHAPING, "trainer", "max_epochs min_epochs max_steps min_steps max_time precision callbacks"),
    **_rows(_SHAPING, "trainer", "sync_batchnorm limit_train_batches limit_val_batches overfit_batches"),
    **_rows(_SHAPING, "trainer", "val_check_interval check_val_every_n_epoch accumulate_grad_batches"),
    **_rows(_SHAPING, "trainer", "gradient_clip_val gradient_clip_algorithm"),
    **_rows(_FREE, "trainer", "logger fast_dev_run limit_test_batches limit_predict_batches num_sanity_val_steps"),
    **_rows(_FREE, "trainer", "log_every_n_steps enable_checkpointing enable_progress_bar enable_model_summary"),
    **_rows(_FREE, "trainer", "deterministic benchmark inference_mode use_distributed_sampler profiler barebones"),
    **_rows(_FREE, "trainer", "detect_anomaly reload_dataloaders_every_n_epochs enable_autolog_hparams model_registry"),
}
SECTIONS = {key.rpartition(".")[0] for key in SETTINGS} - {""}


def setting_of(key: str) -> Setting:
    """A key without a row has the role of the nearest class above it, and otherwise may change."""
    while key and key not in SETTINGS:
        key = key.rpartition(".")[0]
    return SETTINGS.get(key, _FREE)


def is_fixed(key: str) -> bool:
    return setting_of(key).role is Role.FIXED


def is_hyperparameter(key: str) -> bool:
    return key != "seed_everything" and (is_fixed(key) or setting_of(key).shapes_weights)


def is_compared(key: str) -> bool:
    """Between the runs of a report or a search. The data itself is compared by its fingerprint."""
    return is_hyperparameter(key) and key not in ("data.dataset", "data.feature_file")


def portable(config: Settings) -> Settings:
    """Without what belongs to one machine."""
    return _select(config, lambda key: setting_of(key).role is not Role.MACHINE)


def restorable(saved: Settings) -> Settings:
    """What a checkpoint's config gives to a new command. Folders that this machine lacks go back to their defaults."""
    config = portable(json.loads(json.dumps(saved)))
    for name in ("root", "store_dir"):
        if name in config.get("data", {}) and not Path(config["data"][name]).exists():
            del config["data"][name]
    return config


def hyperparameters(config: Settings) -> Settings:
    """What all seeds of an experiment share, on any machine."""
    kept = _select(_comparable(config), is_hyperparameter)
    kept["trainer"] = {key: value for key, value in kept["trainer"].items() if value is not None}
    if not Path(kept["data"]["dataset"]).is_absolute():
        del kept["data"]["tables"]
    return kept


def _comparable(config: Settings) -> Settings:
    """A copy in JSON's types. A null ``data.inductive`` that stands for true is stored as true, so null is false."""
    config = json.loads(json.dumps(config))
    if "inductive" in config.get("data", {}):
        config["data"]["inductive"] = bool(config["data"]["inductive"])
    return config


def flat_settings(config: Settings, chosen: Callable[[str], bool] = is_fixed) -> Iterator[tuple[str, str]]:
    """The chosen keys as flags, each with its value in JSON."""

    def flatten(key: str, value: Any) -> Iterator[tuple[str, str]]:
        if not isinstance(value, dict) or key == "model.class_weights":
            yield key, json.dumps(value, sort_keys=True)
            return
        for name, item in value.items():
            yield from flatten(_key_of(key, name), item)

    return (pair for pair in flatten("", _comparable(config)) if chosen(pair[0]))


def differences(
    saved: Settings,
    current: Settings,
    chosen: Callable[[str], bool] = is_fixed,
    phrase: str = "{key} was {before} and is now {after}",
) -> list[str]:
    """One phrase for each chosen key that differs, in the sections that both have. A class stands for its arguments."""
    shared = saved.keys() & current.keys()
    before, after = (
        dict(flat_settings({n: each[n] for n in each if n in shared}, chosen)) for each in (saved, current)
    )
    pairs = {key: (_value(key, before), _value(key, after)) for key in before | after}
    changed = [key for key, (old, new) in pairs.items() if old != new and None not in (old, new)]
    return [
        phrase.format(key=key, before=pairs[key][0], after=pairs[key][1])
        for key in changed
        if not any(key.startswith(f"{other}.") for other in changed)
    ]


def _value(key: str, flat: dict[str, str]) -> str | None:
    """A key that a config lacks is null, or a class's own default. None if the class has no such argument."""
    if key in flat:
        return flat[key]
    owner, _, name = key.rpartition(".")
    if not isinstance(class_path := json.loads(flat.get(owner, "null")), str):
        return "null"
    if name not in (defaults := class_defaults(class_path)):
        return None
    return json.dumps(None if defaults[name] is inspect.Parameter.empty else defaults[name], default=str)


def _key_of(parent: str, name: object) -> str:
    return parent if name in ("class_path", "init_args") else f"{parent}.{name}".lstrip(".")


def _select(config: Settings, chosen: Callable[[str], bool], parent: str = "") -> Settings:
    kept = {}
    for name, value in config.items():
        key = _key_of(parent, name)
        if isinstance(value, dict) and key in SECTIONS:
            if (inner := _select(value, chosen, key)) or name == "init_args":
                kept[name] = inner
        elif chosen(key):
            kept[name] = value
    return kept
