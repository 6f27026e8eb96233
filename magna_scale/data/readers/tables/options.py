"""The ``data.tables`` keys. It imports no torch."""

from collections.abc import Sequence
from dataclasses import dataclass

from magna_scale.errors import InputError, check_choice, check_fraction

# All that YAML makes of a bare word. jsonargparse would replace an item of another type by the whole list's text.
Names = Sequence[str | int | float | bool | None]


@dataclass(frozen=True, kw_only=True)
class Tables:
    """How to read a folder of tables. Letter case, spaces and underscores do not matter in column names.

    Args:
        id_column: The nodes' column of ids.
        label_column: The nodes' column of classes. An empty label is no label.
        split_column: The nodes' column of train, valid and test. Without one, or with null, a hash of the id decides.
        source_column: The edges' column of the ids that they leave.
        target_column: The edges' column of the ids that they reach.
        type_column: The edges' column of relations, if there is one. null leaves it out.
        ignore_columns: Columns of the nodes that are no features.
        category_columns: Columns of the nodes whose values are categories, each of which becomes a 0-or-1 feature.
        unlabelled: Further labels that mean no label, such as [NA]. null refuses those that look like it.
        fill_gaps: zero, or mean over the training nodes, for empty and NaN features. null refuses them.
        decimal_comma: Read 1,234 as a fraction, and 1.234 as thousands. Needed only where the values leave a doubt.
        decimal_point: Read 1.234 as a fraction, and 1,234 as thousands.
        duplicate_ids: first keeps the first row of an id that has several. null refuses them.
        unknown_nodes: For edges to ids that the nodes lack: drop the edges, or add the nodes. null refuses them.
        directed: false lets every edge run both ways, with no record of its direction.
        split_seed: The seed of the hash that splits the labelled nodes.
        valid_share: The share that the hash gives to validation.
        test_share: The share that the hash gives to test.
    """

    id_column: str = "id"
    label_column: str = "label"
    split_column: str | None = "split"
    source_column: str = "source"
    target_column: str = "target"
    type_column: str | None = "type"
    ignore_columns: Names = ()
    category_columns: Names = ()
    unlabelled: Names | None = None
    fill_gaps: str | None = None
    decimal_comma: bool = False
    decimal_point: bool = False
    duplicate_ids: str | None = None
    unknown_nodes: str | None = None
    directed: bool = True
    split_seed: int = 0
    valid_share: float = 0.2
    test_share: float = 0.2

    def __post_init__(self) -> None:
        choices = {"fill_gaps": ("zero", "mean"), "duplicate_ids": ("first",), "unknown_nodes": ("drop", "add")}
        for name, allowed in choices.items():
            if getattr(self, name) is not None:
                check_choice(f"data.tables.{name}", getattr(self, name), allowed)
        for name in ("ignore_columns", "category_columns", "unlabelled"):
            if isinstance(value := getattr(self, name), str):
                raise InputError(f"data.tables.{name} is {value!r}; set it to a list, such as [{value!r}].")
            for item in value or ():
                if item is None or isinstance(item, bool):
                    raise InputError(f"data.tables.{name} holds a word that YAML reads as {item}; put it in quotes.")
        for name in ("valid_share", "test_share"):
            check_fraction(f"data.tables.{name}", getattr(self, name))
        if self.decimal_comma and self.decimal_point:
            raise InputError("data.tables.decimal_comma and decimal_point are both true; set one to false.")
        if self.valid_share + self.test_share >= 1:
            raise InputError("data.tables.valid_share and test_share leave no node to train on; lower them.")


DEFAULT_TABLES = Tables()
