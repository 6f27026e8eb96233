"""A split that depends on each node's id alone, so that no node changes sides when the graph grows."""

import hashlib
from collections.abc import Iterable

import numpy as np


def hashed_split(ids: Iterable[object], seed: int, valid_share: float, test_share: float) -> np.ndarray:
    """Each id's place in ``SPLITS``. See docs/reference/formats.md."""
    digests = b"".join(hashlib.sha256(f"{seed}:{name}".encode()).digest()[:4] for name in ids)
    draws = np.frombuffer(digests, ">u4") / 2**32
    return np.select([draws < test_share, draws < test_share + valid_share], [2, 1], 0)


def validating_on_train(ids: Iterable[object], seed: int, valid_share: float, test_share: float) -> np.ndarray:
    """The place in ``SPLITS`` of each training node of a split that has no validation nodes."""
    return hashed_split(ids, seed, valid_share / (1 - test_share), 0)
