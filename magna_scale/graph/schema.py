"""What the numbers of a user's graph stand for. A checkpoint keeps it, so that another graph is numbered alike."""

from typing import Literal, NotRequired, TypedDict


class Feature(TypedDict):
    """One column of a nodes table, or a file of features."""

    name: str
    kind: Literal["number", "list", "category", "file", "date", "embedding", "tokens", "text"]
    width: int
    categories: list[str]  # or tokens
    node_type: NotRequired[str]
    day_first: NotRequired[bool | None]  # of dates such as 01/02/2024. None if there were none
    origin: NotRequired[float]  # the Unix time from which a date counts
    separators: NotRequired[str]  # between tokens, as a regular expression
    buckets: NotRequired[list[int]]  # of hashed text: those that the training nodes fill
    idf: NotRequired[list[float]]  # of each bucket
    encoder: NotRequired[str]  # the model that made an embedding
    encoder_digest: NotRequired[str]  # of its weights


class EdgeSchema(TypedDict):
    relations: list[str] | None
    edge_columns: NotRequired[list[str]]
    edge_means: NotRequired[list[float]]


class Schema(EdgeSchema):
    classes: list[str] | list[int]
    features: list[Feature]  # the dense ones
    means: list[float]  # of each over the training nodes, for filling gaps
    offsets: NotRequired[list[float]]  # subtracted from each before it is rounded to float32
    task: NotRequired[str]  # unless it is multiclass. The classes are then the labels, or the numeric targets
    sparse: NotRequired[list[Feature]]
    split_dates: NotRequired[list[float]]  # where validation and test begin, in Unix time
    split_day_first: NotRequired[bool | None]
    edge_types: NotRequired[dict[str, EdgeSchema]]  # in a graph with node types, for each table of edges


class NodeType(TypedDict):
    name: str
    num_dense: int
    sparse_widths: list[int]


MOST_NAMES = 1000  # classes, relations, or categories of a dense column


def feature_title(schema: Schema | None, place: int) -> str | None:
    """For a message: the quoted name of what the dense feature at ``place`` was read from, if it has one."""
    names = [each["name"] for each in schema["features"] for _ in range(each["width"])] if schema else []
    return repr(names[place]) if names else None
