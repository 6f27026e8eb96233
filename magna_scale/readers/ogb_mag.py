"""ogbn-mag, whose raw files hold four types of node. Only its papers have features and labels."""

from pathlib import Path

import numpy as np

from magna_scale.errors import InputError
from magna_scale.graph.node_types import EdgeSet, NodeSet, joined
from magna_scale.graph.scratch import Scratch
from magna_scale.graph.source import SPLITS, RawGraph, check_range
from magna_scale.readers.ogb import OGBSource

TYPES = "paper", "author", "field_of_study", "institution"
RELATIONS = [
    ("author", "affiliated_with", "institution"),
    ("author", "writes", "paper"),
    ("paper", "cites", "paper"),
    ("paper", "has_topic", "field_of_study"),
]


class MagSource(OGBSource):
    def __init__(self, name: str, root: Path, features: bool = True) -> None:
        super().__init__(name, root, features)
        raw = self.folder / "raw"
        split = self.folder / "split" / self.facts["split"] / "paper"
        self.files = {"num_nodes": raw / "num-node-dict.csv.gz", "labels": raw / "node-label/paper/node-label.csv.gz"}
        self.files |= {name: split / f"{name}.csv.gz" for name in SPLITS}
        for triple in RELATIONS:
            folder = raw / "relations" / "___".join(triple)
            self.files |= {triple[1]: folder / "edge.csv.gz", f"num_{triple[1]}": folder / "num-edge-list.csv.gz"}
        if features:
            self.files["features"] = raw / "node-feat/paper/node-feat.csv.gz"

    def read(self, scratch: Scratch) -> RawGraph:
        def table(part: str, rows: int | None, columns: int) -> np.ndarray:
            return scratch.concatenate(self._table(part, rows, columns, scratch), np.int64, (columns,))

        counts = self._counts(scratch)
        origin = {part: str(file) for part, file in self.files.items()}
        nodes = {name: NodeSet(np.empty((counts[name], 0), np.float32)) for name in TYPES}
        if "features" in self.files:
            nodes["paper"] = NodeSet(self._matrix("features", counts["paper"], scratch))
        papers = RawGraph(
            features=nodes["paper"].dense,
            labels=table("labels", counts["paper"], 1)[:, 0],
            edges=np.empty((0, 2), np.int32),
            splits={split: table(split, None, 1)[:, 0] for split in SPLITS},
            num_classes=int(self.facts["num classes"]),
            directed=True,
            origin=origin,
            stand_in=self.marker.exists(),
        )
        edges = []
        for source, relation, target in RELATIONS:
            pairs = table(relation, table(f"num_{relation}", 1, 1).item(), 2)
            for ends, name in zip(pairs.T, (source, target), strict=True):
                check_range(papers, relation, name, ends, counts[name])
            edges.append(EdgeSet(source, target, pairs, [f"{source}__{relation}__{target}"]))
        return joined(papers, nodes, edges, scratch)

    def _counts(self, scratch: Scratch) -> dict[str, int]:
        names, numbers = np.concatenate([*self._table("num_nodes", 2, len(TYPES), scratch, object)])
        if {*names} != {*TYPES} or not all(map(str.isdecimal, numbers)):
            raise InputError(f"{self.files['num_nodes']} does not count the types {', '.join(TYPES)}. {self._remedy()}")
        return dict(zip(names, map(int, numbers), strict=True))
