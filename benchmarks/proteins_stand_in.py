"""Writes DIR/ogbn_proteins, a generated graph of the official size in OGB's layout, to measure time and memory on.

    python benchmarks/proteins_stand_in.py DIR

Nodes lie in groups of 1,000 that tend to share labels. Half of the edges stay in a group, and score higher on the first
of their features.
"""

import gzip
import sys
from collections.abc import Iterable
from pathlib import Path

import numpy as np

NODES, EDGES, FEATURES, LABELS, GROUP = 132_534, 39_561_252, 8, 112, 1000
SPLIT_ENDS = 86_619, 107_855


def write(path: Path, blocks: Iterable[np.ndarray], digits: int, prefix: bytes = b"") -> None:
    """Each whole number with as many digits, which NumPy can spell many times faster than savetxt does."""
    cells = np.array([b"%s%0*d," % (prefix, digits, number) for number in range(10**digits)])
    path.parent.mkdir(parents=True, exist_ok=True)
    with gzip.open(path, "wb", compresslevel=1) as file:
        for block in blocks:
            text = cells[block.reshape(len(block), -1)].view(np.uint8)
            text[:, -1] = ord("\n")
            file.write(text.data)


def main(root: str) -> None:
    folder, random = Path(root, "ogbn_proteins"), np.random.default_rng(0)
    folder.mkdir(parents=True)
    (folder / "STAND-IN.txt").write_text("Generated: a score here is no OGB result.\n")
    names = random.permutation(NODES)
    sources, inside = random.integers(NODES, size=EDGES), random.random(EDGES) < 0.5
    targets = np.where(
        inside, sources // GROUP * GROUP + random.integers(GROUP, size=EDGES), random.permutation(sources)
    )
    write(folder / "raw/edge.csv.gz", np.array_split(names[np.stack([sources, targets % NODES], 1)], 100), 6)

    def features(inside: np.ndarray) -> np.ndarray:
        values = np.where(random.random((len(inside), FEATURES)) < 0.2, random.integers(500, size=(len(inside), 1)), 1)
        values[:, 0] += 400 * inside
        return values

    write(folder / "raw/edge-feat.csv.gz", map(features, np.array_split(inside, 100)), 3, b"0.")
    chances = random.beta(0.3, 2, (NODES // GROUP + 1, LABELS))[names.argsort() // GROUP]
    write(folder / "raw/node-label.csv.gz", [(random.random(chances.shape) < chances).astype(int)], 1)
    for name, count in [("node", NODES), ("edge", EDGES)]:
        np.savetxt(folder / f"raw/num-{name}-list.csv.gz", [count], "%d")
    for name, nodes in zip(["train", "valid", "test"], np.split(np.arange(NODES), SPLIT_ENDS), strict=True):
        write(folder / f"split/species/{name}.csv.gz", [nodes], 6)


if __name__ == "__main__":
    main(sys.argv[1]) if len(sys.argv) == 2 else print(__doc__)
