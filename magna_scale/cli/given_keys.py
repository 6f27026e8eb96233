"""Which keys a user has set. A parsed config does not tell them from the defaults."""

from collections.abc import Iterable, Iterator
from typing import Any

import yaml


class GivenKeys:
    """Of flags, and of the texts of config files. A section that is given as a file or as a whole counts in full."""

    def __init__(self, args: Iterable[str], configs: Iterable[str]) -> None:
        flags = [arg[2:].partition("=")[0].partition(":")[0] for arg in args if arg.startswith("--")]
        in_files = [key for text in configs for key in _leaves(yaml.compose(text, yaml.SafeLoader), "")]
        keys = [*flags, *in_files]
        self.keys = {key.replace(".init_args", "").removesuffix(".class_path").rstrip("+") for key in keys}

    def __contains__(self, key: str) -> bool:
        """Whether the key is set, or one above it or beneath it."""
        return any(f"{key}.".startswith(f"{each}.") or each.startswith(f"{key}.") for each in self.keys)

    @property
    def make_a_recipe(self) -> bool:
        return "model.network.class_path" in self or "data.sampler.class_path" in self


def _leaves(node: Any, key: str) -> Iterator[str]:
    """A class that is named stands for all its arguments, as it does in a flag."""
    if not isinstance(node, yaml.MappingNode):
        yield key
        return
    for name, value in node.value:
        inner = key if name.value in ("class_path", "<<") else f"{key}.{name.value}".lstrip(".")
        yield from _leaves(value, inner)
