"""The checkpoint format: Lightning's dictionary with one entry of ours. See docs/formats.md."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import nn
from torch.nn.parameter import is_lazy

import magna_scale
from magna_scale.data.encoding import CHOICES, Encoding
from magna_scale.errors import InputError

KEY = "magna_scale"
FORMAT_VERSION = 3
COMPILED = "_orig_mod."


class TrainingPosition(NamedTuple):
    epoch: int
    position: int  # the epoch's batches that have been trained on, over all ranks
    validating: bool  # whether the validation after the latest step is still to be done

    @property
    def epochs_begun(self) -> int:
        return self.epoch + (self.position > 0)

    @property
    def latest_epoch(self) -> int:
        """The epoch of the latest step."""
        return max(self.epochs_begun - 1, 0)


class DamagedCheckpoint(InputError):
    pass


def read_checkpoint(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"There is no checkpoint file at {path}; name one such as RUN/checkpoints/best.ckpt.")
    with path.open("rb") as file:
        try:
            checkpoint = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # torch raises a different error for each kind of damage
            other = path.with_name({"last.ckpt": "best.ckpt", "best.ckpt": "last.ckpt"}.get(path.name, path.name))
            instead = f", or name {other} in its place" if other != path and other.exists() else ""
            raise DamagedCheckpoint(
                f"{path} is truncated, or is not a checkpoint of plain values and tensors. Copy it again{instead}."
            ) from error
    our_entry(checkpoint, str(path))
    return checkpoint


def our_entry(checkpoint: Any, name: str = "The checkpoint") -> dict[str, Any]:
    if not isinstance(checkpoint, dict) or KEY not in checkpoint:
        raise InputError(f"{name} was not written by magna-scale; name one such as RUN/checkpoints/best.ckpt.")
    version = checkpoint[KEY]["format_version"]
    if version > FORMAT_VERSION:
        raise InputError(
            f"{name} has format {version}, and this release reads up to {FORMAT_VERSION}. Upgrade magna-scale."
        )
    return checkpoint[KEY]


def read_encoding(checkpoint: dict[str, Any]) -> Encoding:
    entry = our_entry(checkpoint)
    if entry.get("encoding") is not None:
        return Encoding(**entry["encoding"])
    # Without that entry it lies in the config, and in the data module's state, whose key is the name of its class.
    data, network = entry["config"].get("data", {}), entry["config"].get("model", {}).get("network", {})
    known = {name: data[name] for name in CHOICES if name in data}
    for state in checkpoint.values():
        if isinstance(state, dict) and {"seed", "scaling"} <= state.keys():
            known |= state_as_encoding(state)
    sizes = network.get("init_args", {})
    classes = len(known["schema"]["classes"]) if known.get("schema") else sizes.get("out_channels")
    features = sizes.get("in_channels")
    if known.get("schema"):
        features = len(known["schema"]["means"])
    elif known.get("label_input"):
        features = features and classes and features - classes
    elif features == classes:  # the labels may have been the only input
        features = None
    counts = {"num_features": features, "num_classes": classes, "num_relations": sizes.get("num_relations")}
    return Encoding(**known, **counts, fingerprint=entry.get("fingerprint"))


def state_as_encoding(state: dict[str, Any]) -> dict[str, Any]:
    """The fields of an encoding that a data module's state holds."""
    known, scaling = {"fitted": True, "schema": state.get("schema")}, state["scaling"]
    if scaling is None:
        return {**known, "scaling": None, "standardize": False}
    rows = tuple(map(tuple, scaling.tolist()))
    return {**known, "scaling": rows, "standardize": True, "has_offsets": scaling.dtype == torch.float64}


def load_weights(network: nn.Module, checkpoint: dict[str, Any]) -> None:
    holder = nn.ModuleDict({"network": network})  # as in the LightningModule
    weights = named_like(checkpoint["state_dict"], holder.state_dict())
    check_weights(weights, holder.state_dict())
    holder.load_state_dict(weights)


def named_like(weights: Mapping[str, Any], names: Iterable[str] = ()) -> OrderedDict[str, Any]:
    """``weights`` under those of ``names`` that differ only in what torch.compile adds, and otherwise without that."""
    wanted = {name.replace(COMPILED, ""): name for name in names}
    bare = {name.replace(COMPILED, ""): each for name, each in weights.items()}
    renamed = OrderedDict((wanted.get(name, name), each) for name, each in bare.items())
    vars(renamed).update(getattr(weights, "__dict__", {}))  # torch keeps the modules' versions there
    return renamed


def check_weights(saved: dict[str, Any], expected: dict[str, Any]) -> None:
    """Refuse weights that do not fit, naming the first that differs."""
    for name in {**expected, **saved}:
        if name in saved and name in expected and is_lazy(expected[name]):  # it takes the saved shape
            continue
        ours, theirs = (list(state[name].shape) if name in state else "absent" for state in (expected, saved))
        if ours != theirs:
            raise InputError(
                f"The checkpoint holds a network of another shape: {name} is {theirs} there and {ours} here. "
                "Leave out the model flags, data.label_input and data.use_features, "
                "and use data with the features and classes it was trained on. If the class is your own, "
                "it must have the layers that it had then."
            )


def describe(instance: object, init_args: dict[str, Any]) -> dict[str, Any]:
    """An object as a config names it. Our own classes go by their public names."""
    kind = type(instance)
    public = kind.__name__ in magna_scale.__all__ and getattr(magna_scale, kind.__name__) is kind
    module = "magna_scale" if public else kind.__module__
    return {"class_path": f"{module}.{kind.__qualname__}", "init_args": plain(init_args)}


def plain(value: Any) -> Any:
    """``value`` with paths and NumPy numbers converted, since ``weights_only=True`` refuses them."""
    return apply_to_collection(
        value, (Path, np.generic), lambda item: str(item) if isinstance(item, Path) else item.item()
    )
