"""All that is wrong with a folder's tables at once, found by reading them again with each remedy in place."""

import json
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import yaml

from magna_scale.errors import InputError, listing
from magna_scale.files import temporary_beside, writing
from magna_scale.graph.scratch import Scratch
from magna_scale.readers.tables.files import FEATURE_SUFFIXES
from magna_scale.readers.tables.options import DEFAULT_TABLES, TableError, Tables
from magna_scale.readers.tables.source import TableSource

MOST_ROUNDS = 30


def all_problems(source: TableSource, error: InputError, store_dir: Path, memory: float) -> InputError:
    """``error`` is the first problem. The result lists the others, and a config that gets past those that it can."""

    def warnings_with(options: Tables) -> list[str]:
        with writing(store_dir / source.name), temporary_beside(store_dir / source.name) as folder:
            folder.mkdir()
            graph = replace(source, options=replace(options, text_encoder="hashed")).read(Scratch(folder, memory))
            return [f"{note}." for note in graph.notes if note.startswith("Warning: ")]

    options, problems, remarks = source.options, [error], None
    while remarks is None and len(problems) < MOST_ROUNDS:
        if not isinstance(last := problems[-1], TableError) or (changed := _with(options, last.keys)) == options:
            break
        try:
            remarks = warnings_with(options := changed)
        except InputError as following:
            problems.append(following)
    if options == source.options:
        return error
    if remarks is not None:
        layout = replace(source, options=options).layout
        spare = [path for path in layout.unused_files() if path.suffix in FEATURE_SUFFIXES]
        if len(spare) == 1 and not options.node_types and not layout.feature_files(""):
            with suppress(InputError):
                remarks, options = warnings_with(tried := replace(options, features=spare[0].name)), tried
        remarks += unused_note(replace(source, options=options))
    lines = list(dict.fromkeys(line for problem in problems for line in str(problem).splitlines()))
    outcome = "accepts them" if remarks is not None else "gets as far as the last problem"
    return InputError(
        "\n".join(
            [
                f"The tables have {len(lines)} problem{'s' * (len(lines) > 1)}:",
                *(f"- {line}" for line in lines),
                *(remarks or ()),
                f"This config {outcome}. Its values are guesses, so check them; then save it and pass it as --config:",
                "",
                _config(source, options),
            ]
        )
    )


def unused_note(source: TableSource) -> list[str]:
    names = [path.name for path in source.layout.unused_files()]
    return [f"Files in the folder that are not used: {listing(names)}"] * bool(names)


def _with(options: Tables, keys: dict[str, Any]) -> Tables:
    keys = dict(keys)
    for section in keys.keys() & {"node_types", "edge_types"}:
        types = getattr(options, section)
        keys[section] = types | {name: (types[name] or {}) | own for name, own in keys[section].items()}
    return replace(options, **keys)


def _config(source: TableSource, options: Tables) -> str:
    keys, defaults = (json.loads(json.dumps(asdict(each))) for each in (options, DEFAULT_TABLES))
    data: dict[str, Any] = {"dataset": str(source.folder)} | (
        {} if source.task == "multiclass" else {"task": source.task}
    )
    data["tables"] = {key: value for key, value in keys.items() if value != defaults[key]}
    return yaml.dump({"data": data}, Dumper=_ListsOnOneLine, sort_keys=False, allow_unicode=True, width=120).rstrip()


class _ListsOnOneLine(yaml.SafeDumper):
    def represent_sequence(self, tag: str, sequence: Any, flow_style: bool | None = None) -> Any:
        return super().represent_sequence(tag, sequence, flow_style=True)
