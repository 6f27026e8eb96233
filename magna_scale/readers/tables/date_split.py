"""A split with the oldest nodes for training. Nodes of one moment stay together."""

import re

import numpy as np

from magna_scale.errors import InputError
from magna_scale.graph.schema import Schema
from magna_scale.graph.source import SPLITS
from magna_scale.readers.tables.dates import as_date, parse
from magna_scale.readers.tables.nodes import Nodes


class DateSplit:
    def __init__(self, nodes: Nodes, labelled: np.ndarray, schema: Schema | None) -> None:
        """A checkpoint's dates hold for a later graph, so that no node changes sides."""
        self.nodes, options = nodes, nodes.options
        seconds, self.day_first = nodes.seconds(
            len(labelled), None if schema is None else schema.get("split_day_first")
        )
        if options.split_dates:
            texts = np.array([*map(str, options.split_dates)], object)
            starts = parse(texts, None)
            if not all(re.match("[0-9]{4}", text) for text in texts) or not starts[0] <= starts[1] < np.inf:
                raise InputError("data.tables.split_dates takes two rising dates; write them as 2024-01-31.")
        elif schema is not None and "split_dates" in schema:
            starts = np.array(schema["split_dates"])
        elif len(known := np.sort(seconds[labelled & ~np.isnan(seconds)])):
            shares = 1 - options.test_share - np.array([options.valid_share, 0])
            starts = np.append(known, known[-1] + 1)[(shares * len(known)).round().astype(int)]
        else:
            raise InputError(
                f"No labelled node has a date in {options.split_by_date!r}; correct data.tables.split_by_date."
            )
        self.starts: list[float] = starts.tolist()
        self.sides = np.where(np.isnan(seconds), -1, starts.searchsorted(seconds, "right"))
        valid, test = map(as_date, starts)
        nodes.notes.append(f"Split: by {options.split_by_date}, with validation from {valid} and test from {test}")
        if nodes.split is not None:
            nodes.notes.append(
                f"Warning: the column {nodes.table.names[nodes.split]!r} is not used, as dates decide the split"
            )
        for side, split in enumerate(SPLITS if schema is None else ()):
            if not (self.sides[labelled] == side).any():
                nodes.notes.append(f"Warning: these dates leave the {split} split empty; set data.tables.split_dates")

    def periods(self, nodes: Nodes | None, count: int) -> np.ndarray:
        """For nodes of any type, the place in ``SPLITS`` of their period. Those without a date count as the first."""
        if nodes is self.nodes:
            return self.sides.clip(min=0)
        if nodes is None:
            return np.zeros(count, int)
        seconds = np.nan_to_num(nodes.seconds(count, self.day_first)[0], nan=-np.inf)
        return np.searchsorted(self.starts, seconds, "right")
