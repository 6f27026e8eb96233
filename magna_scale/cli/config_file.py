"""Mistakes in a config file that jsonargparse passes over, or reports without naming the file."""

from pathlib import Path

import yaml

from magna_scale.errors import InputError

SECTIONS = ("data", "model", "trainer", "early_stopping", "correct_and_smooth")


def check_config_file(path: Path) -> None:
    try:
        with path.open(encoding="utf-8") as file:
            root = yaml.compose(file, yaml.SafeLoader)
    except (yaml.YAMLError, UnicodeError, OSError) as error:
        raise InputError(f"{path} cannot be read as UTF-8 YAML: {' '.join(str(error).split())}. Correct it.") from error
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"{path} holds no keys; `magna-scale fit --print_config` prints a config to start from.")
    for key, value in root.value:
        if key.value in SECTIONS and value.tag.endswith(":null"):
            raise InputError(f"{path}, line {key.start_mark.line + 1}: {key.value} is empty; fill it or remove it.")
    pending, visited = [root], set()
    while pending:
        mapping, names = pending.pop(), set()
        visited.add(id(mapping))
        for key, value in mapping.value:
            if str(key.value) in names:
                raise InputError(f"{path}, line {key.start_mark.line + 1}: {key.value} appears twice; merge the two.")
            names.add(str(key.value))
            if isinstance(value, yaml.MappingNode) and id(value) not in visited:
                pending.append(value)
