"""Small graphs as tables."""

import csv
from pathlib import Path

import numpy as np

from magna_scale import GraphDataModule, Tables

NODES = """id,label,split,age,score
007,cat,train,1,0.5
7,dog,train,2,-1.25
é北,cat,val,3,1000
"a,""b",dog,test,4,0
x,,,5,2
"""
EDGES = """source,target,type
007,7,likes
007,7,hates
7,é北,likes
x,"a,""b",likes
"""


def write(folder="graph", **tables):
    """``nodes`` and ``edges`` are text or bytes. Another keyword, such as ``nodes_tsv``, is another file name."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    given = {name.partition("_")[0] for name in tables}
    for name, text in ({k: v for k, v in {"nodes": NODES, "edges": EDGES}.items() if k not in given} | tables).items():
        path = folder / (name.replace("_", ".") if "_" in name else f"{name}.csv")
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return str(folder)


def read(folder="graph", **options):
    return GraphDataModule(str(folder), tables=Tables(**options)).graph.store


def warnings_of(store):
    return "\n".join(store.warnings)


def write_rows(path, rows):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


def learnable(count=400, classes=("ham", "spam"), rare=0.3):
    """Rows of nodes and of edges. The features, on very different scales, and the edges both tell the class."""
    random = np.random.default_rng(0)
    labels = np.where(random.random(count) < rare, len(classes) - 1, random.integers(len(classes) - 1, size=count))
    nodes = [
        {
            "id": f"n{node}",
            "label": classes[label],
            "size": round(1000 * (label + random.normal()), 2),
            "rate": round(random.normal() / 100, 5),
            "colour": ["red", "green", "blue"][node % 3],
        }
        for node, label in enumerate(labels)
    ]
    edges = [
        {"source": f"n{node}", "target": f"n{other}", "type": ["knows", "pays"][other % 2]}
        for node, label in enumerate(labels)
        for other in random.choice((labels == label).nonzero()[0], 3)
    ]
    return nodes, edges


def scaled(data):
    """The whole graph of a GraphDataModule, as a network's first layer gets it."""
    whole, scaler = data.to_data(), data.graph.scaler
    whole.x = scaler.nodes(whole.x)
    if whole.edge_attr is not None:
        whole.edge_attr = scaler.edges(whole.edge_attr)
    return whole


def kinds_of(store):
    return {each["name"]: each["kind"] for each in store.schema["features"] + store.schema["sparse"]}
