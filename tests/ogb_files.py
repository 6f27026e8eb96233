"""A tiny generated graph in the raw layout of ogbn-arxiv or ogbn-products."""

import gzip

import numpy as np

from magna_scale.data.readers.ogb import metadata

NODES = 120


def write_table(path, table):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savetxt(path, table, delimiter=",", fmt="%s")


def edit_text(path, change):
    path.write_bytes(gzip.compress(change(gzip.decompress(path.read_bytes()).decode()).encode()))


def write_ogb(root, name="ogbn-arxiv", seed=0):
    """Write the folder, and return it with the tables by file name."""
    random = np.random.default_rng(seed)
    edges = random.integers(NODES - 5, size=(500, 2))
    edges = np.concatenate([edges, edges[:20], edges[20:40, ::-1], [[7, 7]]])
    labels = random.integers(4, size=NODES)
    features = (3 + 2 * random.normal(size=(NODES, 6)) + 4 * np.eye(6)[labels]).round(3)
    features[:, 5] = 2.5
    split, nodes = f"split/{metadata(name)['split']}", np.split(random.permutation(NODES), [60, 89])
    tables = {
        "raw/edge": edges,
        "raw/node-feat": features,
        "raw/node-label": labels,
        "raw/num-node-list": [NODES],
        "raw/num-edge-list": [len(edges)],
        **{f"{split}/{part}": ids for part, ids in zip(["train", "valid", "test"], nodes, strict=True)},
    }
    folder = root / name.replace("-", "_")
    for file, table in tables.items():
        write_table(folder / f"{file}.csv.gz", table)
    return folder, {file.rpartition("/")[2]: table for file, table in tables.items()}
