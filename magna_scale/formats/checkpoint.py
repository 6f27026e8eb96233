"""The checkpoint format: Lightning's dictionary with one entry of ours. See docs/formats.md."""

import zipfile
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from magna_scale import migrate
from magna_scale.errors import InputError
from magna_scale.formats.relocation import moved_paths, possible_copy, run_dir_of
from magna_scale.graph.encoding import CHOICES, Encoding

KEY = "magna_scale"
FORMAT_VERSION = 4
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
    """Its config names the data where that is now, if it has been copied or moved along with the run."""
    checkpoint = _load(path)
    entry = checkpoint[KEY]
    data = entry["config"].get("data", {})
    moved = moved_paths(data, entry.get("run_dir"), path)
    data.update(moved)
    if "dataset" in moved:
        entry["run_dir"] = str(run_dir_of(path))
    return checkpoint


def recorded_run_dir(path: Path) -> str | None:
    """Where the checkpoint's run was when it wrote it. Only ``magna-scale fit`` records that."""
    return _load(path)[KEY].get("run_dir")


def dataset_doubt(checkpoint: dict[str, Any], path: Path) -> str | None:
    """Why the dataset that a checkpoint names may not be the one that its user means."""
    data = checkpoint[KEY]["config"].get("data", {})
    copy = possible_copy(data, checkpoint[KEY].get("run_dir"), path)
    return None if copy is None else f"{path} was trained on {data['dataset']}, and {copy} may be a copy of that"


def check_undamaged(path: Path) -> None:
    """Compare the file with the checksums in it, which ``torch.load`` does not."""
    with _explaining_damage(path), zipfile.ZipFile(path) as archive:
        has_checksums = any(member.CRC for member in archive.infolist())  # torch can be told to leave them out
        if has_checksums and archive.testzip() is not None:
            raise zipfile.BadZipFile("a checksum differs")


def _load(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"There is no checkpoint file at {path}; name one such as RUN/checkpoints/best.ckpt.")
    with path.open("rb") as file:
        check_undamaged(path)
        with _explaining_damage(path):
            checkpoint = torch.load(file, map_location="cpu", weights_only=True)
    bring_up_to_date(checkpoint, str(path))
    return checkpoint


@contextmanager
def _explaining_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each kind of damage raises a different one
        other = path.with_name({"last.ckpt": "best.ckpt", "best.ckpt": "last.ckpt"}.get(path.name, path.name))
        instead = f", or name {other} in its place" if other != path and other.exists() else ""
        raise DamagedCheckpoint(
            f"{path} is truncated or damaged, or is not a checkpoint of plain values and tensors. "
            f"Copy it again{instead}."
        ) from error


def bring_up_to_date(checkpoint: Any, name: str = "The checkpoint") -> None:
    """Migrate a loaded checkpoint in place, or refuse one that is not ours, or is of a later release."""
    if not isinstance(checkpoint, dict) or KEY not in checkpoint:
        raise InputError(f"{name} was not written by magna-scale; name one such as RUN/checkpoints/best.ckpt.")
    version = checkpoint[KEY]["format_version"]
    if version > FORMAT_VERSION:
        raise InputError(
            f"{name} has format {version}, and this release reads up to {FORMAT_VERSION}. Upgrade magna-scale."
        )
    migrate.checkpoint(checkpoint, KEY)


def read_encoding(checkpoint: dict[str, Any]) -> Encoding:
    entry = checkpoint[KEY]
    if entry["encoding"] is not None:
        return Encoding(**entry["encoding"])
    # The model did not know its training graph. The config and any data module's state tell some of it.
    data, network = entry["config"].get("data", {}), entry["config"].get("model", {}).get("network", {})
    known = {name: data[name] for name in CHOICES if name in data}
    for state in migrate.data_module_states(checkpoint):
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
