"""What a user of scikit-learn would try: a linear model and boosted trees, on inputs made from the graph by hand.

A node has its features, their means over one and two hops, and its degree. In each direction, it has its number of
edges, and the sum, mean and extremes of their features. A graph without features gets 128 singular vectors for them.
"""

from collections.abc import Callable

import numpy as np
import torch
from plain import is_numeric
from scipy import sparse
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.preprocessing import StandardScaler
from sklearn.utils.extmath import randomized_svd
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.utils import scatter, to_undirected

METHODS = "linear", "trees"
STRENGTHS = 0.01, 0.1, 1, 10  # the inverse of the penalty
LEAVES = 8, 31
COMPONENTS = 128  # wider features are reduced to so many for the trees, and before they are averaged


def train(name: str, data: Data, validate: Callable[[Tensor], float]) -> Tensor:
    """Every node's estimates, with the setting that validates best."""
    own, reduced, made = _inputs(data)
    numeric = is_numeric(data)
    if name == "linear":
        x = np.hstack([own, made]) if isinstance(own, np.ndarray) else sparse.hstack([own, made], "csr")
        models = [Ridge(1 / each) if numeric else LogisticRegression(C=each, max_iter=200) for each in STRENGTHS]
    else:
        x = np.hstack([reduced, made])
        kind = HistGradientBoostingRegressor if numeric else HistGradientBoostingClassifier
        options = {"max_features": 0.3, "l2_regularization": 1, "max_bins": 63, "early_stopping": False}
        models = [kind(max_leaf_nodes=each, random_state=torch.initial_seed(), **options) for each in LEAVES]
    return max((_estimates(model, x, data, numeric) for model in models), key=validate)


def _estimates(model, x, data: Data, numeric: bool) -> Tensor:
    train = data.train_mask.numpy().nonzero()[0]
    labels = data.y[train].numpy()
    if labels.ndim == 1:
        model.fit(x[train], labels)
        return torch.tensor(model.predict(x)[:, None] if numeric else model.predict_proba(x))
    columns = np.zeros((x.shape[0], labels.shape[1]))
    for place, column in enumerate(labels.T):
        if np.ptp(column):
            model.fit(x[train], column)
            columns[:, place] = model.predict_proba(x)[:, 1]
    return torch.tensor(columns)


def _inputs(data: Data) -> tuple:
    count = data.num_nodes
    source, target = to_undirected(data.edge_index).numpy()
    adjacency = sparse.csr_array((np.ones(len(source), np.float32), (target, source)), (count, count))
    degrees = adjacency.sum(axis=1).clip(min=1)
    if data.x is None:
        weights = sparse.diags_array(degrees**-0.5)
        own = StandardScaler().fit_transform(
            randomized_svd(weights @ adjacency @ weights, COMPONENTS, random_state=0)[0]
        )
    else:
        own = data.x.to_dense().numpy()
    reduced = own
    if own.shape[1] > COMPONENTS:
        own = sparse.csr_array(own)
        reduced = own @ randomized_svd(own, COMPONENTS, random_state=0)[2].T
    one_hop = adjacency @ reduced / degrees[:, None]
    two_hops = adjacency @ one_hop / degrees[:, None]
    totals = [np.log(degrees)[:, None]]
    for ends in data.edge_index:
        totals.append(np.log1p(np.bincount(ends, minlength=count))[:, None])
        for how in () if data.edge_attr is None else ("sum", "mean", "min", "max"):
            totals.append(scatter(data.edge_attr, ends, dim_size=count, reduce=how).asinh().numpy())
    return (
        own,
        reduced,
        np.hstack([one_hop, two_hops, StandardScaler().fit_transform(np.hstack(totals))], dtype=np.float32),
    )
