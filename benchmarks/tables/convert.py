"""The time and memory in which generated CSV tables with text ids become a store.

    python benchmarks/tables/convert.py SCRATCH LIMIT_GB MILLIONS_OF_EDGES...

There is a node for each 25 edges, with an id of 21 characters, a label and 16 features. Edges join random nodes.
../large.py explains the limit.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import duckdb


def write_tables(folder: Path, edges: int) -> None:
    nodes = edges // 25
    features = ", ".join(f"hash(range, {column}) % 10000 / 1000 AS x{column}" for column in range(16))
    with duckdb.connect() as connection:
        connection.execute(
            "SET enable_progress_bar = false; CREATE MACRO name(n) AS printf('user-%016x', hash(n::BIGINT))"
        )
        query = f"SELECT name(range) AS id, 'class ' || range % 10 AS label, {features} FROM range({nodes})"
        connection.sql(query).write_csv(str(folder / "nodes.csv"))
        ends = ", ".join(f"name(hash(range, '{end}') % {nodes}) AS {end}" for end in ("source", "target"))
        connection.sql(f"SELECT {ends} FROM range({edges})").write_csv(str(folder / "edges.csv"))


def main(scratch: str, limit: str, *sizes: str) -> None:
    for millions in map(float, sizes):
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            write_tables(Path(folder), int(millions * 1e6))
            size = sum(file.stat().st_size for file in Path(folder).iterdir())
            print(f"{millions:g} million edges, {size / 1e9:.2f} GB", flush=True)
            flags = f"--data.dataset={folder}", f"--data.store_dir={folder}/stores"
            subprocess.run(
                [sys.executable, Path(__file__).parent.parent / "large.py", limit, "prepare", *flags], check=True
            )


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) > 3 else print(__doc__)
