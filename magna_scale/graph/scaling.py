"""From a fitted encoding to the scaler that its network gets."""

from typing import Any

import numpy as np
import torch

from magna_scale.graph.encoding import Encoding
from magna_scale.graph.positions import vectors_of
from magna_scale.graph.schema import Feature, edge_features
from magna_scale.nn.derived import EdgeCounts
from magna_scale.nn.scaling import Scaler
from magna_scale.ops.interpolation import KNOTS


def scaler_for(encoding: Encoding) -> Scaler | None:
    """None if the encoding changes no feature."""
    if not encoding.scales and encoding.sparse_columns is None and not encoding.num_derived:
        return None
    schema = encoding.schema
    added = len(encoding.node_types) + encoding.label_input * encoding.task.width + encoding.num_derived
    arrays: dict[str, Any] = {
        "added": added,
        "power": np.float64(encoding.feature_power),
        "normalize": encoding.normalize_rows,
    }
    sparse = np.arange(0)
    if encoding.sparse_widths:
        sparse = (
            np.arange(sum(encoding.sparse_widths))
            if encoding.sparse_columns is None
            else np.array(encoding.sparse_columns)
        )
    if encoding.sparse_columns is not None:
        width = encoding.num_features or 0
        dense = width - sum(encoding.sparse_widths)
        arrays["full_width"] = width + added
        arrays["kept"] = np.concatenate([np.arange(dense), dense + sparse, width + np.arange(added)])
    if encoding.scaling is not None:
        mean, std = encoding.scaling
        sparse_std = np.array(encoding.sparse_scaling)[np.cumsum(encoding.sparse_widths).searchsorted(sparse, "right")]
        scaling = np.pad(mean, (0, len(sparse))), np.concatenate([std, sparse_std])
        plain = [{"standardized": not each, "width": 1, "curves": [each] if each else []} for each in encoding.curves]
        arrays |= _by_column(*scaling, schema["features"] if schema else plain, encoding.has_offsets)
        arrays["dense"] = len(mean)
        if encoding.node_types:
            widths = [each["num_dense"] for each in encoding.node_types]
            arrays["column_type"] = np.arange(len(widths)).repeat(widths)
    if encoding.edge_scaling is not None:
        mean, std = encoding.edge_scaling
        edges = _by_column(mean, std, edge_features(schema) if schema else [], encoding.has_edge_offsets)
        arrays |= {f"edge_{name}": array for name, array in edges.items()}
    if encoding.num_derived:
        arrays["derived"] = encoding.num_derived
        arrays["width"] = (encoding.num_features or 0) - sum(encoding.sparse_widths) + len(sparse) + added
    if encoding.direction_as_relation:
        arrays["directed"] = True
    if encoding.counting is not None:
        arrays |= {f"counts_{name}": array for name, array in EdgeCounts(encoding.counting).state.items()}
    if encoding.node_positions is not None:
        arrays["positions"] = vectors_of(encoding.node_positions)
        arrays["positions_edges"] = encoding.node_positions["edges"]
    with torch.inference_mode(False):
        return Scaler({name: torch.tensor(array) for name, array in arrays.items()})


def _by_column(mean: Any, std: Any, features: list[Feature], exact: bool) -> dict[str, np.ndarray]:
    """A table's columns say themselves whether they are standardised, or go through a curve."""
    dtype = np.float64 if exact else np.float32
    arrays = {"mean": np.array(mean, dtype), "std": np.array(std, dtype)}
    curve = np.full(len(mean), -1)
    curves: list[np.ndarray] = []
    start = 0
    for feature in features:
        if not feature["standardized"]:
            arrays["mean"][start : start + feature["width"]] = 0
            arrays["std"][start : start + feature["width"]] = 1
        for place, points in enumerate(feature["curves"], start):
            curve[place] = len(curves)
            curves.append(np.pad(points, [(0, 0), (0, KNOTS - len(points[0]))], "edge"))
        start += feature["width"]
    if curves:
        knots, levels = np.stack(curves, axis=1)
        arrays |= {"curve": curve, "knots": knots.astype(dtype), "levels": levels.astype(np.float32)}
    return arrays
