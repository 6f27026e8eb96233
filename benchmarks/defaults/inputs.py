"""The defaults on graphs as they are published: with tokens, with text, and with node types.

    python benchmarks/defaults/inputs.py DATA NAME... [--split validate] [--seeds N] [--stores DIR] [--label_input]

DATA holds the folders facebook, wordnet and acm. The names are those of CASES, and wordnet-linear.
"""

import argparse
import contextlib
import io
import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression

import magna_scale
from magna_scale.cli import main as magna_scale_command

MINI_LM = "sentence-transformers/all-MiniLM-L6-v2"
FACEBOOK = {"label_column": "page_type"}
ACM = {
    "label_type": "paper",
    "edge_header": ["source", "target"],
    "node_types": {"paper": {"features": "p_feat.npz"}, "author": None, "subject": None},
    "edge_types": {
        "written_by": {"edges": "pa.txt", "source_type": "paper", "target_type": "author"},
        "about": {"edges": "ps.txt", "source_type": "paper", "target_type": "subject"},
    },
}
CASES = {
    "facebook": FACEBOOK,
    "facebook-names": FACEBOOK | {"text_columns": ["page_name"]},
    "wordnet": {"ignore_columns": ["gloss"]},
    "wordnet-hashed": {},
    "wordnet-minilm": {"text_encoder": MINI_LM},
    "acm": ACM,
}


def acm_folder(data: Path, folder: Path) -> Path:
    """Its labels and split are NumPy arrays, which become the papers' table. The other files are linked."""
    if not folder.exists():
        folder.mkdir(parents=True)
        papers = pd.DataFrame({"label": np.load(data / "labels.npy"), "split": ""})
        for split in ("train", "val", "test"):
            papers.loc[np.load(data / f"{split}_60.npy"), "split"] = split
        papers.to_csv(folder / "paper.csv", index_label="id")
        for name in ("p_feat.npz", "pa.txt", "ps.txt"):
            (folder / name).symlink_to((data / name).absolute())
    return folder


def score(folder: Path, keys: dict[str, object], split: str, metric: str) -> tuple[float, float]:
    """With the seconds that ``fit`` took."""
    with tempfile.TemporaryDirectory() as run, contextlib.redirect_stdout(io.StringIO()):
        start = time.perf_counter()
        magna_scale.fit(folder, run_dir=run, overrides=keys | {"trainer.enable_progress_bar": False})
        seconds = time.perf_counter() - start
        assert magna_scale_command([split, f"--ckpt_path={run}/checkpoints/best.ckpt"]) == 0
        return 100 * json.loads(Path(run, f"{split}.json").read_text())[metric], seconds


def linear(data: magna_scale.GraphDataModule, split: str) -> float:
    """Logistic regression on the stored features, with its strength chosen on validation."""
    store = data.graph.store

    def rows(name: str) -> tuple[object, np.ndarray]:
        nodes = store.splits[name]
        return store.sparse.rows(nodes) if store.sparse else store.features[nodes], store.labels[nodes]

    models = [LogisticRegression(C=strength, max_iter=300).fit(*rows("train")) for strength in (3, 10, 30)]
    return 100 * max(models, key=lambda model: model.score(*rows("valid"))).score(*rows(split.removesuffix("ate")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="+", choices=[*CASES, "wordnet-linear"])
    parser.add_argument("--split", choices=["validate", "test"], default="test")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--stores", type=Path, default=Path("stores"))
    parser.add_argument("--label_input", action="store_true")
    args = parser.parse_args()
    for name in args.names:
        folder = args.data / name.partition("-")[0]
        folder = acm_folder(folder, args.stores / "acm") if name == "acm" else folder
        for case in ["wordnet-hashed", "wordnet-minilm"] if name == "wordnet-linear" else [name]:
            data = magna_scale.GraphDataModule(
                str(folder), tables=magna_scale.Tables(**CASES[case]), store_dir=args.stores
            )
            size = sum(file.stat().st_size for file in data.graph.store.path.iterdir()) / 1e6
            if name != case:
                print(f"{case}, linear model: {linear(data, args.split):.2f}", flush=True)
                continue
            keys = {f"data.tables.{key}": value for key, value in CASES[name].items()} | {"data.store_dir": args.stores}
            keys |= {"data.label_input": True} if args.label_input else {}
            metric = "macro_f1" if name == "acm" else "accuracy"
            runs = [score(folder, keys | {"seed_everything": seed}, args.split, metric) for seed in range(args.seeds)]
            scores, seconds = zip(*runs, strict=True)
            spread = f" ± {statistics.stdev(scores):.2f}" if args.seeds > 1 else ""
            facts = f"fit in {statistics.median(seconds):.0f} s, store of {size:.1f} MB"
            print(f"{name}, {metric}: {statistics.fmean(scores):.2f}{spread}, {facts}", flush=True)


if __name__ == "__main__":
    main()
