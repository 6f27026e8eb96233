"""The pretend GPUs catch what real ones would. Otherwise the tests that run on them would prove nothing."""

import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from pretend_gpus import pretend_gpus

from magna_scale import attention_diffusion


def in_a_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def before_its_event(_):
    with torch.cuda.stream(torch.cuda.Stream()):
        uploaded = torch.ones(3).cuda()
    return uploaded + 1


MIX_UPS = {
    "with the CPU": (lambda x: x + torch.ones(3), "same device"),
    "with another GPU": (lambda x: torch.cat([x, x.to("cuda:1")]), "same device"),
    "in a later result": (lambda x: (x * 2).exp()[1:].clone() @ torch.ones(2), "same device"),
    "in a gradient": (lambda x: torch.autograd.grad(x.requires_grad_().exp().sum(), x)[0] + torch.ones(3), "same dev"),
    "in a module": (lambda x: torch.nn.Linear(3, 3)(x), "same device"),
    "as an index of the CPU's": (lambda x: torch.ones(3)[x.long()], "same device"),
    "in a thread": (lambda x: in_a_thread(lambda: x + torch.ones(3)), "same device"),
    "with NumPy": (lambda x: x.numpy(), "to numpy"),
    "with a generator": (lambda x: torch.rand(3, generator=torch.Generator(), device=x.device), "generator"),
    "between streams": (before_its_event, "without waiting"),
}


@pytest.mark.parametrize(("mistake", "message"), MIX_UPS.values(), ids=MIX_UPS)
def test_a_mix_up_is_caught(mistake, message):
    with pretend_gpus(2), pytest.raises((RuntimeError, TypeError), match=message):
        mistake(torch.ones(3, device="cuda"))


@pytest.mark.parametrize(
    ("work", "waits"),
    [
        (lambda x: (x * torch.tensor(2.0)).sum(), 0),
        (lambda x: torch.ones(3).pin_memory().to(x.device, non_blocking=True), 0),
        (lambda x: torch.ones(3).to(x.device, non_blocking=True), 1),
        (lambda x: torch.tensor(1.0, device=x.device), 1),
        (lambda x: float(x[0]), 1),
        (lambda x: bool(x.any()), 1),
        (lambda x: x.tolist(), 1),
        (lambda x: x.cpu(), 1),
        (lambda x: x[x > 0], 1),
        (lambda x: x.nonzero(), 1),
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_waits_are_noted(work, waits, mode):
    with pretend_gpus() as log, mode():
        work(torch.ones(3, device="cuda"))
    assert [entry.kind for entry in log].count("wait") == waits


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_values_are_real_and_the_gpus_are_gone_afterwards():
    inputs, saved = (
        (torch.randn(9, 2, 4), torch.randn(9, 2), torch.randn(9, 2), torch.randint(9, (2, 30))),
        io.BytesIO(),
    )
    with pretend_gpus():
        out = attention_diffusion(*(tensor.cuda() for tensor in inputs))
        assert out.device == torch.device("cuda", 0)
        torch.save(out, saved)
    assert not torch.cuda.is_available()
    with pytest.raises(RuntimeError, match="deserialize object on a CUDA device"):
        torch.load(io.BytesIO(saved.getvalue()))
    torch.testing.assert_close(torch.load(io.BytesIO(saved.getvalue()), "cpu"), attention_diffusion(*inputs))
