"""The nodes' labels: a class, several labels, or numbers."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from magna_scale.columns.category import BRACKETED, list_entries, separators_of
from magna_scale.columns.cells import GAP_WORDS, NULL_WORDS, Cells, matches, without
from magna_scale.columns.names import INTEGER, Names, count_names, in_order
from magna_scale.columns.number import decimal_mark, read_numbers
from magna_scale.columns.offsets import offsets_of
from magna_scale.errors import InputError, listing
from magna_scale.graph.schema import MOST_NAMES, Schema, column_key
from magna_scale.readers.tables.table import Table

NO_LABEL = {*GAP_WORDS, "unlabelled", "unlabeled", "blank", "(blank)", "#ref!"} - {"none", "-"}
ZERO = r"(?i:0(\.0*)?|false|no|f|n)"
ONE = r"(?i:1(\.0*)?|true|yes|t|y)"
NUMBER = re.compile(r"[-+]?[0-9]*[.,]?[0-9]+([eE][-+]?[0-9]+)?")
INTERVAL = re.compile(r"[(\[]\s*[-+]?([0-9.e+]+|inf),\s*[-+]?([0-9.e+]+|inf)\s*[)\]]", re.IGNORECASE)
UNLABELLED = 'Set data.tables.unlabelled to "[{!r}]" if it means no label, or to [] if it does not'


class Labels:
    """Reading them completes the ``schema``, unless that is a checkpoint's. The table then needs no labels."""

    def __init__(self, table: Table, count: int, schema: Schema, fitting: bool, task_is_named: bool) -> None:
        """Of the ``count`` nodes, those past the table's rows have none."""
        self.table = table
        self.count = count
        self.schema = schema
        self.fitting = fitting
        self.notes: list[str] = []
        self.unknown: list[str] = []  # the classes or labels that a checkpoint lacks, numbered after its own
        options = table.options
        names = [name for name in options.label_columns if fitting or column_key(name) in table.names]
        self.keys = list(dict.fromkeys(table.require(name, "label_column") for name in names))
        if schema["task"] == "multiclass":
            if len(options.label_columns) > 1:
                raise InputError(
                    "data.tables.label_column names several columns; set data.task to multilabel or regression."
                )
            self.values = self._classes(task_is_named)
        elif schema["task"] == "multilabel" and isinstance(options.label_column, str) and self._holds_lists():
            self.values = self._lists()
        else:
            self.values = self._columns()

    def _texts(self, cells: Cells) -> Iterator[pa.Array]:
        """Null for what data.tables.unlabelled names."""
        names = [str(name).lower().removesuffix(".0") for name in self.table.options.unlabelled or ()]
        return (without(texts, [*names, *(f"{name}.0" for name in names)]) for texts in cells.texts())

    def _classes(self, task_is_named: bool) -> np.ndarray:
        labels = np.full(self.count, -1, np.int16)
        if not self.keys:
            return labels
        cells = self.table.cells(self.keys[0])
        schema = self.schema
        counts = count_names(self._texts(cells), schema["match_case"], 10 * MOST_NAMES)
        known = Names(schema["classes"], schema["match_case"])
        new = in_order(name for name in counts if known.number(name) < 0)
        gaps = (
            _no_labels(cells, [*map(str, schema["classes"]), *new], self.fitting)
            if self.table.options.unlabelled is None
            else []
        )
        gaps = [name for name in gaps if name in new]
        new = [name for name in new if name not in gaps]
        if self.fitting:
            _check_classes(cells, new, counts.total(), task_is_named)
            as_numbers = (self.table.delimiter or not cells.is_text) and all(
                re.fullmatch(INTEGER, name) for name in new
            )
            schema["classes"] = list(map(int, new)) if as_numbers else new
        else:
            self.unknown = new[:MOST_NAMES]
        names = [*schema["classes"], *self.unknown]
        labels[: len(cells)] = np.concatenate([*map(Names(names, schema["match_case"]).numbers, self._texts(cells))])
        self._note("Classes", names, np.bincount(labels + 1, minlength=len(names) + 1)[1:])
        if gaps:
            self.notes.append(f"Taken for no label: {listing(gaps)}")
        return labels

    def _holds_lists(self) -> bool:
        """Or else 0 or 1, for one label that the header names."""
        if not self.fitting:
            return list(map(column_key, self.schema["classes"])) != [column_key(self.table.options.label_column)]
        blocks = self._texts(self.table.cells(self.keys[0]))
        return not all(
            matches(without(texts, [*NO_LABEL - {"[]"}]).drop_null(), f"{ZERO}|{ONE}").all() for texts in blocks
        )

    def _lists(self) -> np.ndarray:
        schema = self.schema
        if not self.keys:
            return np.full((self.count, len(schema["classes"])), np.nan, np.float32)
        cells = self.table.cells(self.keys[0])
        if self.table.options.unlabelled is None and cells.first_match("(?i)^none$"):
            raise cells.refusal("holds 'none'", "Write [] where no label applies, and nothing where they are unknown")
        gaps = [*NULL_WORDS, "none", "?", *(NO_LABEL - {"[]"} if schema["version"] > 1 else ())]
        gaps = gaps if self.table.options.unlabelled is None else [*NULL_WORDS, "none"]
        known = np.concatenate([without(texts, gaps).is_valid() for texts in self._texts(cells)])
        separators = schema.get("label_separators") or separators_of(cells, "")
        rows, items = list_entries(cells.values.filter(known).combine_chunks(), separators or ",")
        lengths = np.unique(np.bincount(rows, minlength=known.sum()))
        if len(lengths) == 1 and lengths[0] > 2 - (len(items.unique()) > 1) and matches(items, f"{ZERO}|{ONE}").all():
            has = matches(items, ONE)  # each list has 0 or 1 for every label, so the labels are named by their places
            names = list(map(str, range(lengths[0])))
            rows = rows[has]
            items = pa.array(np.flatnonzero(has) % lengths[0]).cast(pa.string())
        else:
            names = in_order(count_names([items], schema["match_case"], MOST_NAMES))
        if self.fitting:
            if not 0 < len(names) <= MOST_NAMES:
                remedy = "Name a column of lists, or several columns of 0 and 1, in data.tables.label_column"
                raise cells.refusal(f"holds {len(names):,} different labels, and may hold 1 to {MOST_NAMES:,}", remedy)
            schema["classes"] = names
            schema["label_separators"] = separators
        trained = Names(schema["classes"], schema["match_case"])
        self.unknown = [name for name in names if trained.number(name) < 0]
        columns = [*schema["classes"], *self.unknown]
        labels = self.table.loader.scratch.zeros((self.count, len(columns)), np.float32)
        labels[len(known) :] = labels[: len(known)][~known] = np.nan
        labels[np.flatnonzero(known)[rows], Names(columns, schema["match_case"]).numbers(items)] = 1
        self._note("Labels", columns, (labels == 1).sum(axis=0))
        return labels

    def _columns(self) -> np.ndarray:
        """A column for each label or number. Large numbers stay in float64 if float32 would blur them."""
        table = self.table
        schema = self.schema
        if self.fitting:
            schema["classes"] = [table.names[key] for key in self.keys]
            schema["label_marks"] = {key: decimal_mark(self._known_cells(key)) for key in self.keys}
        numeric = schema["task"] == "regression"
        labels = table.loader.scratch.zeros((self.count, len(schema["classes"])), np.float64 if numeric else np.float32)
        labels.fill(np.nan)
        other_task = "multiclass" if numeric else "regression"
        remedy = f"Correct it, leave it empty if it is unknown, or set data.task to {other_task}"
        for place, key in enumerate(map(column_key, schema["classes"])):
            if key in self.keys:
                cells = self._known_cells(key)
                values = np.concatenate([*read_numbers(cells, schema.get("label_marks", {}).get(key), remedy)])
                labels[: len(table), place] = values
                if not numeric:
                    cells.check(~(np.isnan(values) | (values == 0) | (values == 1)), 0, "0 or 1", remedy)
                elif table.options.unlabelled is None and schema["version"] > 1:
                    _check_no_sentinel(cells, values)
        if not numeric:
            self._note("Labels", schema["classes"], (labels == 1).sum(axis=0))
            return labels
        self.notes.append(f"Numeric targets: {listing(schema['classes'])}")
        return labels if schema["version"] > 1 and offsets_of(labels).any() else labels.astype(np.float32)

    def _known_cells(self, key: str) -> Cells:
        cells = self.table.cells(key)
        if not self.table.options.unlabelled:
            return cells
        known = pa.chunked_array([texts.is_valid() for texts in self._texts(cells)])
        return replace(cells, values=pc.if_else(known, cells.values, None))

    def _note(self, title: str, names: list, counts: np.ndarray) -> None:
        counted = (f"{name} ({count:,})" for name, count in zip(names, counts, strict=True))
        self.notes.append(f"{title}: {listing(counted, 50)}")


def _no_labels(cells: Cells, names: list[str], fitting: bool) -> list[str]:
    """The names that mean no label. One that may as well be a class is refused."""
    gaps = [name for name in names if name.casefold() in NO_LABEL]
    many = len(names) > 100
    marks = [name for name in names if re.fullmatch(r"(?i)-1|-9{2,}|none|-" + ("" if many else "|9{3,}"), name)]
    others = [name for name in names if name not in gaps + marks]
    doubtful = [name for name in gaps if name == "NA" and any(re.fullmatch("[A-Z]{2,4}", each) for each in others)]
    if len(others) > 2 and all(map(str.isdecimal, others)) and (many or max(map(int, others)) < 100):
        return gaps + marks
    if len(others) > 1 and not any(re.fullmatch(r"-[0-9]+|\+", each) for each in others):
        doubtful += marks
    if doubtful and fitting:
        raise cells.refusal(f"holds {doubtful[0]!r}, which may be a class or a gap", UNLABELLED.format(doubtful[0]))
    return gaps


def _check_classes(cells: Cells, names: list[str], labelled: int, task_is_named: bool) -> None:
    remedy = "Name a column of classes in data.tables.label_column"
    if len(names) < 2:
        raise cells.refusal(f"holds only {names[0]!r}" if names else "holds no label", remedy)
    numeric = 2 * sum(NUMBER.fullmatch(name) is not None for name in names) > len(names)
    measured = numeric and len(names) > 20 and not all(re.fullmatch("-?[0-9]+", name) for name in names)
    if len(names) > MOST_NAMES or (not task_is_named and (measured or len(names) > max(labelled / 2, 20))):
        remedy += ", or set data.task to regression" if numeric else ", or set data.task to multilabel"
        remedy += "" if len(names) > MOST_NAMES else ". If they are classes, set it to multiclass"
        amount = f"over {MOST_NAMES:,}" if len(names) > MOST_NAMES else f"{len(names):,}"
        raise cells.refusal(f"holds {amount} different values, such as {names[0][:60]!r}", remedy)
    listed = None if task_is_named or numeric else next(_label_lists(names), None)
    if listed is not None:
        remedy = "Set data.task to multilabel, or to multiclass if each such list is one class"
        raise cells.refusal(f"holds {listed[:60]!r}, which looks like a list of labels", remedy)


def _label_lists(names: list[str]) -> Iterator[str]:
    """In a name such as "Health, Safety and Environment", some piece occurs nowhere else."""
    if all(map(INTERVAL.fullmatch, names)) and any(name[0] + name[-1] not in ("[]", "()") for name in names):
        return  # bins, such as (0, 10]
    pieces = {name: {piece.strip() for piece in re.split(r"[,;|]", name)} for name in names}
    uses = Counter(piece for own in pieces.values() for piece in own)
    for name, own in pieces.items():
        shared = [uses[piece] > 1 for piece in own]
        if len(own) > 1 and (re.fullmatch(BRACKETED, name) or all(shared) or (any(shared) and ", " not in name)):
            yield name


def _check_no_sentinel(cells: Cells, values: np.ndarray) -> None:
    """Refuse −999 or its like far from all other values, and a repeated −1 below measurements that are positive."""
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    for end, others in [(0, distinct[1:]), (-1, distinct[:-1])] if len(distinct) > 5 else ():
        text = f"{distinct[end]:.15g}"
        far = np.abs(others - distinct[end]).min() > np.ptp(others) or (distinct[end] < 0 <= others.min())
        if far and (
            re.fullmatch(r"-99|-?9{3,}(\.9+)?", text) or (text == "-1" and counts[end] > 2 and len(others) > 20)
        ):
            raise cells.refusal(f"holds {text}, far from its other numbers", UNLABELLED.format(float(text)))
