"""Bringing what an earlier release stored to today's form, in memory. The files stay as they are.

Each format has a list with one step for each version, from 1 upwards. Some versions gained keys without a new number,
so a step adds only the keys that are missing. It all works on plain values, and imports no torch.
"""

import copy
import inspect
from collections.abc import Callable
from contextlib import suppress
from pkgutil import resolve_name
from typing import Any

Record = dict[str, Any]

# For each version of a store from 2 on: the manifest's new keys, with what they were in effect before.
STORE_STEPS: list[Record] = [
    {"num_edge_types": 0, "schema": None, "notes": []},
    {"checksum": None, "reader_version": 1},
    {"task": "multiclass"},
    {"sparse_widths": [], "node_types": [], "relations": [], "relation_widths": [], "feature_file": None},
    {"table_keys": None, "unknown_classes": []},
]

# A config has no version. For each section: the keys that came after the first, with what runs without them had.
ADDED_KEYS: dict[str, Record] = {
    "": {"tf32": False},
    "data": {
        "use_features": True,
        "label_input": False,
        "hidden_share": 0.5,
        "normalize_rows": False,
        "feature_power": 1.0,
        "keep_zeros": False,
        "feature_dtype": "float32",
        "sampled_validation": False,
        "scratch_dtype": "float32",
        "task": None,
        "inductive": False,
        "feature_file": None,
    },
    "data.tables": {
        "id_column": "id",
        "label_column": "label",
        "split_column": "split",
        "source_column": "source",
        "target_column": "target",
        "type_column": "type",
        "ignore_columns": [],
        "category_columns": [],
        "unlabelled": None,
        "fill_gaps": None,
        "decimal_comma": False,
        "duplicate_ids": None,
        "unknown_nodes": None,
        "directed": True,
        "split_seed": 0,
        "valid_share": 0.2,
        "test_share": 0.2,
        "decimal_point": False,
        "edge_columns": [],
        "nodes": None,
        "edges": None,
        "features": None,
        "node_header": None,
        "edge_header": None,
        "token_columns": [],
        "text_columns": [],
        "text_encoder": "hashed",
        "date_columns": [],
        "day_first": None,
        "split_by_date": None,
        "split_dates": [],
        "node_types": None,
        "edge_types": None,
        "label_type": None,
    },
    "model": {
        "label_smoothing": 0.0,
        "consistency_weight": 0.0,
        "consistency_temperature": 0.5,
        "class_weights": None,
        "monitor": "accuracy",
        "consistency_passes": 2,
        "consistency_warmup": 0,
    },
}
# The same for the arguments of classes. Each class gets those that it takes.
ADDED_ARGUMENTS: dict[str, Record] = {
    "data.sampler": {"max_edges": 10_000_000, "num_neighbors": None},
    "model.network": {
        "node_dropout": 0.0,
        "shallow": False,
        "scale_residuals": False,
        "degree_normalization": False,
        "attention_scale": 1.0,
        "edge_dim": None,
    },
}


def manifest(stored: Record) -> Record:
    """A store's. Its ``format_version`` stays that of the arrays."""
    added: Record = {}
    for step in STORE_STEPS:
        added |= copy.deepcopy(step)
    return added | stored | {"edge_statistics_count_held_out": stored["format_version"] < 6}


def config(stored: Record) -> Record:
    """The settings of a run, a checkpoint or a search. Sections that they lack altogether stay out."""
    settings = copy.deepcopy(stored)
    for name, keys in ADDED_KEYS.items():
        section = _section(settings, name)
        if section is not None:
            section |= copy.deepcopy(keys) | section
    for name, arguments in ADDED_ARGUMENTS.items():
        parent, _, key = name.partition(".")
        chosen = settings.get(parent, {}).get(key) or {}
        for argument in arguments.keys() & class_defaults(chosen.get("class_path", "")):
            chosen.setdefault("init_args", {}).setdefault(argument, arguments[argument])
    return settings


def run_status(stored: Record) -> Record:
    """The contents of ``run.json``."""
    return {"hardware": "not recorded", **stored} if stored.get("finished") else stored


def checkpoint(stored: Record, key: str) -> None:
    """In place. ``key`` names our entry in Lightning's dictionary."""
    entry = stored[key]
    for step in CHECKPOINT_STEPS[entry["format_version"] - 1 :]:
        step(stored, entry)
        entry["format_version"] += 1
    entry["config"] = config(entry["config"])


def data_module_states(stored: Record) -> list[Record]:
    """Lightning keeps a data module's state under the name of its class, which may be the user's."""
    return [state for state in stored.values() if isinstance(state, dict) and {"seed", "scaling"} <= state.keys()]


def class_defaults(class_path: str) -> Record:
    """Each argument's default. There are none where the class cannot be imported, as a user's own may not be."""
    with suppress(ImportError, AttributeError, ValueError):
        return {name: each.default for name, each in inspect.signature(resolve_name(class_path)).parameters.items()}
    return {}


def _checkpoint_to_2(stored: Record, entry: Record) -> None:
    for state in data_module_states(stored):
        state.setdefault("schema", None)


def _checkpoint_to_3(stored: Record, entry: Record) -> None:
    """Without an encoding, one is put together from the config and the data module's state."""
    entry.setdefault("encoding", None)


def _checkpoint_to_4(stored: Record, entry: Record) -> None:
    """The nodes that it has seen are not known. Keys of tables had no effect on other data, and are now refused."""
    entry["seen"] = None
    if not any(each.get("schema") for each in [entry["encoding"] or {}, *data_module_states(stored)]):
        entry["config"].get("data", {}).pop("tables", None)


CHECKPOINT_STEPS: list[Callable[[Record, Record], None]] = [_checkpoint_to_2, _checkpoint_to_3, _checkpoint_to_4]


def _section(settings: Record, name: str) -> Record | None:
    if not name:
        return settings
    parent, _, key = name.partition(".")
    if parent not in settings:
        return None
    return settings[parent].setdefault(key, {}) if key else settings[parent]
