"""What the numbers of a user's graph stand for. A checkpoint keeps it, so that another graph is numbered alike."""

from typing import Literal, TypedDict


class Feature(TypedDict):
    """One column of the nodes table, or ``features.npy``."""

    name: str
    kind: Literal["number", "list", "category", "file"]
    width: int
    categories: list[str]


class Schema(TypedDict):
    classes: list[str] | list[int]
    relations: list[str] | None
    features: list[Feature]
    means: list[float]  # of each feature over the training nodes, for filling gaps


MOST_NAMES = 1000  # classes, relations, or categories of one column
