"""Free text as the embeddings of a sentence-transformers model. Each block of rows is kept once it is encoded."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch

from magna_scale.errors import InputError
from magna_scale.files import atomic, writing
from magna_scale.progress import progress_bar

FOLDER = "encoded-text"  # in data.store_dir
ROWS = 2048


class SentenceEncoder:
    def __init__(self, name: str, store_dir: Path) -> None:
        """The model runs on a GPU if there is one."""
        try:
            from sentence_transformers import SentenceTransformer
        except ImportError as error:
            raise InputError(
                f"data.tables.text_encoder is {name!r}, which needs sentence-transformers. "
                'In the checkout, run: pip install ".[text]"'
            ) from error
        self.name = str(folder.absolute()) if (folder := Path(name).expanduser()).is_dir() else name
        try:
            with torch.random.fork_rng(devices=[]):  # building it must not change the network's first weights
                self.model = SentenceTransformer(self.name)
        except (OSError, ValueError) as error:
            raise InputError(
                f"data.tables.text_encoder is {name!r}, which cannot be loaded ({str(error).splitlines()[0]}). "
                "Set it to hashed, to a model's name on Hugging Face, or to the folder of a saved model."
            ) from error
        digest = hashlib.sha256()
        for weights in self.model.parameters():
            digest.update(weights.detach().float().cpu().contiguous().numpy().data)
        self.digest, self.width = digest.hexdigest()[:16], self._embeddings([""]).shape[1]
        self.folder = store_dir / FOLDER / self.digest

    def encode(self, blocks: Iterable[np.ndarray], out: np.ndarray, title: str) -> None:
        done, waiting = 0, []
        with progress_bar(title, len(out), " rows") as bar:
            for block in blocks:
                waiting += block.tolist()
                while len(waiting) >= min(ROWS, len(out) - done) > 0:
                    texts, waiting = waiting[:ROWS], waiting[ROWS:]
                    out[done : (done := done + len(texts))] = self._kept(texts)
                    bar.update(len(texts))

    def _kept(self, texts: list[str]) -> np.ndarray:
        path = self.folder / f"{hashlib.sha256(json.dumps(texts).encode()).hexdigest()[:32]}.npy"
        if not path.exists():
            rows = self._embeddings(texts)
            with writing(path), atomic(path) as temporary, temporary.open("wb") as file:
                np.save(file, rows)
        try:
            return np.load(path)
        except (ValueError, EOFError) as error:
            raise InputError(f"{path} is damaged. Delete it, and its rows are encoded again.") from error

    def _embeddings(self, texts: list[str]) -> np.ndarray:
        return np.asarray(self.model.encode(texts, batch_size=64, show_progress_bar=False), np.float32)
