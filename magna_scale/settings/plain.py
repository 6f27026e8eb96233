"""Objects as the plain values that a config or a checkpoint holds."""

from pathlib import PurePath
from typing import Any

import numpy as np
from lightning_utilities.core.apply_func import apply_to_collection

import magna_scale
from magna_scale.settings.keys import Settings, prefixed


def class_settings(key: str, instance: object, arguments: dict[str, Any]) -> Settings:
    """The settings under ``key`` that build ``instance`` again. Our own classes go by their public names."""
    kind = type(instance)
    public = kind.__name__ in magna_scale.__all__ and getattr(magna_scale, kind.__name__) is kind
    module = "magna_scale" if public else kind.__module__
    return {key: f"{module}.{kind.__qualname__}", **prefixed(key, plain(arguments))}


def plain(value: Any) -> Any:
    """``value`` with paths and NumPy's values converted, since ``weights_only=True`` refuses them."""
    value = apply_to_collection(value, PurePath, str)
    return apply_to_collection(value, (np.generic, np.ndarray), lambda item: item.tolist())
