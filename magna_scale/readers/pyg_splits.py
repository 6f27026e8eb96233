"""The split of a PyG ``Data``, from masks or lists of nodes under any of their usual names."""

import re
from typing import Any

import numpy as np
import torch

from magna_scale.errors import InputError
from magna_scale.graph.source import SPLITS
from magna_scale.readers.splitting import hashed_split, validating_on_train
from magna_scale.readers.tables.options import Tables

SPELLINGS = {"train": ("train", "training"), "valid": ("val", "valid", "validation"), "test": ("test", "testing")}
KINDS = "mask", "idx", "index", "indices", "ids", "nodes"
SPLIT_OF_FIELD = {
    name: split
    for split, words in SPELLINGS.items()
    for word in words
    for kind in KINDS
    for name in (f"{word}_{kind}", f"{kind}_{word}")
}
SPLIT_WORDS = {"split", "splits", "fold", "folds", *(word for words in SPELLINGS.values() for word in words)}


def looks_like_a_split(field: str) -> bool:
    """Of the nodes. Its words may be joined by underscores or by capitals."""
    words = {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", field)}
    return bool(words & SPLIT_WORDS) and not words & {"edge", "edges"}


def split_fields(store: Any) -> list[str]:
    """``store`` is a ``Data``, or one node type of a ``HeteroData``."""
    return [name for name in SPLIT_OF_FIELD if store.get(name) is not None]


def read_splits(store: Any, labelled: np.ndarray, tables: Tables) -> dict[str, np.ndarray]:
    """The ``labelled`` [N] nodes of each split. Without any field for them, their row numbers are hashed."""
    if not labelled.any():
        return {split: np.empty(0, np.int64) for split in SPLITS}
    masks = _given_masks(store, len(labelled))
    if not masks:
        _check_no_other_split(store)
        sides = hashed_split(range(len(labelled)), *tables.hash_keys)
        masks = {split: sides == side for side, split in enumerate(SPLITS)}
    elif masks.keys() == {"train", "test"}:
        masks["valid"] = masks["train"].copy()
        masks["valid"][masks["train"]] = validating_on_train(np.flatnonzero(masks["train"]), *tables.hash_keys) == 1
        masks["train"] &= ~masks["valid"]
    return {split: np.flatnonzero(masks.get(split, False) & labelled) for split in SPLITS}


def _given_masks(store: Any, num_nodes: int) -> dict[str, np.ndarray]:
    masks: dict[str, np.ndarray] = {}
    names: dict[str, str] = {}
    for name in split_fields(store):
        split = SPLIT_OF_FIELD[name]
        mask = _as_mask(name, store[name], num_nodes)
        first = names.setdefault(split, name)
        if not np.array_equal(masks.setdefault(split, mask), mask):
            raise InputError(f"{first} and {name} name different nodes; keep one of them.")
    return masks


def _as_mask(name: str, value: Any, num_nodes: int) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().to_dense()
        value = value.float() if value.is_floating_point() else value
    try:
        values = np.asarray(value)
    except ValueError as error:
        raise InputError(f"{name} holds lists of several lengths; pass one list of row numbers, or a mask.") from error
    if "mask" in name or values.dtype == bool:
        if values.dtype not in (bool, np.uint8) or values.shape != (num_nodes,):
            raise InputError(
                f"{name} is {values.dtype} of shape {list(values.shape)}; pass one boolean for each node, "
                "such as one column of several splits."
            )
        return values.astype(bool)
    values = values[:, 0] if values.shape[1:] == (1,) else values  # as nonzero() gives them
    whole = values.dtype.kind in "iu" or not values.size
    if values.ndim != 1 or not whole or ((values < 0) | (values >= num_nodes)).any():
        raise InputError(f"{name} is no list of row numbers from 0 to {num_nodes - 1}; pass one, or a mask.")
    mask = np.zeros(num_nodes, bool)
    mask[values.astype(np.int64)] = True
    return mask


def _check_no_other_split(store: Any) -> None:
    name = next(filter(looks_like_a_split, store.keys()), None)
    if name is not None:
        raise InputError(
            f"The field {name} looks like a split, and cannot be read as one. Give train_mask, val_mask and test_mask, "
            "or train_idx, val_idx and test_idx; or delete it, for a hashed split."
        )
