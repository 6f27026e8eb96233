"""The jobs of the benchmark of the defaults: a graph, the keys that name its data and task, and a score.

Their folder holds ``planetoid`` in PyG's layout, and the files that the functions below name.
"""

import json
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy.sparse import csr_array
from torch_geometric.data import Data

from magna_scale import GraphDataModule

MASKS = "train_mask", "val_mask", "test_mask"
PLANETOID = {"cora": "Cora", "citeseer": "CiteSeer", "pubmed": "PubMed"}
TITLES = {
    "bank": "Bank (generated), average precision",
    "blogcatalog": "BlogCatalog, mean average precision",
    "imdb": "IMDB, mean average precision",
    "minesweeper": "Minesweeper (generated), ROC-AUC",
    "chameleon_filtered": "Chameleon, filtered",
    "chameleon": "Chameleon's log traffic, R²",
    "tolokers": "Tolokers, ROC-AUC",
    "facebook": "Facebook",
    "photo": "Amazon Photo",
    **PLANETOID,
    **{f"{name}-60": f"{title}, 60/20/20" for name, title in PLANETOID.items()},
    "wordnet": "WordNet without text",
    "arxiv": "arxiv stand-in",
}
SPLITS = {"chameleon_filtered": 10}  # a job with several has one for each seed


class Job(NamedTuple):
    graph: Data | Path | dict[str, pd.DataFrame]
    metric: str = "accuracy"
    keys: dict[str, object] | None = None


def load(name: str, folder: Path, arxiv: Path | None, store_dir: Path, seed: int = 0) -> Job:
    if name in SPLITS:
        return heterophilous(name, "accuracy", folder, seed)
    if name in READERS:
        return READERS[name](folder)
    dataset, root = ("ogbn-arxiv", arxiv) if name == "arxiv" else (name.removesuffix("-60"), folder / "planetoid")
    module = GraphDataModule(dataset, root=root, store_dir=store_dir)
    parts = None if name.endswith("-60") else [module.graph.split(each) for each in ("train", "valid", "test")]
    return Job(split(module.to_data(), parts))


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


def bag_of_tokens(path: Path) -> np.ndarray:
    tokens = json.loads(path.read_text())
    x = np.zeros((len(tokens), max(max(own, default=0) for own in tokens.values()) + 1), np.float32)
    for page, own in tokens.items():
        x[int(page), own] = 1
    return x


def bank(folder: Path) -> Job:
    keys = {"data.tables.label_column": "is_fraud", "data.tables.split_by_date": "opened"}
    return Job(folder / "bank", "average_precision", keys)


def blogcatalog(folder: Path) -> Job:
    return Job(folder / "blogcatalog", "average_precision", {"data.task": "multilabel"})


def imdb(folder: Path) -> Job:
    """Films with all their columns, and an edge to their director and to each of three actors."""
    films = pd.read_csv(folder / "imdb/movie_metadata.csv.gz").drop_duplicates("movie_imdb_link")
    films = films.rename(columns={"movie_imdb_link": "id"})
    roles = {"director_name": "director", "actor_1_name": "actor", "actor_2_name": "actor", "actor_3_name": "actor"}
    credits = films.melt("id", list(roles), "type", "target").dropna().rename(columns={"id": "source"})
    keys = {
        "data.task": "multilabel",
        "data.tables.label_column": "genres",
        "data.tables.label_type": "film",
        "data.tables.node_types": {"film": None, "person": None},
        "data.tables.edge_types": {"credit": {"source_type": "film", "target_type": "person"}},
    }
    tables = {"film": films.drop(columns=list(roles)), "credit": credits.replace({"type": roles})}
    return Job(tables, "average_precision", keys)


def heterophilous(name: str, metric: str, folder: Path, number: int = 0) -> Job:
    arrays = np.load(folder / name / f"{name}.npz")
    data = graph(arrays["node_features"], arrays["node_labels"], arrays["edges"])
    return Job(split(data, [arrays[f"{each}_masks"][number].nonzero()[0] for each in ("train", "val", "test")]), metric)


def chameleon(folder: Path) -> Job:
    pages, edges = (pd.read_csv(folder / f"chameleon/chameleon_{name}.csv") for name in ("target", "edges"))
    data = graph(bag_of_tokens(folder / "chameleon/chameleon.json"), pages.id.to_numpy(), edges.to_numpy())
    data.y = torch.tensor(np.log(pages.sort_values("id").target.to_numpy())).float()
    return Job(split(data), "r2", {"data.task": "regression"})


def facebook(folder: Path) -> Job:
    pages, edges = (pd.read_csv(folder / f"facebook/facebook_{name}.csv") for name in ("target", "edges"))
    x = bag_of_tokens(folder / "facebook/facebook.json")
    return Job(split(graph(x, pages.sort_values("id").page_type.to_numpy(), edges.to_numpy())))


def photo(folder: Path) -> Job:
    arrays, parts = (np.load(folder / f"amazon_photo/{name}.npz") for name in ("amazon_photo", "split"))
    x, edges = (
        csr_array((arrays[f"{n}_data"], arrays[f"{n}_indices"], arrays[f"{n}_indptr"]), tuple(arrays[f"{n}_shape"]))
        for n in ("attr", "adj")
    )
    data = graph(x.toarray() > 0, arrays["labels"], np.stack(edges.nonzero(), 1))
    return Job(split(data, [parts[name] for name in ("train", "valid", "test")]))


def wordnet(folder: Path) -> Job:
    """Without its text, and so without features."""
    nodes, edges = (pd.read_csv(folder / f"wordnet/{name}.csv.gz", na_filter=False) for name in ("nodes", "edges"))
    numbers = pd.Index(nodes.id).get_indexer
    data = graph(None, nodes.label.to_numpy(), np.stack([numbers(edges.src), numbers(edges.dst)], 1))
    data.edge_type = torch.tensor(pd.factorize(edges.type, sort=True)[0])
    return Job(split(data))


READERS = {each.__name__: each for each in (bank, blogcatalog, imdb, chameleon, facebook, photo, wordnet)}
READERS |= {name: partial(heterophilous, name, "roc_auc") for name in ("minesweeper", "tolokers")}
