"""MAGNA among PyG's and torch's tools: explainers, sparse features, and what is refused."""

import pickle

import pytest
import torch
from torch import nn
from torch_geometric.explain import Explainer
from torch_geometric.explain.algorithm import AttentionExplainer, GNNExplainer, GraphMaskExplainer, PGExplainer
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks
from torch_geometric.utils import get_num_hops

from magna_scale import MAGNA, InputError, MAGNAConv
from magna_scale.nn.dense import SMALL_INPUT

NODE_CLASSES = {"mode": "multiclass_classification", "task_level": "node", "return_type": "raw"}
# Node 0 hears 1 and 2, and 1 hears 3. Nodes 4 and 5 are apart.
EDGES = torch.tensor([[4, 1, 3, 2, 5], [5, 0, 1, 0, 4]])


def explainer(model, algorithm, kind="model", **masks):
    return Explainer(model, algorithm, kind, NODE_CLASSES, edge_mask_type="object", **masks)


@pytest.mark.parametrize("backend", ["reference", "numba"])
def test_a_mask_of_zero_removes_an_edge_and_one_of_one_changes_nothing(backend):
    x, edges, types = torch.randn(20, 4), torch.randint(20, (2, 80)), torch.randint(2, (80,))
    model, kept = MAGNA(4, 8, 2, 3, heads=2, hops=3, num_relations=2, backend=backend).eval(), torch.rand(80) < 0.6
    whole, without, names = model(x, edges, types), model(x, edges[:, kept], types[kept]), list(model.state_dict())
    for mask, expected in [(kept.float(), without), (torch.ones(80), whole)]:
        set_masks(model, mask, edges, apply_sigmoid=False)
        torch.testing.assert_close(model(x, edges, types), expected)
    clear_masks(model)
    torch.testing.assert_close(pickle.loads(pickle.dumps(model))(x, edges, types), whole)
    assert (list(model.state_dict()), get_num_hops(model)) == (names, 6)


def test_the_gradient_of_a_mask_is_right():
    conv, x = MAGNAConv(4, 4, heads=2, hops=3).double().eval(), torch.randn(6, 4).double()

    def masked(mask):
        set_masks(conv, mask, EDGES)
        return conv(x, EDGES)

    mask = torch.randn(5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(masked, mask)
    assert torch.autograd.grad(masked(mask).sum(), mask)[0].all()


def test_an_explanation_finds_the_edge_that_decides_a_class():
    conv = MAGNAConv(2, 2, heads=1, hops=2, alpha=0.0).eval()
    for parameter in conv.parameters():
        nn.init.eye_(parameter) if parameter.shape == (2, 2) else nn.init.zeros_(parameter)
    x = torch.zeros(6, 2)
    x[3, 1], x[2, 0] = 12, 4  # two hops away, node 3 outweighs node 2
    mask = explainer(conv, GNNExplainer(epochs=40, lr=0.1))(x, EDGES, index=0).edge_mask
    assert mask[[1, 2]].min() > 0.7 > 0.3 > mask[3]
    assert mask[[0, 4]].tolist() == [0, 0]


def test_the_other_explainers_work_or_are_refused():
    x, target, model = torch.randn(6, 4), torch.zeros(6).long(), MAGNA(4, 8, 1, 3, heads=2, hops=2)
    conv = MAGNAConv(4, 4, heads=1).eval()
    weights = conv(x, EDGES, return_attention_weights=True)[1][1][:5, 0]
    torch.testing.assert_close(explainer(conv, AttentionExplainer())(x, EDGES).edge_mask, weights)
    learnt = explainer(model, PGExplainer(epochs=1), "phenomenon")
    learnt.algorithm.train(0, model, x, EDGES, target=target, index=0)
    assert (learnt(x, EDGES, target=target, index=0).edge_mask > 0).tolist() == [False, True, True, True, False]
    with pytest.raises(InputError, match="use GNNExplainer"):
        explainer(model, GraphMaskExplainer(1, epochs=1, log=False), node_mask_type="object")(x, EDGES, index=0)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csc])
def test_large_sparse_features_give_what_dense_ones_give(layout):
    width = 64
    x, model = torch.randn(SMALL_INPUT // width + 1, width).sub(2).relu(), MAGNA(width, 8, 1, 3, input_dropout=0.5)
    model(x.to_sparse(layout=layout), EDGES).sum().backward()
    torch.testing.assert_close(model.eval()(x.to_sparse(layout=layout), EDGES), model(x, EDGES))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_trace_and_a_bipartite_graph_are_refused():
    conv, x = MAGNAConv(4, 4, heads=1, backend="reference"), torch.randn(6, 4)
    with pytest.raises(InputError, match="cannot be traced"):
        torch.jit.trace(conv, (x, EDGES))
    with pytest.raises(InputError, match="to_homogeneous"):
        conv((x, x), EDGES)
