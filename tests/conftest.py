import gc
import ipaddress
import os
import socket
from pathlib import Path
from unittest import mock

import pytest
import torch

# One cache of compiled kernels for all the tests' processes. SLURM's tasks would otherwise start one of their own.
os.environ.setdefault("NUMBA_CACHE_DIR", str(Path(__file__).parent.parent / ".pytest_cache/numba"))
# The graphs are tiny, and each worker has one core. Tests of the kernels take `two_threads`.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when the kernels are defined

# One worker compiles the kernels of training, for all later processes, while the other has tests that need few of them.
LONGEST = ["test_slurm", "test_resume", "test_gpu_path", "test_resolve", "test_ops", "test_gpu_commands", "test_cli"]
LONGEST += ["test_distributed", "test_leaderboard", "test_streaming", "test_no_leaks", "test_targets", "test_own_graph"]


def pytest_collection_modifyitems(items):
    """The longest files start first, so that neither worker is left with one at the end."""
    items.sort(key=lambda item: LONGEST.index(item.path.stem) if item.path.stem in LONGEST else len(LONGEST))


def pytest_collection_finish():
    """Spare each later garbage collection the imported libraries."""
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def no_fsync():
    """No file needs to outlast a power cut."""
    with mock.patch("os.fsync"):
        yield


@pytest.fixture(scope="session")
def small_graph(tmp_path_factory):
    """Flags for a demo graph of 300 nodes, with six steps an epoch."""
    from magna_scale import GraphDataModule

    with mock.patch("magna_scale.readers.demo.NODES", 300):
        store = GraphDataModule(store_dir=tmp_path_factory.mktemp("small_graph")).graph.store
    return f"--data.dataset {store.path} --data.sampler.batch_size 25"


@pytest.fixture(autouse=True)
def small_chunks(request, monkeypatch):
    """Let the Triton kernels treat the rows of small graphs as hubs."""
    if request.node.get_closest_marker("triton"):
        monkeypatch.setattr("magna_scale.ops.gpu.rows.CHUNK", 16)


@pytest.fixture(autouse=True)
def no_race(request, monkeypatch):
    """A race takes seconds, so in this process ``auto`` holds one only for the tests that are marked."""
    if not request.node.get_closest_marker("race"):
        monkeypatch.setattr("magna_scale.training.race.FEWEST_STEPS", 10**9)
        monkeypatch.setattr("magna_scale.settings.auto.MOST_STEPS", 200)


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    """Fail any test that looks up a host other than this one."""
    resolve = socket.getaddrinfo

    def guarded(host, *args, **kwargs):
        if host != "localhost" and not (host[0].isdigit() and ipaddress.ip_address(host).is_loopback):
            pytest.fail(f"the test tried to reach {host}")
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture(autouse=True)
def no_real_scontrol(request, monkeypatch):
    """Outside the tests' own cluster, it would look for the machine's."""
    if request.path.stem != "test_slurm":
        monkeypatch.setenv("PATH", str(Path(__file__).parent / "stubs"), prepend=os.pathsep)


@pytest.fixture(autouse=True)
def one_rank_in_this_process(monkeypatch):
    """Lightning starts further ranks by running the process's command again, which here is pytest."""
    launcher = "pytorch_lightning.strategies.launchers.subprocess_script._SubprocessScriptLauncher"
    remedy = "pass --trainer.devices 1, or run it with commands.spawn or forks.fork"
    monkeypatch.setattr(f"{launcher}._call_children_scripts", lambda _: pytest.fail(f"several ranks: {remedy}"))


@pytest.fixture(autouse=True)
def clean_start(tmp_path, monkeypatch):
    """Each test has a fixed seed and an empty working directory, and leaves no variable behind."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    environment = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(environment)


@pytest.fixture
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


@pytest.fixture
def real_data():
    folder = os.environ.get("MAGNA_SCALE_TEST_DATA")
    if not folder:
        pytest.skip("MAGNA_SCALE_TEST_DATA does not name a folder of real graphs (docs/development.md)")
    return Path(folder)
