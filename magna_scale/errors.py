"""The error for a user's mistake, and the checks on single options that raise it."""

from collections.abc import Collection, Iterable
from numbers import Integral, Real
from typing import Any


class InputError(ValueError):
    """Something the user can put right. The command line prints it without a traceback."""


class TableError(InputError):
    """A problem in a user's tables. These ``keys`` under ``data.tables`` would get past it, if there are any."""

    def __init__(self, message: str, **keys: Any) -> None:
        super().__init__(message)
        self.keys = keys


def listing(names: Iterable[object], most: int = 12) -> str:
    items = list(map(str, names))
    return ", ".join(items[:most]) + f" and {len(items) - most:,} more" * (len(items) > most)


def check_count(name: str, value: object, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(f"{name} is {value!r}; set it to a whole number of at least {minimum}.")


def check_fraction(name: str, value: object) -> None:
    if not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise InputError(f"{name} is {value!r}; set it to a number from 0 to 1.")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise InputError(f"{name} is {value!r}; set it to one of: {', '.join(choices)}.")
