"""Free text, as TF-IDF over hashed terms or as the embeddings of a sentence-transformers model."""

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch
from scipy.sparse import csr_array

from magna_scale.columns.cells import Cells, FitRows
from magna_scale.columns.column import Column
from magna_scale.errors import InputError
from magna_scale.files import atomic, writing
from magna_scale.progress import progress_bar

BUCKETS = 2**24  # so many that few terms share one. Only those in use become features
MOST_TERMS = 100_000  # the commonest
IDEOGRAPHS = "\u3040-\u30ff\u3400-\u9fff"  # in Chinese and Japanese, each character counts as a word
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"  # Thai, Lao, Burmese and Khmer
SOUTH_ASIAN = "\u0900-\u0963\u0966-\u0eff"  # Python's \w leaves their vowel signs out
WORD = rf"[{IDEOGRAPHS}]|(?:[^\W_{IDEOGRAPHS}]|[{SOUTH_ASIAN}])+"
ENCODED_ROWS = 2048  # in a file
ENCODED_FOLDER = "encoded-text"  # in data.store_dir


@dataclass(kw_only=True)
class Text(Column):
    """Only the terms of the training rows count."""

    buckets: list[int]
    idf: list[float]
    trigrams: bool = True  # whether a script without spaces is cut into runs of three characters

    kind = "text"

    @classmethod
    def fit(cls, cells: Cells, rows: FitRows) -> Self:
        documents = np.zeros(BUCKETS, np.int32)
        for texts in cells.texts(rows.train):
            np.add.at(documents, _term_counts(texts, trigrams=True).indices, np.int32(1))
        used = np.flatnonzero(documents)
        buckets = np.sort(
            used[np.argsort(-documents[used], kind="stable")[: cells.conventions.most_names or MOST_TERMS]]
        )
        idf = 1 + np.log((1 + rows.train.true_count) / (1 + documents[buckets]))
        return cls(
            name=cells.name, width=len(buckets), sparse=True, buckets=buckets.tolist(), idf=idf.round(4).tolist()
        )

    def transform(self, cells: Cells) -> Iterator[csr_array]:
        from sklearn.feature_extraction.text import TfidfTransformer  # a slow import

        weighting = TfidfTransformer(sublinear_tf=True)
        weighting.idf_ = np.array(self.idf, np.float32)
        for texts in cells.texts():
            counts = _term_counts(texts, self.trigrams)[:, self.buckets]
            yield csr_array(weighting.transform(counts)) if len(texts) else counts

    def describe(self) -> str:
        return f"text, {self.width:,} terms"


@dataclass(kw_only=True)
class Embedding(Column):
    """The model runs on a GPU if there is one. Each block of rows is kept once it is encoded."""

    encoder: str
    encoder_digest: str  # of its weights

    kind = "embedding"

    @classmethod
    def fit(cls, cells: Cells, rows: FitRows) -> Self:
        name = _absolute(cells.conventions.text_encoder)
        model, digest = _load_model(name)
        width = model.encode([""], show_progress_bar=False).shape[1]
        return cls(name=cells.name, width=width, standardized=True, encoder=name, encoder_digest=digest)

    def transform(self, cells: Cells) -> Iterator[np.ndarray]:
        name = _absolute(cells.conventions.text_encoder)
        name = name if Path(name).is_dir() else self.encoder  # a folder may have moved since training
        model, digest = _load_model(name)
        if digest != self.encoder_digest:
            raise InputError(
                f"{name} has other weights than the model that encoded the training text. "
                "Set data.tables.text_encoder to a folder with that model."
            )
        with progress_bar(f"Encoding {self.name}", len(cells), " rows") as bar:
            for texts in cells.texts():
                rows = np.empty((len(texts), self.width), np.float32)
                for start in range(0, len(texts), ENCODED_ROWS):
                    some = texts.slice(start, ENCODED_ROWS).fill_null("").to_pylist()
                    rows[start : start + len(some)] = self._encoded(model, some, cells.conventions.store_dir)
                    bar.update(len(some))
                yield rows

    def describe(self) -> str:
        return f"text, as {self.width:,} numbers from {self.encoder}"

    def _encoded(self, model: Any, texts: list[str], store_dir: Path | None) -> np.ndarray:
        if store_dir is None:
            return model.encode(texts, batch_size=64, show_progress_bar=False)
        key = hashlib.sha256(json.dumps(texts).encode()).hexdigest()[:32]
        path = store_dir / ENCODED_FOLDER / self.encoder_digest / f"{key}.npy"
        if not path.exists():
            rows = np.asarray(self._encoded(model, texts, None), np.float32)
            with writing(path), atomic(path) as temporary, temporary.open("wb") as file:
                np.save(file, rows)
        try:
            return np.load(path)
        except (ValueError, EOFError) as error:
            raise InputError(f"{path} is damaged. Delete it, and its rows are encoded again.") from error


def _term_counts(texts: pa.Array, trigrams: bool) -> csr_array:
    from sklearn.feature_extraction.text import HashingVectorizer

    documents = texts.fill_null("").to_pylist()
    if trigrams:
        documents = [re.sub(f"[{UNSPACED}]{{3,}}", _trigrams, text) for text in documents]
    options = {"n_features": BUCKETS, "alternate_sign": False, "norm": None, "dtype": np.float32}
    words = HashingVectorizer(token_pattern=WORD, strip_accents="unicode", **options)
    return csr_array(words.transform(documents) if documents else (0, BUCKETS), dtype=np.float32)


def _trigrams(run: re.Match) -> str:
    return "".join(f" {run[0][start : start + 3]} " for start in range(len(run[0]) - 2))


def _absolute(name: str) -> str:
    folder = Path(name).expanduser()
    return str(folder.absolute()) if folder.is_dir() else name


def _load_model(name: str) -> tuple[Any, str]:
    """The model, and a digest of its weights."""
    try:
        from sentence_transformers import SentenceTransformer

        with torch.random.fork_rng(devices=[]):  # building it must not change the network's first weights
            model = SentenceTransformer(name)
    except ImportError as error:
        raise InputError(
            f"data.tables.text_encoder is {name!r}, which needs sentence-transformers. "
            'In the checkout, run: pip install ".[text]"'
        ) from error
    except (OSError, ValueError) as error:
        raise InputError(
            f"data.tables.text_encoder is {name!r}, which cannot be loaded ({str(error).splitlines()[0]}). "
            "Set it to hashed, to a model's name on Hugging Face, or to the folder of a saved model."
        ) from error
    digest = hashlib.sha256()
    for weights in model.parameters():
        digest.update(weights.detach().float().cpu().contiguous().numpy().data)
    return model, digest.hexdigest()[:16]
