"""The checkpoint format: Lightning's dictionary with one entry of ours. See docs/formats.md."""

import io
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pytorch_lightning.plugins.io import TorchCheckpointIO
from torch import nn
from torch.nn.parameter import is_lazy

import magna_scale
from magna_scale.errors import InputError
from magna_scale.files import atomic, writing

KEY = "magna_scale"
FORMAT_VERSION = 2


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's own writer passes over a PermissionError, and copies from /tmp onto the old file."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        buffer = io.BytesIO()
        torch.save(checkpoint, buffer)
        remedy = "Any earlier checkpoint is whole; free some space, and run the same command to continue."
        with writing(Path(path), remedy), atomic(Path(path)) as temporary:
            temporary.write_bytes(buffer.getbuffer())


def read_checkpoint(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"There is no checkpoint file at {path}; name one such as RUN/checkpoints/best.ckpt.")
    with path.open("rb") as file:
        try:
            checkpoint = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # torch raises a different error for each kind of damage
            raise InputError(
                f"{path} is truncated, or is not a checkpoint of plain values and tensors. "
                "Copy it again, or use the run's other checkpoint."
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
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(plain, value))
    if isinstance(value, np.generic):
        return value.item()
    return str(value) if isinstance(value, Path) else value


def build_network(description: dict[str, Any] | None) -> nn.Module:
    if description is None:
        raise InputError("The checkpoint does not say how to build its network; pass network=... as well.")
    kind = import_class(description["class_path"])
    if not issubclass(kind, nn.Module):
        raise InputError(f"The network {description['class_path']} is no torch module; pass network=...")
    return kind(**description["init_args"], **description.get("dict_kwargs", {}))


def import_class(class_path: str) -> type:
    module, _, name = class_path.rpartition(".")
    return getattr(import_module(module), name)
