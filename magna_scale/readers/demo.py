"""A generated graph on which several hops beat one.

Edges mostly join nodes of one class, but a node has few of them and its features are mostly noise. Its
neighbors are too small a sample to tell its class; the nodes within several hops are not.
"""

import numpy as np

from magna_scale.graph.scratch import Scratch
from magna_scale.graph.source import SPLITS, RawGraph

NODES = 6000
CLASSES = 5
FEATURES = 16
CITATIONS = 3  # edges out of each node
HOMOPHILY = 0.92
SIGNAL = 0.7  # length of a class's centre, against unit noise in each feature


class DemoSource:
    name = "demo"

    def download(self) -> None:
        """There is nothing to fetch."""

    def signature(self) -> list[object]:
        return [NODES, CLASSES, FEATURES, CITATIONS, HOMOPHILY, SIGNAL]

    def read(self, scratch: Scratch) -> RawGraph:
        random = np.random.RandomState(0)  # unlike Generator's, its stream is the same in every NumPy
        labels = np.arange(NODES) % CLASSES
        source = np.repeat(np.arange(NODES), CITATIONS)
        target = random.randint(NODES, size=len(source))
        same_class = target - labels[target] + labels[source]
        target = np.where(random.rand(len(source)) < HOMOPHILY, same_class, target)
        features = random.randn(NODES, FEATURES) + SIGNAL * np.eye(CLASSES, FEATURES)[labels]
        nodes = np.split(random.permutation(NODES), [NODES // 2, NODES * 3 // 4])
        return RawGraph(
            features=features.round(4).astype(np.float32),
            labels=labels,
            edges=np.stack([source, target], axis=1),
            splits=dict(zip(SPLITS, nodes, strict=True)),
            num_classes=CLASSES,
            directed=True,
            origin=dict.fromkeys(["features", "labels", "edges", *SPLITS], self.name),
        )
