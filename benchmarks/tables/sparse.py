"""How time and memory grow with the rows and with the vocabulary of sparse features. It needs Linux.

    python benchmarks/tables/sparse.py SCRATCH ROWS:VOCABULARY...

Each generated node has 20 words of text, 10 tags, a category and 5 edges, all drawn evenly.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import duckdb


def write_tables(folder: Path, rows: int, vocabulary: int) -> None:
    def words(count: int, salt: str, separator: str) -> str:
        drawn = f"list_transform(range({count}), lambda k: 'w' || hash(n * 64 + k, '{salt}') % {vocabulary})"
        return f"array_to_string({drawn}, '{separator}')"

    cells = f"{words(20, 'text', ' ')} AS text, {words(10, 'tags', ';')} AS tags, {words(1, 'kind', '')} AS kind"
    duckdb.sql(f"SELECT n AS id, n % 4 AS label, {cells} FROM range({rows}) t(n)").write_csv(f"{folder}/nodes.csv")
    edges = f"SELECT n // 5 AS source, hash(n) % {rows} AS target FROM range({5 * rows}) t(n)"
    duckdb.sql(edges).write_csv(f"{folder}/edges.csv")


def main(scratch: str, *sizes: str) -> None:
    for size in sizes:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            write_tables(Path(folder), *map(int, size.split(":")))
            flags = [f"--data.dataset={folder}", f"--data.store_dir={folder}/stores"]
            flags += [
                f"--data.tables.{key}_columns=[{name}]"
                for key, name in [("text", "text"), ("token", "tags"), ("category", "kind")]
            ]
            training = [
                "--trainer.max_epochs=1",
                "--data.sampler=NeighborSampler",
                "--data.sampler.batch_size=1024",
                f"--trainer.default_root_dir={folder}/run",
                "--trainer.enable_progress_bar=false",
            ]
            for command in (["prepare", *flags], ["fit", *flags, *training]):
                large = [sys.executable, Path(__file__).parent.parent / "large.py", "20"]
                print(size, subprocess.check_output([*large, *command], text=True).splitlines()[-1], flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) > 2 else print(__doc__)
