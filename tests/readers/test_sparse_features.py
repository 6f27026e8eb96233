"""Sparse features from every source, and text."""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from commands import QUIET, SMALL, assert_same_run, hook, predictions, read_json, run
from pretend_gpus import pretend_gpus
from scipy.sparse import coo_array, csr_array, save_npz
from sklearn.feature_extraction.text import TfidfVectorizer
from table_files import learnable, read, write, write_rows
from torch_geometric.data import Data

import magna_scale
from magna_scale import MAGNA, GraphDataModule, InputError
from magna_scale.inference.exact import in_memory as exact

MARKS = [[1, 1, 0], [0, 0, 1], [0, 0, 0]]
BEST = f"--ckpt_path run/checkpoints/best.ckpt {QUIET}"


def sparse_of(store):
    return store.sparse.rows(np.arange(store.num_nodes)).toarray()


def with_cells(cells, **options):
    splits = ["train"] * (len(cells) - 1) + ["valid"]
    write_rows("graph/nodes.csv", [{"id": n, "label": n % 2, "split": splits[n], "c": c} for n, c in enumerate(cells)])
    write_rows("graph/edges.csv", [{"source": 0, "target": 1}])
    return read(**options)


@pytest.mark.parametrize("both", ["a b", "a, b", "b|a|a", "['a', 'b']", '["a","b"]', "{a,b}"])
def test_tokens_as_people_list_them(both):
    store = with_cells([both, "c", ""], token_columns=["c"])
    assert (sparse_of(store).tolist(), store.schema["sparse"][0]["categories"]) == (MARKS, ["a", "b", "c"])


@pytest.mark.parametrize(
    ("cell", "tokens"),
    [
        (json.dumps(["café"]), ["café"]),
        ("[1.0, 2.5]", ["1", "2.5"]),
        ("[-1  2]", ["-1", "2"]),
        ("(500) Days;Up (2009)", ["(500) Days", "Up (2009)"]),
        ("[\"it's\" 'b']", ["b", "it's"]),
    ],
)
def test_tokens_keep_their_spelling(cell, tokens):
    assert with_cells([cell, ""], token_columns=["c"]).schema["sparse"][0]["categories"] == tokens


def test_rows_of_0_and_1_are_no_tokens():
    with pytest.raises(InputError, match="only the tokens 0 and 1"):
        with_cells(["[0, 1, 0]", "[1, 0, 0]"], token_columns=["c"])


def test_words_of_other_scripts():
    assert with_cells(["हिन्दी भाषा", "中国", ""], text_columns=["c"]).num_features == 4


def test_files_of_tokens_and_of_matrices():
    folder = write(nodes="id,label,x\n5,a,1\n6,b,2\n5,a,3\n7,a,4\n", edges="source,target\n5,6\n")
    Path(folder, "t.json").write_text(
        json.dumps({"6": [2**40], "5": [10, 10.0], "9": [1]}).replace("}", ', "5": [100]}')
    )
    save_npz(f"{folder}/m.npz", coo_array(np.array([[1, 1, 0], [0, 0, 1], [9, 9, 9], [0, 0, 0]])))
    for part, rows in [(2, [[1], [2]]), (10, [[3], [4]])]:
        np.save(f"{folder}/dense-{part}.npy", rows)
    store = read(features=["t.json", "dense-*.npy", "m.npz"], duplicate_ids="first")
    assert sparse_of(store).tolist() == [row + row for row in MARKS]
    assert store.features.tolist() == [[1, 1], [2, 2], [4, 4]]
    assert "Nodes that are not in t.json: 1" in store.notes
    save_npz(f"{folder}/m.npz", csr_array(np.ones((3, 2))))
    np.savez(f"{folder}/other.npz", x=[1])
    Path(folder, "t.json").write_text('{"5": [0.5]}')
    for name, message in [("m.npz", "each of the 4 rows"), ("other.npz", "save_npz"), ("t.json", r"\[0.5\] for '5'")]:
        with pytest.raises(InputError, match=message):
            read(features=name, duplicate_ids="first")


def test_many_categories_are_sparse():
    store = with_cells([f"c{n % 1200}" for n in range(1500)], category_columns=["c"])
    assert (store.num_dense, store.num_features, len(store.sparse.col)) == (0, 1200, 1500)


def test_hashed_text_is_tf_idf_of_the_training_nodes():
    texts = ["The cat sat, the end", "A DOG sat", "", 'the "dog"\nran', "dog and zebra"]
    ours = sparse_of(with_cells(texts, text_columns=["c"]))
    theirs = TfidfVectorizer(sublinear_tf=True, token_pattern=r"\w+").fit(texts[:-1]).transform(texts).toarray()
    np.testing.assert_allclose(ours @ ours.T, theirs @ theirs.T, atol=1e-4)


@pytest.fixture
def encoded(monkeypatch):
    """A stand-in for sentence-transformers. Gives the texts that it has seen; 'stop' in that list interrupts it."""
    seen = []

    class Model(torch.nn.Linear):
        def __init__(self, name):
            super().__init__(1, 1, bias=False)
            self.weight.data.fill_(len(name))

        def encode(self, texts, **_):
            if "stop" in seen and len(seen) > 3:
                raise KeyboardInterrupt
            seen.extend(filter(None, texts))
            return np.array([[len(text), text.count("a")] for text in texts])

    monkeypatch.setitem(sys.modules, "sentence_transformers", SimpleNamespace(SentenceTransformer=Model))
    monkeypatch.setattr("magna_scale.columns.text.ENCODED_ROWS", 2)
    return seen


def test_encoding_goes_on_after_an_interruption_and_is_done_once(encoded):
    texts, keys = ["a", "bb", "aaa", "dddd", "aeeee"], {"text_columns": ["c"], "text_encoder": "model"}
    encoded.append("stop")
    with pytest.raises(KeyboardInterrupt):
        with_cells(texts, **keys)
    encoded.remove("stop")
    assert with_cells(texts, **keys).features.tolist() == [[1, 1], [2, 0], [3, 3], [4, 0], [5, 1]]
    read(directed=False, **keys)
    assert encoded == texts


def test_a_real_encoder_puts_like_meanings_together():
    if not (folder := os.environ.get("MAGNA_SCALE_TEST_ENCODER")):
        pytest.skip("MAGNA_SCALE_TEST_ENCODER does not name a folder with all-MiniLM-L6-v2 (docs/development.md)")
    rows = with_cells(
        ["a small dog", "a puppy", "interest rates", ""], text_columns=["c"], text_encoder=folder
    ).features
    assert rows.shape == (4, 384)
    assert rows[0] @ rows[1] > 0.5 > 0.2 > rows[0] @ rows[2]


def write_graph(folder, count):
    """Any ``count`` gives the first nodes of one graph. From node 150 on, they have no edges to those before."""
    nodes, edges = learnable(200)
    for number, node in enumerate(nodes):
        node |= {"tags": f"{node['label']};t{number % 9}" + ";new" * (number >= 150), "colour": f"c{number % 5}"}
        node |= {
            "bio": f"about {node['label']} w{number}",
            "day": f"{number % 28 + 1 if count < 200 or number < 150 else 2}/3/2020",
        }
    write_rows(f"{folder}/nodes.csv", nodes[:count][::-1] if count == 200 else nodes[:count])
    sides = [[int(edge[end][1:]) >= 150 for end in ("source", "target")] for edge in edges]
    write_rows(
        f"{folder}/edges.csv", [e for e, (a, b) in zip(edges, sides, strict=True) if a == b and (count > 150 or not a)]
    )
    Path(folder, "t.json").write_text(
        json.dumps({node["id"]: [n % 11, n // 50] for n, node in enumerate(nodes[:count])})
    )


FLAGS = (
    f"{SMALL} --data.dataset graph --data.tables.token_columns [tags] --data.tables.text_columns [bio] "
    "--data.tables.category_columns [colour] --data.tables.date_columns [day] --data.tables.features t.json "
    "--data.sampler.batch_size 32 --trainer.max_epochs 2"
)


@pytest.mark.parametrize("encoder", ["hashed", "model"])
def test_a_grown_graph_is_encoded_as_the_training_graph_was(encoder, encoded, capsys):
    write_graph("graph", 150), write_graph("grown", 200)
    run(f"fit {FLAGS} --data.tables.text_encoder {encoder} --optimizer.lr 0.05 --trainer.default_root_dir run")
    run(f"predict {BEST}"), run(f"predict {BEST} --data.dataset grown --out grown.parquet")
    assert "50 values of tags count for nothing" in capsys.readouterr().out
    own, grown = predictions("run/predictions.parquet"), predictions("grown.parquet")[::-1]
    np.testing.assert_allclose([row[2] for row in grown[:150]], [row[2] for row in own], atol=1e-5)
    assert (
        np.mean([row[1] == node["label"] for row, node in zip(grown[150:], learnable(200)[0][150:], strict=True)]) > 0.8
    )
    few = magna_scale.load("run").predict("grown", ["n199"])
    np.testing.assert_allclose(few.probabilities[0], grown[-1][2], atol=1e-5)
    if encoder == "model":
        Path("another").mkdir()
        run(f"predict {BEST} --data.tables.text_encoder another", status=2)
        assert "has other weights" in capsys.readouterr().err


def test_a_run_with_sparse_features_resumes_exactly():
    write_graph("graph", 150)
    fit = f"fit {FLAGS} --model.network.input_dropout 0.3 --data.label_input true"
    run(f"{fit} --trainer.default_root_dir whole")
    run(f"{fit} {hook('Signal', name='SIGTERM', step=4)} --trainer.default_root_dir run", 143)
    run(f"{fit} --trainer.default_root_dir run")
    assert_same_run("run", "whole")


@pytest.mark.parametrize("precision", ["32", "bf16-mixed"])
def test_a_gpu_takes_sparse_batches_and_never_waits(precision):
    write_graph("graph", 150)
    gpu = "--trainer.accelerator cuda --trainer.devices 1"
    methods = "--model.network.input_dropout 0.3 --data.label_input true"
    methods += f" --data.inductive true --trainer.precision {precision}"
    with pretend_gpus():
        run(f"fit {FLAGS} {methods} {gpu} {hook('CountEvents')} --trainer.default_root_dir run")
        run(f"test {BEST} {gpu} --trainer.precision 32 --out gpu.json")
    assert read_json("events0.json")[:2] == [{}, {}]
    run(f"test {BEST} --trainer.precision 32")
    assert read_json("gpu.json")["loss"] == pytest.approx(read_json("run/test.json")["loss"], rel=1e-3)


def random_graph(width=12):
    x = torch.rand(60, width) * (torch.rand(60, width) < 0.3)
    return Data(x, torch.randint(60, (2, 200)), y=torch.randint(3, (60,)))


@pytest.mark.parametrize("streamed", [False, True])
def test_sparse_rows_give_what_dense_ones_do(streamed, monkeypatch):
    graph, options = random_graph(), {"label_input": True, "normalize_rows": True, "feature_power": 0.5}
    dense = GraphDataModule.from_data(graph, **options)
    graph.x = graph.x.to_sparse_csc()
    assert GraphDataModule.from_data(graph, sparse=False, **options).dataset == dense.dataset
    sparse = GraphDataModule.from_data(graph, sparse=True, **options)
    ours, theirs = (next(iter(each.train_dataloader())) for each in (sparse, dense))
    assert ours.x.is_sparse_csr
    torch.testing.assert_close(ours.x.to_dense(), theirs.x)
    if streamed:
        monkeypatch.setattr(exact, "allocator_for_rows", lambda *_: None)
    network = MAGNA(dense.num_features, 8, 2, 3, heads=2).eval()
    torch.testing.assert_close(
        *(exact.exact_logits(network, each.graph, np.arange(60), 16)[1] for each in (sparse, dense))
    )


@pytest.mark.parametrize("network", ["magna_scale.MAGNA", "magna_scale.baselines.GCN", "torch_geometric.nn.GraphSAGE"])
def test_columns_that_are_always_empty_cost_nothing(network):
    graph = random_graph()
    narrow = graph.x.to_sparse()
    graph.x = torch.sparse_coo_tensor(narrow.indices() * torch.tensor([[1], [10**8]]), narrow.values(), (60, 2 * 10**9))
    overrides = {"model.network": network, "model.network.hidden_channels": 8, "model.network.num_layers": 1}
    predictor = magna_scale.fit(graph, overrides=overrides | {"trainer.max_epochs": 1})
    assert sum(each.numel() for each in predictor.network.parameters()) < 2000
    np.testing.assert_allclose(predictor.predict(graph).probabilities, predictor.predict().probabilities, atol=1e-6)
