"""The usual names of the columns that are no features, as keys. Those with a colon are Neo4j's."""

import re
from collections.abc import Sequence
from itertools import permutations

ID = re.compile(r"id|.*:id(\(.*\))?|~id|node( ?id)?|vertex( ?id)?")
RELATION = re.compile(r":type|~label|(edge|relation|relationship|rel|link) ?type|relation(ship)?|rel")
SPLIT = re.compile(r"(data ?)?(set|subset|split|partition)|usage|mask")
MASK = re.compile(r"(?:is |in |mask )?(train|training|val|valid|validation|dev|test|testing)(?: ?mask| set)?")
SIDES = {"train": 0, "training": 0, "valid": 1, "val": 1, "validation": 1, "dev": 1, "test": 2, "testing": 2}
NAMELESS = re.compile(r"|unnamed: \d+|index level \d+")  # as pandas and R save their row numbers
END_WORDS = [
    *[("source", "target"), ("source", "destination"), ("src", "dst"), ("src", "dest"), ("src", "tgt"), ("from", "to")],
    *[("start", "end"), ("head", "tail"), ("sender", "receiver"), ("sender", "recipient"), ("origin", "destination")],
]
NO_END = re.compile(r"date|time|year|day|\bat\b|valid|port|amount")  # as in start_date and end_date


def named_ends(keys: Sequence[str]) -> tuple[str, str] | None:
    """Two columns whose names differ only by a pair of words such as from and to. Bare words come first."""
    candidates = sorted((key for key in keys[:64] if not NO_END.search(key)), key=len)
    for source, target in permutations(candidates, 2):
        if any(
            first in source and source.replace(first, second, 1).partition("(")[0] == target.partition("(")[0]
            for first, second in END_WORDS
        ):
            return source, target
    return None
