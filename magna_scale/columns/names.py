"""Numbering the values of categories, tokens, classes and relations, under any of their spellings."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa

INTEGER = r"0|-?[1-9][0-9]{0,17}"  # only what would be written back the same: 007 is text
POINT_ZERO = re.compile(r"(-?(?:0|[1-9][0-9]*))(?:\.0*)?")  # as pandas saves whole numbers beside a gap


class Names:
    """Unless ``match_case``, letter case, Unicode form, spaces and a last full stop tell no two names apart."""

    def __init__(self, names: Sequence[object], match_case: bool) -> None:
        self.match_case = match_case
        self._numbers = {spelling_key(str(name), match_case): number for number, name in enumerate(names)}
        self._numbers |= {str(name): number for number, name in enumerate(names)}

    def number(self, text: str) -> int:
        found = self._numbers.get(text)
        return self._numbers.get(spelling_key(text, self.match_case), -1) if found is None else found

    def numbers(self, texts: pa.Array) -> np.ndarray:
        """−1 for null, and for an unknown name."""
        distinct = texts.dictionary_encode()
        numbers = np.array([*map(self.number, distinct.dictionary.to_pylist()), -1], np.int32)
        return numbers[distinct.indices.fill_null(-1)]


def count_names(blocks: Iterable[pa.Array], match_case: bool, limit: int) -> Counter[str]:
    """How often each name occurs, under its commonest spelling. Counting stops once there are over ``limit``."""
    spellings: Counter[str] = Counter()
    for block in blocks:
        found = block.drop_null().value_counts()
        spellings.update(dict(zip(found.field(0).to_pylist(), found.field(1).to_pylist(), strict=True)))
        if len(spellings) > limit:
            break
    all_whole = all(POINT_ZERO.fullmatch(text) for text in spellings if text)
    commonest: dict[str, str] = {}
    counts: Counter[str] = Counter()
    for text in sorted(spellings, key=lambda text: (-spellings[text], text)):
        key = spelling_key(text, match_case)
        counts[commonest.setdefault(key, key if all_whole else text)] += spellings[text]
    return counts


def spelling_key(text: str, match_case: bool) -> str:
    whole = POINT_ZERO.fullmatch(text)
    if whole:
        return whole[1]
    if match_case:
        return text
    return re.sub(r"(?<=[^\W\d])\.$", "", " ".join(unicodedata.normalize("NFKC", text).casefold().split()))


def in_order(names: Iterable[str]) -> list[str]:
    """Whole numbers first and by their size, and then the other names."""
    return sorted(names, key=lambda name: (0, int(name), "") if re.fullmatch(INTEGER, name) else (1, 0, name))
