"""Free text as TF-IDF over hashed terms. Only the terms of the training nodes count."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from magna_scale.graph.schema import Feature

if TYPE_CHECKING:
    from scipy.sparse import csr_array

BUCKETS = 2**24  # so many that few terms share one. Only those in use become features
UNSPACED = r"\u3040-\u30ff\u3400-\u9fff"  # in Chinese and Japanese, each character counts as a word
VOWEL_SIGNS = (
    r"\u0900-\u0963\u0966-\u0eff"  # with the letters of the South Asian scripts, as Python's \w leaves them out
)
WORD = rf"[{UNSPACED}]|(?:[^\W_{UNSPACED}]|[{VOWEL_SIGNS}])+"
MOST_TERMS = 100_000  # the commonest


def term_counts(blocks: Iterable[np.ndarray]) -> "csr_array":
    from scipy.sparse import csr_array, vstack
    from sklearn.feature_extraction.text import HashingVectorizer

    options = {"n_features": BUCKETS, "alternate_sign": False, "norm": None, "dtype": np.float32}
    words = HashingVectorizer(token_pattern=WORD, strip_accents="unicode", **options)
    return csr_array(vstack([words.transform(texts) for texts in blocks], format="csr"))


def learn_terms(counts: "csr_array", feature: Feature) -> None:
    """From the training nodes' ``counts``."""
    from sklearn.feature_extraction.text import TfidfTransformer

    buckets, documents = np.unique(counts.indices, return_counts=True)
    feature["buckets"] = np.sort(buckets[np.argsort(-documents, kind="stable")[:MOST_TERMS]]).tolist()
    feature["width"] = len(feature["buckets"])
    if feature["width"]:
        idf = TfidfTransformer().fit(counts[:, feature["buckets"]]).idf_
        feature["idf"] = idf.astype(np.float64).round(4).tolist()


def tf_idf(counts: "csr_array", feature: Feature) -> "csr_array":
    from scipy.sparse import csr_array
    from sklearn.feature_extraction.text import TfidfTransformer

    weighting = TfidfTransformer(sublinear_tf=True)
    weighting.idf_ = np.array(feature["idf"], np.float32)
    return csr_array(weighting.transform(counts[:, feature["buckets"]]))
