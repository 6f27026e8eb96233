"""Objects as the plain values that a config holds."""

from pathlib import Path
from typing import Any

import numpy as np
from lightning_utilities.core.apply_func import apply_to_collection

import magna_scale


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
