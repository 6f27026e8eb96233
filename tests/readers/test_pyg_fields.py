"""Every field of a ``Data``, and every key, that would change the result is obeyed or refused."""

import numpy as np
import pytest
import torch
from commands import QUIET, SMALL, run
from table_files import read, write
from torch_geometric.data import Data, HeteroData

import magna_scale
from magna_scale import GraphDataModule, InputError, Tables

ROWS = torch.arange(60)
SHORT = {"trainer.max_steps": 1, "trainer.accelerator": "cpu", "model.network.hidden_channels": 8}


def graph(**fields):
    return Data(**{"x": torch.randn(60, 2), "edge_index": torch.randint(60, (2, 90)), "y": ROWS % 2, **fields})


def splits(data, **keys):
    store = GraphDataModule.from_data(data, tables=Tables(**keys)).graph.store
    return [nodes.tolist() for nodes in store.splits.values()]


@pytest.mark.parametrize(
    ("names", "form"),
    [
        (["train_idx", "valid_idx", "test_idx"], lambda rows: rows),
        (["idx_train", "idx_val", "idx_test"], lambda rows: rows.flip(0).numpy()),
        (["train_index", "val_index", "test_index"], lambda rows: rows[:, None].int()),
        (["train_nodes", "validation_nodes", "test_nodes"], lambda rows: rows.tolist()),
        (["train_mask", "valid_mask", "test_mask"], lambda rows: torch.isin(ROWS, rows)),
    ],
)
def test_a_split_is_taken_under_each_of_its_usual_names(names, form):
    parts = ROWS.split([10, 20, 30])
    fields = dict(zip(names, map(form, parts), strict=True))
    typed = HeteroData({"a": {"x": torch.randn(60, 2), "y": ROWS % 2, **fields}})
    typed["a", "to", "a"].edge_index = torch.randint(60, (2, 90))
    assert splits(graph(**fields)) == splits(typed) == [part.tolist() for part in parts]


@pytest.mark.parametrize(
    ("fields", "keys", "message"),
    [
        ({"train_idx": ROWS[:9], "train_mask": ROWS < 8}, {}, "train_mask and train_idx name different nodes"),
        ({"train_idx": ROWS + 1}, {}, "train_idx is no list of row numbers"),
        ({"train_idx": ROWS[:9], "test_idx": ROWS[8:]}, {}, "test_idx: node 8 is listed twice"),
        ({"split_idx": {"train": ROWS}}, {}, "split_idx looks like a split"),
        ({"train_masks": ROWS[None] < 9}, {}, "train_masks looks like a split"),
        ({"trainMask": ROWS < 9}, {}, "trainMask looks like a split"),
        ({"training_set": [1, 2]}, {}, "training_set looks like a split"),
        ({"train_idx": [[1, 2], [3]]}, {}, "lists of several lengths"),
        ({"train_mask": ROWS < 9}, {"split_seed": 1}, "train_mask decides the split"),
        ({}, {"fill_gaps": "mean"}, "fill_gaps is for tables"),
        ({}, {"unlabelled": ["NA"]}, "y holds numbers"),
    ],
)
def test_what_cannot_be_obeyed_is_refused(fields, keys, message):
    with pytest.raises(InputError, match=message):
        splits(graph(**fields), **keys)


def test_the_keys_of_the_hashed_split_and_unlabelled_apply_to_a_data():
    data = graph(y=torch.where(ROWS < 50, ROWS % 2, 255))
    assert splits(data, unlabelled=[255], valid_share=0, test_share=0) == [list(range(50)), [], []]
    assert splits(data, unlabelled=[255], split_seed=1) != splits(data, unlabelled=[255])
    keys = {"data.tables.split_seed": 1, "data.tables.unlabelled": [255], "data.label_input": True}
    predictor = magna_scale.fit(data, overrides=SHORT | keys)
    assert predictor.classes == [0, 1]
    np.testing.assert_allclose(predictor.predict(data).probabilities, predictor.predict().probabilities, atol=1e-6)


def test_a_key_of_tables_is_refused_for_other_data_and_where_a_column_overrules_it(capsys):
    store = GraphDataModule.from_data(graph()).dataset
    run(f"fit {SMALL} --data.dataset {store} --trainer.max_epochs 1 --trainer.default_root_dir run")
    for command in (
        "prepare",
        f"prepare --data.dataset {store}",
        f"test --ckpt_path run/checkpoints/best.ckpt {QUIET}",
    ):
        run(f"{command} --data.tables.valid_share 0.1", status=2)
        assert "data.tables.valid_share is 0.1, which cannot change" in capsys.readouterr().err
    with pytest.raises(InputError, match="the column 'split' decides the split"):
        read(write(), split_seed=1)
    with pytest.raises(InputError, match="run both ways"):
        GraphDataModule(store, symmetrize=False).prepare_data()


@pytest.mark.parametrize("name", ["edge_attr", "edge_weight"])
@pytest.mark.parametrize("values", [torch.rand(45), torch.rand(2, 90), torch.rand(90, 2, 2), np.ones(90)])
def test_edge_features_that_do_not_fit_the_edges_are_refused(name, values):
    with pytest.raises(InputError, match=name):
        GraphDataModule.from_data(graph(**{name: values}), edge_features=True)


@pytest.mark.parametrize(
    ("task", "y"),
    [("regression", ROWS - 1), ("multiclass", ROWS % 2 == 0), ("multilabel", torch.stack([ROWS < 9, ROWS > 30], 1))],
)
def test_the_filler_of_to_homogeneous_is_no_label(task, y):
    typed = HeteroData({"shop": {"x": torch.randn(60, 2), "y": y}, "buyer": {"x": torch.randn(40, 2)}})
    typed["buyer", "visits", "shop"].edge_index = torch.randint(40, (2, 90))
    store = GraphDataModule.from_data(typed.to_homogeneous(), task=task).graph.store
    assert sorted(np.concatenate([*store.splits.values()])) == ROWS.tolist()


@pytest.mark.parametrize("name", ["x", "edge_index", "y"])
def test_predict_sees_a_change_that_torch_does_not_count(name):
    data = graph()
    predictor = magna_scale.fit(data, overrides=SHORT | {"data.label_input": True})
    before = predictor.predict(data).probabilities
    values = data[name].numpy()
    values[:] = values[::-1].copy() if name != "edge_index" else (values + 1) % 60
    after = predictor.predict(data).probabilities
    assert np.abs(after - before).max() > 1e-4
    np.testing.assert_array_equal(after, predictor.predict(data.clone()).probabilities)


def test_a_type_that_is_truly_all_false_and_a_field_of_the_edges_change_no_split():
    data = graph(y=ROWS % 4 == 0, node_type=ROWS % 2, edge_val=torch.rand(90))
    assert splits(data) == splits(graph())


def test_predict_takes_one_node_of_a_strided_tensor_and_raw_features_that_have_drifted():
    predictor = magna_scale.fit(graph(x=0.3 + 0.5 * torch.randn(60, 2)), overrides=SHORT)
    one = Data(torch.randn(1, 2), torch.zeros(2, 1, dtype=torch.long), y=torch.zeros(1, 3)[:, 0])
    assert len(predictor.predict(one).ids) == 1
    assert len(predictor.predict(Data(torch.randn(900, 2), one.edge_index)).ids) == 900
