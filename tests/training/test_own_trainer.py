"""The Python classes under a Trainer of the user's: other processes, torch.compile, and any kind of ``Data``."""

import copy
import os

import pytest
import torch
from forks import fork_call
from pytorch_lightning import Trainer
from table_files import NODES, scaled, write
from torch import nn
from torch_geometric import EdgeIndex, Index
from torch_geometric.data import Data

from magna_scale import MAGNA, GraphDataModule, InputError, NodeClassifier, load


def graph(**changes):
    random, y = torch.Generator().manual_seed(0), torch.arange(60) % 3
    x = (torch.randint(1, 9, (60, 4), generator=random) + 4 * y[:, None]).float()
    masks = {f"{name}_mask": torch.arange(60) // 20 == side for side, name in enumerate(["train", "val", "test"])}
    fields = {"x": x, "y": y, "edge_index": torch.randint(60, (2, 200), generator=random), **masks}
    return Data(**fields | {name: change(fields.get(name)) for name, change in changes.items()})


def trainer(**options):
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    return Trainer(**{"accelerator": "cpu", "devices": 1, "max_epochs": 1, **quiet, **options})


def network():
    torch.manual_seed(0)
    return MAGNA(4, 8, 1, 3, heads=2, hops=2)


def loss_of(model, data, **options):
    return trainer().test(model, data, verbose=False, **options)[0]["test_loss"]


def train_in_two_forked_ranks():
    data, model = GraphDataModule.from_data(graph(), standardize=True), NodeClassifier(network())
    two = trainer(devices=2, strategy="ddp_fork")
    two.fit(model, data)
    (scores,) = two.test(model, data, verbose=False)
    assert scores["test_loss"] == pytest.approx(loss_of(NodeClassifier(model.network), data), abs=1e-5)
    assert scores["test_loss"] == pytest.approx(loss_of(model, GraphDataModule.from_data(graph())), abs=1e-5)


def test_ranks_that_lightning_starts_hand_back_the_scaling_and_no_stale_loss():
    fork_call(train_in_two_forked_ranks)


def fork_after_a_forward_pass():
    data, model = graph(), network()
    model(data.x, data.edge_index)
    if not (child := os.fork()):
        try:
            model(data.x, data.edge_index)
        except InputError as error:
            os._exit(0 if "spawn" in str(error) else 1)
        os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def test_a_fork_after_the_kernels_have_run_is_told_to_spawn():
    fork_call(fork_after_a_forward_pass, NUMBA_THREADING_LAYER="omp")


def test_a_second_trainer_counts_only_its_own_training_loss():
    data, model = GraphDataModule.from_data(graph()), NodeClassifier(network())
    trainer().fit(model, data)
    losses = []
    for each in (model, NodeClassifier(copy.deepcopy(model.network))):
        (second := trainer()).fit(each, data)
        losses.append(second.callback_metrics["train_loss"])
    assert losses[0] == losses[1]


def test_resuming_on_changed_tables_is_warned_of():
    data = GraphDataModule(write())
    model, first = NodeClassifier(MAGNA(2, 8, 1, 2, num_relations=2)), trainer()
    first.fit(model, data)
    first.save_checkpoint("own.ckpt")
    write(nodes=NODES.replace("1000", "100"))
    with pytest.warns(UserWarning, match="continues on other data"):
        trainer(max_epochs=2).fit(model, GraphDataModule("graph"), ckpt_path="own.ckpt")
    write(nodes=NODES.replace("dog", "hound"))
    with pytest.raises(InputError, match="has no output for hound"):
        trainer(max_epochs=2).fit(model, GraphDataModule("graph"), ckpt_path="own.ckpt")


@pytest.mark.parametrize("level", ["block", "network", "classifier"])
@pytest.mark.system
def test_a_compiled_model_trains_and_saves_as_a_plain_one(level):
    def compiled(module, at):
        return torch.compile(module, backend="eager") if level == at else module

    data, plain, inner = GraphDataModule.from_data(graph()), NodeClassifier(network()), network()
    trainer().fit(plain, data)
    inner.blocks[0] = compiled(inner.blocks[0], "block")
    model = compiled(NodeClassifier(compiled(inner, "network")), "classifier")
    (first := trainer()).fit(model, data)
    first.save_checkpoint("own.ckpt")
    torch.testing.assert_close(load("own.ckpt").network.state_dict(), plain.network.state_dict())
    assert loss_of(model, data, ckpt_path="own.ckpt") == pytest.approx(loss_of(plain, data), abs=1e-5)


def test_every_type_of_tensor_gives_the_same_store():
    kinds = {
        "x": [
            torch.Tensor.double,
            torch.Tensor.bfloat16,
            torch.Tensor.long,
            torch.Tensor.to_sparse,
            nn.Parameter,
        ],
        "y": [Index, torch.Tensor.half, torch.Tensor.to_sparse, lambda y: y.to(torch.uint16)[:, None]],
        "edge_index": [EdgeIndex, torch.Tensor.short, lambda edges: EdgeIndex(edges).sort_by("col")[0]],
        "train_mask": [torch.Tensor.byte],
    }
    expected = GraphDataModule.from_data(graph()).graph.store.fingerprint
    for name, changes in kinds.items():
        for change in changes:
            data = GraphDataModule.from_data(graph(**{name: change}), sparse=False)
            assert data.graph.store.fingerprint == expected, change


def test_float64_features_far_from_zero_keep_their_differences():
    near, far = (graph(x=lambda x, shift=shift: x.double() + shift) for shift in (0, 1.7e9))
    torch.testing.assert_close(*(scaled(GraphDataModule.from_data(data, standardize=True)).x for data in (near, far)))


def test_labels_of_minus_and_plus_one_are_refused():
    with pytest.raises(InputError, match="y holds only one class"):
        GraphDataModule.from_data(graph(y=lambda y: y.clamp(max=1) * 2 - 1))


def test_fields_that_are_not_used_are_named(caplog):
    GraphDataModule.from_data(graph(weights=lambda _: torch.ones(200), pos=lambda _: torch.ones(200, 2)))
    assert "not used: pos, weights" in caplog.text
