"""From the user's ids to node numbers."""

from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from magna_scale.data.store import Store
from magna_scale.errors import InputError


class NodeIds:
    """An id is found by its text, so 7 and "7" are one id, and "007" is another."""

    def __init__(self, store: Store) -> None:
        self.title, self.ids = store.title, store.ids()

    def numbers(self, names: Iterable[Any]) -> np.ndarray:
        if hasattr(names, "tolist"):  # of NumPy, torch or pandas
            names = names.tolist()
        if isinstance(names, str) or not isinstance(names, Iterable):
            raise InputError(f"nodes is {names!r}; pass a list of ids, such as [{names!r}].")
        texts = [str(name.item() if hasattr(name, "item") else name) for name in names]
        if texts and {*texts} <= {"True", "False"} and self.ids.dtype != object:
            raise InputError("nodes is a mask; pass ids, such as mask.nonzero().flatten().")
        if self.ids.dtype == object:
            found = np.array([self._by_text.get(text, -1) for text in texts], np.int64)
        else:
            found = self._by_value(texts)
        if (found < 0).any():
            missing, examples = texts[found.argmin()], f"{str(self.ids[0])!r} or {str(self.ids[-1])!r}"
            raise InputError(f"{self.title} has no node {missing!r}; name one of its ids, such as {examples}.")
        return found

    @cached_property
    def _by_text(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.ids)}

    @cached_property
    def _order(self) -> np.ndarray:
        return np.argsort(self.ids, kind="stable")

    def _by_value(self, texts: list[str]) -> np.ndarray:
        values = np.zeros(len(texts), np.int64)
        for index, text in enumerate(texts):
            with suppress(ValueError, OverflowError):
                values[index] = int(text)
        found = self._order.take(self.ids.searchsorted(values, sorter=self._order), mode="clip")
        return np.where(self.ids[found].astype(str) == np.array(texts, str), found, -1)
