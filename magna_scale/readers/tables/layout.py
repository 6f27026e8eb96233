"""Which files of a folder hold each type's nodes, features and edges."""

from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from magna_scale.errors import InputError
from magna_scale.files import same_file
from magna_scale.readers.tables.files import (
    TableFiles,
    default_names,
    each_pattern,
    feature_files,
    has_table,
    table_files,
    visible_files,
)
from magna_scale.readers.tables.options import Tables


class Layout:
    """A type's table is named after it, unless its keys say otherwise."""

    def __init__(self, folder: Path, options: Tables) -> None:
        self.folder, self.options = folder, options
        self.node_types, self.edge_types = options.of_node_types(), options.of_edge_types()

    def node_files(self, name: str) -> TableFiles | None:
        """None for a type that has no labels, no keys and no table."""
        bare = name and name != self.options.label_type and not (self.options.node_types or {})[name]
        if bare and not has_table(self.folder, name):
            return None
        key = f"node_types.{name}.nodes" if name else "nodes"
        return table_files(self.folder, name or "nodes", self.node_types[name].nodes, key)

    def edge_files(self, name: str) -> TableFiles:
        key = f"edge_types.{name}.edges" if name else "edges"
        return table_files(self.folder, name or "edges", self.edge_types[name][2].edges, key)

    def feature_files(self, name: str) -> list[list[Path]]:
        patterns = self.node_types[name].features
        return [] if name and patterns is None else feature_files(self.folder, patterns)

    def files(self) -> list[Path]:
        tables = [*map(self.node_files, self.node_types), *map(self.edge_files, self.edge_types)]
        groups = [table.parts for table in tables if table is not None]
        groups += [parts for name in self.node_types for parts in self.feature_files(name)]
        return [path for parts in groups for path in parts]

    def unused_files(self) -> list[Path]:
        used = set(self.files())
        return [path for path in visible_files(self.folder) if path not in used]

    def holds(self, path: Path) -> bool:
        """Whether a file there would be one of the tables, or a part of one, under any name."""
        files: list[Path] = []
        with suppress(InputError):  # the graph that a checkpoint was trained on may be gone
            files = self.files()
        if any(same_file(path, file) for file in files):
            return True
        folders = {self.folder} | {above for file in files for above in file.parents if self.folder in above.parents}
        place = path.parent.resolve() / path.name
        return any(
            self._names(folder.relative_to(self.folder) / place.relative_to(folder.resolve()))
            for folder in folders  # each may be a link
            if place.is_relative_to(folder.resolve())
        )

    def _names(self, relative: Path) -> bool:
        """Whether the keys would take a file at this place in the folder for a table, or for a part of one."""
        tables = [(name or "nodes", each.nodes) for name, each in self.node_types.items()]
        tables += [(name or "edges", each.edges) for name, (_, _, each) in self.edge_types.items()]
        tables += [("", each.features) for each in self.node_types.values() if each.features]
        patterns = [str(Path(pattern)) for _, own in tables for pattern in each_pattern(own)]
        patterns += [pattern.replace("**/", "") for pattern in patterns]
        named = any(
            str(each) == p or fnmatchcase(str(each), p) for each in (relative, *relative.parents[:-1]) for p in patterns
        )
        return named or any(own is None and relative.parts[0].lower() in default_names(name) for name, own in tables)
