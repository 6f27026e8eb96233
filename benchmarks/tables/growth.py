"""How the time of a conversion, and its store, grow with the rows, the columns and the node types of generated tables.

    python benchmarks/tables/growth.py SCRATCH

Each type has a CSV table with text ids, and five edges a row. Its columns are numbers, categories and dates in turn.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from magna_scale import GraphDataModule, Tables

SIZES = [(20_000, 30, 1), (200_000, 30, 1), (20_000, 300, 1), (5_000, 30, 5), (5_000, 30, 50)]


def write_tables(folder: Path, rows: int, columns: int, types: int) -> Tables:
    random = np.random.default_rng(0)
    ids = np.char.add("n", np.arange(rows).astype(str))
    kinds = [
        lambda: random.normal(size=rows).round(3),
        lambda: random.choice(["red", "green", "blue"], rows),
        lambda: np.datetime64("2020-01-01") + random.integers(1500, size=rows),
    ]
    for number in range(types):
        nodes = {"id": ids} | {f"c{column}": kinds[column % 3]() for column in range(columns)}
        nodes |= {} if number else {"label": random.choice(["a", "b"], rows)}
        pd.DataFrame(nodes).to_csv(folder / f"t{number}.csv", index=False)
        edges = {end: random.choice(ids, 5 * rows) for end in ("source", "target")}
        pd.DataFrame(edges).to_csv(folder / f"e{number}.csv", index=False)
    return Tables(
        label_type="t0",
        node_types={f"t{number}": {} for number in range(types)},
        edge_types={f"e{number}": {"source_type": "t0", "target_type": f"t{number}"} for number in range(types)},
    )


def main(scratch: str) -> None:
    for size in [(100, 3, 1), *SIZES]:  # the first pays for the imports
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            tables = write_tables(Path(folder), *size)
            start = time.perf_counter()
            store = GraphDataModule(folder, tables=tables, store_dir=f"{folder}/stores").graph.store
            seconds = time.perf_counter() - start
            print("{:,} rows, {} columns, {} types:".format(*size), f"{seconds:.1f} s, {store.num_bytes / 1e6:.0f} MB")


if __name__ == "__main__":
    main(sys.argv[1]) if len(sys.argv) == 2 else print(__doc__)
