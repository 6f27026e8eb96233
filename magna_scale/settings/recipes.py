"""The configs that ship with the package, and finding one by name."""

from itertools import groupby
from pathlib import Path

from magna_scale.errors import InputError

_PACKAGE = Path(__file__).parent.parent
# A wheel has them inside the package, and a checkout beside it.
FOLDER = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def recipes() -> dict[str, Path]:
    return {path.relative_to(FOLDER).with_suffix("").as_posix(): path for path in sorted(FOLDER.rglob("*.yaml"))}


def find_config(name: str) -> Path:
    """The file of this name or, failing that, the recipe."""
    path = Path(name).expanduser()
    if path.exists() and not path.is_dir():
        return path
    recipe = recipes().get(name.removesuffix(".yaml"))
    if recipe:
        return recipe
    families = groupby(map(Path, recipes()), lambda each: each.parent)
    listed = ", ".join(f"{folder}/{{{','.join(each.name for each in group)}}}" for folder, group in families)
    raise InputError(f"--config {name} is neither a file nor a recipe. The recipes are: {listed}.")
