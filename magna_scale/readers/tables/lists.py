"""From a cell that holds a list, as people and programs write one, to its items."""

from magna_scale.graph.sql import literal
from magna_scale.readers.tables.table import Table

# NumPy leaves the commas out. R writes c("a", "b"), Python {'a'} or set(), and PostgreSQL {a,b}.
ITEMS = r"""CASE
    WHEN {cell} IN ('set()', 'character(0)') THEN []
    WHEN regexp_full_match({cell}, '(?i)\[(\s|[-0-9.]|true|false)+\]') THEN regexp_extract_all({cell}, '[^\s\[\]]+')
    WHEN starts_with({cell}, '["') AND json_valid({cell}) THEN json_extract_string({cell}, '$[*]')
    WHEN regexp_full_match({cell}, '\[(\s*({quoted}))+\s*\]')
        THEN list_transform(regexp_extract_all({cell}, '{quoted}'), lambda item: item[2:-2])
    WHEN regexp_full_match({cell}, '[\[{{(][^''",()]*[;|][^''",()]*[\]}})]')
        THEN string_split_regex({cell}[2:-2], '[;|]')
    WHEN regexp_full_match({cell}, '(?s)\[.*\]|{{.*}}|c?\(([''"].*|[^()]*)\)')
        THEN coalesce(TRY_CAST('[' || ltrim({cell}, 'c')[2:-2] || ']' AS VARCHAR[]), [{cell}])
    ELSE string_split_regex({cell}, {separators}) END"""
QUOTED = "''[^'']*''|\"[^\"]*\""
WHOLE = r"regexp_replace(trim(item), '^(-?[0-9]+)[.]0*$', '\1')"  # 7.0 is 7


def separators_of(table: Table, cell: str, rows: str, otherwise: str = ",") -> str:
    """For items without brackets: ; or | if a ``cell`` in the ``rows`` of a FROM clause has one, or else a comma."""
    for pattern in ("[;|]", ","):
        if table.rows(f"FROM (SELECT {cell} AS cell {rows}) WHERE regexp_matches(cell, $1) LIMIT 1", pattern):
            return pattern
    return otherwise


def list_items(cell: str, kind: str, separators: str) -> str:
    """SQL for the items of the text ``cell``. ``kind`` is its column's type."""
    items = ITEMS.format(cell=cell, separators=literal(separators), quoted=QUOTED)
    return f"list_transform({f'CAST({cell} AS VARCHAR[])' if kind.endswith(']') else items}, lambda item: {WHOLE})"
