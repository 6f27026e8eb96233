"""What only a real GPU can show. test_gpu_commands.py has what pretend ones can."""

import numpy as np
import pytest
import torch
from backends import attention_diffusion, needs_cuda, needs_triton
from commands import SMALL, assert_same_run, hook, metrics, read_json, run, spawn
from test_ops import inputs, with_gradients
from torch.testing import assert_close

import magna_scale
from magna_scale import MAGNA, GraphDataModule
from magna_scale.inference.exact.budget import Budget, Sizes, holding_bytes, working_bytes
from magna_scale.inference.exact.in_memory import exact_logits

pytestmark = [needs_cuda, needs_triton, pytest.mark.triton]
FIT = f"fit {SMALL} --trainer.accelerator cuda --trainer.devices 1 --trainer.default_root_dir run"


@pytest.fixture(autouse=True)
def small_chunks():
    """These tests keep the real chunk size."""


def test_a_hub_of_20_000_edges_matches_the_cpu_and_repeats_exactly():
    edge_index = torch.randint(5000, (2, 100_000))
    edge_index[1, :20_000], edge_index[0, -20_000:] = 7, 9
    tensors = inputs(5000, 100_000, 8, 32)
    first, second = (with_gradients(attention_diffusion, tensors, edge_index, backend="triton") for _ in range(2))
    assert_close(first, second, rtol=0, atol=0)
    expected = with_gradients(attention_diffusion, tensors, edge_index, torch.float64, backend="numba")
    assert_close(first, expected, check_dtype=False, rtol=1e-3, atol=1e-3)


def test_offsets_past_32_bits():
    if torch.cuda.mem_get_info()[0] < 24e9:
        pytest.skip("needs 24 GB of free GPU memory")
    nodes = 2**23 + 2  # of 256 floats each
    value, scores = torch.zeros(nodes, 8, 32, device="cuda"), torch.zeros(nodes, 8, device="cuda")
    value[-1] = 1
    edge_index = torch.tensor([[nodes - 1], [nodes - 2]], device="cuda")
    out = magna_scale.attention_diffusion(value, scores, scores, edge_index, hops=1, alpha=0.25)
    assert out[-3:].mean((1, 2)).tolist() == [0, 0.75, 0.25]


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("resident", [True, False])
def test_a_training_step_never_waits_for_the_gpu(precision, resident):
    flags = f"--trainer.precision {precision} --data.features_on_gpu {resident} --data.direction_as_relation true"
    run(f"{FIT} {flags} --model.network.top_k 5 {hook('ForbidWaiting')}")
    assert len(metrics("run")) == 3


def test_exact_inference_keeps_to_its_budget():
    graph, nodes = GraphDataModule().graph, np.arange(6000)
    network, sizes = MAGNA(16, 512, 2, 5).eval(), Sizes(6000, len(graph.store.col), 6000, 6000, 200)
    expected = exact_logits(network, graph, nodes, 200)[1]
    exact_logits(network.cuda(), graph, nodes, 200)  # cuBLAS takes its workspace once
    least = working_bytes(network, sizes)
    for budget in (least // 2, least, least + holding_bytes(network, sizes)):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        logits = exact_logits(network, graph, nodes, 200, budget=Budget(gpu_bytes=budget))[1].cpu()
        assert torch.cuda.max_memory_allocated() - before <= budget
        assert_close(logits, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_two_gpus_train_resume_and_score_as_one_does():
    fit = f"{FIT} --trainer.devices 2"
    spawn(f"{fit} --trainer.default_root_dir unbroken")
    spawn(f"{fit} {hook('Signal', name='SIGTERM', step=4, rank=1)}", 143)
    spawn(fit)
    assert_same_run("run", "unbroken")
    for devices in (1, 2):
        spawn(f"test --ckpt_path run/checkpoints/best.ckpt --trainer.devices {devices} --out {devices}.json")
    assert read_json("2.json")["accuracy"] == read_json("1.json")["accuracy"]
