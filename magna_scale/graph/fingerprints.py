"""The hashes by which a store is told from others, and from a damaged copy."""

import hashlib
import json

import numpy as np

from magna_scale.graph.schema import Schema
from magna_scale.graph.scratch import Scratch
from magna_scale.progress import progress_bar

# The statistics follow from the other arrays, but their last bit may depend on the machine. Ids change no weight,
# and nor does which unlabelled nodes are the latest.
STATISTICS = "feature_mean", "feature_std", "edge_mean", "edge_std", "sparse_scale"
NOT_FINGERPRINTED = (*STATISTICS, "ids", "id_text", "id_starts", "latest")


def layout_of(array: np.ndarray) -> dict[str, object]:
    return {"dtype": array.dtype.str, "shape": list(array.shape)}


def fingerprint_of(arrays: dict[str, np.ndarray], num_classes: int) -> str:
    return _digest(str(num_classes), {name: arrays[name] for name in arrays.keys() - NOT_FINGERPRINTED})


def checksum_of(arrays: dict[str, np.ndarray], schema: Schema | None) -> str:
    """Of what the fingerprint leaves out."""
    return _digest(json.dumps(schema), {name: arrays[name] for name in arrays.keys() & NOT_FINGERPRINTED})


def _digest(prefix: str, arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(prefix.encode())
    with progress_bar("Hashing the store", sum(array.nbytes for array in arrays.values()), "B") as bar:
        for name in sorted(arrays):
            digest.update(json.dumps([name, layout_of(arrays[name])]).encode())
            for block in Scratch().split(arrays[name]):
                digest.update(block.data)
                bar.update(block.nbytes)
    return digest.hexdigest()[:32]
