"""The nodes' sparse features: tokens, many categories, hashed text, and files of either."""

import json
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from magna_scale.errors import InputError
from magna_scale.graph.schema import Feature
from magna_scale.readers.tables import hashed_text
from magna_scale.readers.tables.lists import list_items, separators_of
from magna_scale.readers.tables.nodes import IDS, Nodes, numbered, only_visible
from magna_scale.readers.tables.numbers import is_gap
from magna_scale.readers.tables.table import as_text
from magna_scale.readers.tables.text import column_key

if TYPE_CHECKING:
    from scipy.sparse import csr_array

MOST_TOKENS = 1_000_000  # each has a row of weights in the network

Pairs = Iterable[tuple[np.ndarray, np.ndarray]]  # blocks of rows, and of their tokens


class SparseColumns:
    """Reading a feature whose width is still 0 fills in its vocabulary and statistics."""

    def __init__(self, nodes: Nodes, added: int, train: np.ndarray) -> None:
        self.nodes, self.table, self.count, self.train = nodes, nodes.table, nodes.kept + added, train

    def read(self, feature: Feature, files: list[Path]) -> "csr_array":
        """A row for each kept node, and then for each added one."""
        if feature["kind"] == "text":
            return self._text(feature)
        if feature["kind"] != "file":
            return self._kept(self._tokens(feature))
        as_json = files[0].suffix.lower() == ".json"
        if feature["width"] and as_json != bool(feature["categories"]):
            raise InputError(f"{files[0]} is of another kind than the checkpoint's {feature['name']}; save it as that.")
        return self._json(feature, files) if as_json else self._kept(self._npz(feature, files))

    def _kept(self, matrix: "csr_array") -> "csr_array":
        if self.nodes.kept < self.nodes.listed:
            matrix = matrix[self.nodes.firsts()]
        matrix.resize(self.count, matrix.shape[1])
        return matrix

    def _text(self, feature: Feature) -> "csr_array":
        counts = self._kept(hashed_text.term_counts(self.table.texts(key := column_key(feature["name"]))))
        if not feature["width"]:
            hashed_text.learn_terms(counts[self.train], feature)
        if not feature["width"]:
            raise self.table.refusal(
                key, "has no word for any training node", "Take it out of data.tables.text_columns"
            )
        return hashed_text.tf_idf(counts, feature)

    def _tokens(self, feature: Feature) -> "csr_array":
        table, key, single = self.table, column_key(feature["name"]), feature["kind"] == "category"
        text = table.name(key, feature["categories"], mixed=True) if single else table.text(key, mixed=True)
        text = as_text if table.types[key].endswith("]") else text
        cells = f"FROM ({numbered(table.select({'cell': (key, text)}))})"
        pairs = f"SELECT place, cell AS token {cells}"
        if not single:
            if "separators" not in feature:
                feature["separators"] = separators_of(table, "cell", cells, otherwise=r"[\s;|,]+")
            items = list_items("cell", table.types[key], feature["separators"])
            pairs = (
                f"FROM (SELECT place, unnest({items}) AS token {cells} WHERE NOT {is_gap('cell')}) WHERE token <> ''"
            )
        title = f"{table.path}: column {feature['name']!r}"
        if not feature["width"]:
            query = f"SELECT DISTINCT token {only_visible(pairs)} LIMIT {MOST_TOKENS + 1}"
            _learn_tokens(feature, [token for (token,) in table.rows(query)], title)
        blocks = ((block["place"], block["token"]) for block in table.stream(pairs))
        return self._marked(feature, blocks, self.nodes.listed)

    def _json(self, feature: Feature, files: list[Path]) -> "csr_array":
        import pandas as pd

        entries = [entry for path in files for entry in _entries(path)]
        ids = pd.Index(np.concatenate([block["id"] for block in self.table.stream(IDS)]), object)
        nodes = ids.get_indexer(pd.Index([name.strip() for name, _ in entries], object))
        if not (nodes >= 0).any():
            raise InputError(f"{files[0]} names none of the nodes; let its keys be their ids, such as {ids[0]!r}.")
        if strange := np.count_nonzero(nodes < 0):
            example = entries[nodes.argmin()][0]
            self.nodes.notes.append(f"Warning: {strange:,} ids of {files[0].name} are no nodes, such as {example!r}")
        if missing := self.count - len(np.unique(nodes[nodes >= 0])):
            self.nodes.notes.append(f"Warning: {missing:,} nodes are not in {files[0].name}, and have no tokens")
        lists = [tokens for node, (_, tokens) in zip(nodes, entries, strict=True) if node >= 0]
        tokens = np.array([str(token) for each in lists for token in each], object)
        owners = nodes[nodes >= 0].repeat(list(map(len, lists)))
        if not feature["width"]:
            assert self.nodes.visible is not None
            _learn_tokens(feature, {*tokens[self.nodes.visible[owners]]}, str(files[0]))
        return self._marked(feature, [(owners, tokens)], self.count)

    def _marked(self, feature: Feature, pairs: Pairs, rows: int) -> "csr_array":
        """1 for each token that a row has, however often."""
        import pandas as pd
        from scipy.sparse import csr_array

        known, found, strange, example = pd.Index(feature["categories"], object), [np.empty((2, 0), np.int32)], 0, ""
        for places, tokens in pairs:
            columns = known.get_indexer(pd.Index(tokens, object))
            found.append(np.stack([places, columns])[:, columns >= 0].astype(np.int32))
            if len(new := tokens[columns < 0]):
                strange, example = strange + len(new), new[0]
        if strange:
            self.nodes.note_unknown_values(
                f"{strange:,} values of {feature['name']} count for nothing, as training does not know "
                f"them, such as {example!r}"
            )
        entries = np.concatenate(found, axis=1)
        return csr_array((np.ones(entries.shape[1], bool), tuple(entries)), (rows, len(known)))

    def _npz(self, feature: Feature, files: list[Path]) -> "csr_array":
        from scipy.sparse import vstack

        parts = [_matrix(path) for path in files]
        feature["width"] = width = feature["width"] or parts[0].shape[1]
        rows = sum(part.shape[0] for part in parts)
        for path, part in zip(files, parts, strict=True):
            if (rows, part.shape[1]) != (self.nodes.listed, width):
                raise InputError(
                    f"{path} has shape {list(part.shape)}; save {width} features for each of the "
                    f"{self.nodes.listed:,} rows of {self.table.path}, in their order."
                )
        return vstack(parts, format="csr")


def _learn_tokens(feature: Feature, tokens: Iterable[str], title: str) -> None:
    feature["categories"] = sorted(tokens)
    feature["width"] = len(feature["categories"])
    if feature["categories"] == ["0", "1"]:
        raise InputError(
            f"{title} holds only the tokens 0 and 1, as if its lists were rows of a matrix. List the places of the "
            "ones instead, or give the rows as a plain column of lists, or as a .npy file."
        )
    if not 0 < feature["width"] <= MOST_TOKENS:
        problem = f"over {MOST_TOKENS:,} different values; leave out the rarest"
        if not feature["width"]:
            problem = "no token for any training node; add some"
        raise InputError(f"{title} holds {problem}, or do not use it as a feature.")


def _entries(path: Path) -> Iterator[tuple[str, list[int | str]]]:
    remedy = 'Save one object from each id to a list of whole numbers or words, as in {"7": [2, 15]}.'
    try:
        entries = json.loads(path.read_bytes(), object_pairs_hook=tuple, parse_float=_whole_if_possible)
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} cannot be read ({error}). {remedy}") from error
    if not isinstance(entries, tuple):
        raise InputError(f"{path} holds no JSON object. {remedy}")
    for name, tokens in entries:
        if tokens is not None and not (isinstance(tokens, list) and {*map(type, tokens)} <= {int, str}):
            raise InputError(f"{path} holds {json.dumps(tokens)[:60]} for {name!r}. {remedy}")
        yield name, tokens or []


def _whole_if_possible(text: str) -> int | float:
    return int(number) if (number := float(text)).is_integer() and abs(number) < 2**53 else number


def _matrix(path: Path) -> "csr_array":
    from scipy.sparse import csr_array, load_npz

    remedy = "Save one matrix of numbers, nodes × features, with scipy.sparse.save_npz."
    try:
        matrix = load_npz(path)
        getattr(matrix, "check_format", lambda: None)()  # converting it trusts its indices
    except (OSError, ValueError, EOFError, KeyError, TypeError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} cannot be read ({error}). {remedy}") from error
    if matrix.ndim != 2 or matrix.dtype.kind not in "biuf" or not matrix.shape[1]:
        raise InputError(f"{path} holds {matrix.dtype} of shape {list(matrix.shape)}. {remedy}")
    return csr_array(matrix)
