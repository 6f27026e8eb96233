"""Which keys a user has set. A parsed config does not tell them from the defaults."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import Any

import yaml


class GivenKeys:
    """Of flags, and of the texts of config files. A section that is given as a file of its own counts in full."""

    def __init__(self, args: Sequence[str], configs: Iterable[str]) -> None:
        values = [("", text) for text in configs]
        for arg, following in zip_longest(args, args[1:], fillvalue=""):
            flag, equals, value = arg.partition("=")
            if flag.startswith("--"):
                value = value if equals else following
                values.append((flag[2:].partition(":")[0], value if value.startswith("{") else ""))
        keys = [leaf for key, text in values for leaf in _leaves(compose(text), key)]
        self.keys = {key.replace(".init_args", "").removesuffix(".class_path").rstrip("+") for key in keys}

    def __contains__(self, key: str) -> bool:
        """Whether the key is set, or one above it or beneath it."""
        return any(f"{key}.".startswith(f"{each}.") or each.startswith(f"{key}.") for each in self.keys)

    @property
    def make_a_recipe(self) -> bool:
        return "model.network.class_path" in self or "data.sampler.class_path" in self


def compose(text: str) -> Any:
    """The text's nodes, or None if it is no YAML, as a path that begins with a brace. The parser reports errors."""
    try:
        return yaml.compose(text, yaml.SafeLoader)
    except yaml.YAMLError:
        return None


def _leaves(node: Any, key: str) -> Iterator[str]:
    """A class that is named stands for all its arguments, as it does in a flag."""
    if not isinstance(node, yaml.MappingNode):
        yield key
        return
    for name, value in node.value:
        inner = key if name.value in ("class_path", "<<") else f"{key}.{name.value}".lstrip(".")
        yield from _leaves(value, inner)
