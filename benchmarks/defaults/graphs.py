"""The graphs of the benchmark of the defaults, each as a PyG ``Data`` with its three masks.

Their folder holds ``planetoid`` in PyG's layout, and the files that the functions below name.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy.sparse import csr_array
from torch_geometric.data import Data

from magna_scale import GraphDataModule

MASKS = "train_mask", "val_mask", "test_mask"
PLANETOID = {"cora": "Cora", "citeseer": "CiteSeer", "pubmed": "PubMed"}
TITLES = {
    "facebook": "Facebook",
    "photo": "Amazon Photo",
    "tolokers": "Tolokers, ROC-AUC",
    **PLANETOID,
    **{f"{name}-60": f"{title}, 60/20/20" for name, title in PLANETOID.items()},
    "wordnet": "WordNet without text",
    "arxiv": "arxiv stand-in",
}


def load(name: str, folder: Path, arxiv: Path, store_dir: Path) -> Data:
    if name in READERS:
        return READERS[name](folder)
    dataset, root = ("ogbn-arxiv", arxiv) if name == "arxiv" else (name.removesuffix("-60"), folder / "planetoid")
    module = GraphDataModule(dataset, root=root, store_dir=store_dir)
    data = module.to_data()
    return split(
        data, None if name.endswith("-60") else [module.graph.split(each) for each in ("train", "valid", "test")]
    )


def split(data: Data, parts: list | None = None) -> Data:
    """Without ``parts``, 60/20/20 at random."""
    count = len(data.y)
    parts = parts or np.split(np.random.default_rng(0).permutation(count), [count * 3 // 5, count * 4 // 5])
    for mask, nodes in zip(MASKS, parts, strict=True):
        data[mask] = torch.zeros(count, dtype=torch.bool).index_fill(0, torch.tensor(nodes).long(), True)
    data.num_nodes = count
    return data


def graph(x: np.ndarray | None, labels: np.ndarray, edges: np.ndarray) -> Data:
    x = None if x is None else torch.tensor(x, dtype=torch.float32)
    return Data(x, torch.tensor(edges).long().T.contiguous(), y=torch.tensor(pd.factorize(labels, sort=True)[0]))


def facebook(folder: Path) -> Data:
    pages, edges = (pd.read_csv(folder / f"facebook/facebook_{name}.csv") for name in ("target", "edges"))
    tokens = json.loads((folder / "facebook/facebook.json").read_text())
    x = np.zeros((len(pages), max(map(max, tokens.values())) + 1), np.float32)
    for page, own in tokens.items():
        x[int(page), own] = 1
    return split(graph(x, pages.sort_values("id").page_type.to_numpy(), edges.to_numpy()))


def photo(folder: Path) -> Data:
    arrays, parts = (np.load(folder / f"amazon_photo/{name}.npz") for name in ("amazon_photo", "split"))
    x, edges = (
        csr_array((arrays[f"{n}_data"], arrays[f"{n}_indices"], arrays[f"{n}_indptr"]), tuple(arrays[f"{n}_shape"]))
        for n in ("attr", "adj")
    )
    data = graph(x.toarray() > 0, arrays["labels"], np.stack(edges.nonzero(), 1))
    return split(data, [parts[name] for name in ("train", "valid", "test")])


def tolokers(folder: Path) -> Data:
    arrays = np.load(folder / "tolokers/tolokers.npz")
    data = graph(arrays["node_features"], arrays["node_labels"], arrays["edges"])
    return split(data, [arrays[f"{name}_masks"][0].nonzero()[0] for name in ("train", "val", "test")])


def wordnet(folder: Path) -> Data:
    """Without its text, and so without features."""
    nodes, edges = (pd.read_csv(folder / f"wordnet/{name}.csv.gz", na_filter=False) for name in ("nodes", "edges"))
    numbers = pd.Index(nodes.id).get_indexer
    data = graph(None, nodes.label.to_numpy(), np.stack([numbers(edges.src), numbers(edges.dst)], 1))
    data.edge_type = torch.tensor(pd.factorize(edges.type, sort=True)[0])
    return split(data)


READERS = {each.__name__: each for each in (facebook, photo, tolokers, wordnet)}
