"""Pretend GPUs, for testing where tensors live on a machine that has none.

    python tests/pretend_gpus.py fit --trainer.devices 2      # any command, on a machine with two of them

Every tensor stays in the host's memory and keeps its real values, and a label on its storage says which GPU it is on.
These are errors, as they are under CUDA and NCCL:

- an operation on tensors of two devices, or with a random generator of another device;
- giving a GPU's tensor to NumPy, and so to a numba kernel;
- giving NCCL a tensor that is not on the rank's own GPU;
- loading a GPU's saved tensor, without ``map_location``, in a process that has no such GPU.

Reading what another stream has written, before waiting for its event, is an error too, where CUDA would race.
``LOG`` notes whatever would make the host wait, every upload and every collective.

The reference backend stands in for the Triton kernels, the CPU's autocast for CUDA's, and gloo for NCCL.
Nothing here knows of time, or of running out of memory.
"""

import itertools
import sys
import threading
from contextlib import contextmanager
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from pytorch_lightning.strategies import DDPStrategy
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from magna_scale.cli import main
from magna_scale.ops import backends, reference

aten = torch.ops.aten
CPU = torch.device("cpu")
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# These return a number, or a tensor whose size depends on the values.
READING = {aten._local_scalar_dense, aten.item, aten.is_nonzero, aten.equal, aten.allclose, aten.nonzero}
READING |= {aten.masked_select, aten.bincount, aten._unique2, aten.unique_dim, aten.unique_consecutive}


class Entry(NamedTuple):
    kind: str  # wait, upload, nccl or gloo
    name: str
    bytes: int = 0


LOG: list[Entry] = []


class Stream:
    """An event is a stream and a moment, and so is the ``written`` mark of a storage."""

    def __init__(self, *_):
        self.awaited = {}  # up to which moment, for each other stream

    def record_event(self):
        return self, next(MOMENTS)

    def wait_event(self, event):
        stream, moment = event
        self.awaited[stream] = max(moment, self.awaited.get(stream, 0))

    def may_read(self, tensor):
        stream, moment = getattr(storage_of(tensor), "written", (self, 0))
        return stream in (self, DEFAULT_STREAM) or moment < self.awaited.get(stream, 0)


MOMENTS, DEFAULT_STREAM = itertools.count(), Stream()


class Current(threading.local):
    gpu, stream = 0, DEFAULT_STREAM


CURRENT = Current()


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.place = resolve(device)


class Autocast(torch.autocast):
    def __init__(self, device_type, *args, **options):
        super().__init__("cpu", *args, **options)


def resolve(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    return torch.device("cuda", CURRENT.gpu) if device.type == "cuda" and device.index is None else device


def storage_of(tensor):
    with torch._C.DisableTorchFunction():
        if tensor.is_sparse_csr:
            with _disable_current_modes():
                return tensor.values().untyped_storage()
        return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()


def device_of(tensor):
    with torch._C.DisableTorchFunction():
        real = torch._C.TensorBase.device.__get__(tensor)
        return getattr(storage_of(tensor), "gpu", real) if not tensor.is_sparse else real


def put_on(device, tensor):
    if device.type == "cuda":
        storage = storage_of(tensor)
        storage.gpu, storage.written = device, CURRENT.stream.record_event()
    elif hasattr(storage := storage_of(tensor), "gpu"):
        del storage.gpu
    return tensor


def tensors_in(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, Tensor)]


def note_copy(source, device, non_blocking):
    """Only a copy from pinned memory, with ``non_blocking``, leaves the host free."""
    if source.is_cuda and device.type == "cpu":
        LOG.append(Entry("wait", "download"))
    elif device.type == "cuda" and not source.is_cuda:
        LOG.append(
            Entry(
                "upload",
                f"{source.dtype} {list(source.shape)}",
                (source.values() if source.is_sparse_csr else source).nbytes,
            )
        )
        if not (non_blocking and hasattr(storage_of(source), "pinned")):
            LOG.append(Entry("wait", "upload"))


def to(tensor, *args, copy=False, **options):
    if args and isinstance(args[0], Tensor):
        args = args[0].device, args[0].dtype, *args[1:]
    device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **options)
    device = tensor.device if device is None else resolve(device)
    if device == tensor.device:
        return torch._C.TensorBase.to(tensor, dtype or tensor.dtype, copy=copy)
    note_copy(tensor, device, non_blocking)
    return put_on(device, torch._C.TensorBase.to(tensor, dtype or tensor.dtype, copy=True))


def numpy(tensor, *, force=False):
    if tensor.is_cuda and not force:
        raise TypeError(f"can't convert {tensor.device} device type tensor to numpy")
    return torch._C.TensorBase.numpy(tensor.cpu(), force=force)


def pin_memory(tensor):
    if tensor.is_cuda:
        raise RuntimeError("only dense CPU tensors can be pinned")
    pinned = tensor.clone()
    storage_of(pinned).pinned = True
    return pinned


class Constructors(TorchFunctionMode):
    """Makes on the CPU what is asked for on a GPU, before torch looks for a driver."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        options = dict(kwargs or {})
        if function is torch.as_tensor and isinstance(args[0], Tensor):
            return to(args[0], device=options.get("device"), dtype=options.get("dtype"))
        if options.get("device") is None or function in (torch.device, torch._C._nn._parse_to):
            return function(*args, **options)
        device, generator = resolve(options["device"]), options.get("generator")
        if generator is not None and getattr(generator, "place", CPU).type != device.type:
            raise RuntimeError(f"Expected a '{device.type}' device type for generator")
        result = function(*args, **{**options, "device": CPU if device.type == "cuda" else device})
        if function in (torch.tensor, torch.as_tensor) and device.type == "cuda":
            LOG.append(Entry("wait", "upload"))
        return put_on(device, result)


class Operations(TorchDispatchMode):
    """Checks the devices of each operation's inputs, and puts its outputs on theirs."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        options, kind = kwargs or {}, operation.overloadpacket
        if operation.namespace == "c10d":
            check_collective(kind, args)
            return operation(*args, **options)
        # DDP's C++ side makes its buckets without a label, and passes them as ``out``.
        inputs = tensors_in(args, [value for name, value in options.items() if name != "out"])
        if not all(map(CURRENT.stream.may_read, inputs)):
            raise RuntimeError(f"{operation} reads what another stream wrote, without waiting for its event")
        waits = kind in READING or (kind is aten.repeat_interleave and options.get("output_size") is None)
        if kind is aten.copy_:
            if not hasattr(storage_of(args[1]), "bucket"):
                note_copy(args[1], args[0].device, len(args) > 2 and args[2])
            inputs = inputs[:1]
        elif kind in INDEXING and args[0].is_cuda:  # its indices may be on the CPU
            waits = any(index.is_cpu or index.dtype == torch.bool for index in tensors_in(args[1]))
            inputs = [each for each in inputs if each.is_cuda] + tensors_in(args[2:])
        devices = {each.device for each in inputs if each.is_cuda or each.dim()}  # a CPU's scalar goes anywhere
        if len(devices) > 1 and kind is not aten._has_compatible_shallow_copy_type:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {operation} got {devices}")
        result = operation(*args, **options)
        if gpu := next((device for device in devices if device.type == "cuda"), None):
            LOG.extend([Entry("wait", kind.__name__)] * waits)
            for each in tensors_in(result):
                put_on(gpu, each)
        return result


def check_collective(kind, args):
    group = next(dist.ProcessGroup.unbox(each) for each in args if isinstance(each, torch.ScriptObject))
    name, tensors = kind.__name__.strip("_"), tensors_in(args)
    if group.group_desc == "DDP":
        LOG.append(Entry("nccl", f"DDP {name}"))
        for bucket in tensors:
            storage_of(bucket).bucket = True
    elif group is not dist.group.WORLD:
        LOG.append(Entry("gloo", name))
    elif name == "barrier":
        LOG.extend([Entry("nccl", name), Entry("wait", name)])
    else:
        LOG.append(Entry("nccl", name))
        for device in {each.device for each in tensors} - {resolve("cuda")}:
            if device == CPU:
                raise RuntimeError(f"No backend type associated with device type cpu, in {name}")
            raise RuntimeError(f"{name} got a tensor on {device}, and this rank has {resolve('cuda')}")


@contextmanager
def using(stream):
    previous, CURRENT.stream = CURRENT.stream, stream
    try:
        yield
    finally:
        CURRENT.stream = previous


@contextmanager
def pretend_gpus(count=1, free_bytes=80e9):
    """Inside, this process has ``count`` GPUs. Gives the empty ``LOG``."""
    with pytest.MonkeyPatch.context() as patch:
        _patch_tensors(patch)
        _patch_cuda(patch, count, int(free_bytes))
        _patch_distributed(patch)
        run_thread, earlier = threading.Thread.run, set(threading.enumerate())

        def run_checked(thread):  # modes hold for one thread
            with Constructors(), Operations():
                run_thread(thread)

        patch.setattr(threading.Thread, "run", run_checked)
        patch.setattr(backends, "import_module", lambda _: reference)
        backends.choose.cache_clear()
        LOG.clear()
        CURRENT.gpu = 0
        try:
            with Constructors(), Operations():
                yield LOG
        finally:
            for thread in set(threading.enumerate()) - earlier:
                thread.join(0.5)  # a sampling thread may be finishing a batch, or be idle for good
            backends.choose.cache_clear()


def _patch_tensors(patch):
    members = {
        "device": property(device_of),
        "is_cuda": property(lambda tensor: device_of(tensor).type == "cuda"),
        "is_cpu": property(lambda tensor: device_of(tensor).type == "cpu"),
        "to": to,
        "cpu": lambda tensor: to(tensor, CPU),
        "cuda": lambda tensor, device="cuda": to(tensor, device),
        "type_as": lambda tensor, other: to(tensor, other),
        "numpy": numpy,
        "tolist": lambda tensor: torch._C.TensorBase.tolist(tensor.cpu()),
        "pin_memory": pin_memory,
        "record_stream": lambda tensor, stream: None,
    }
    for name, member in members.items():
        patch.setattr(Tensor, name, member)
    group = torch._C._group_tensors_by_device_and_dtype

    def group_by_label(*args):  # the C++ side sees only the CPU
        return {(found[0][0][0].device, dtype): found for (_, dtype), found in group(*args).items()}

    run_backward = torch.autograd._engine_run_backward

    def backward(*args, **options):  # a mode is off while it handles a call, and backward() is one
        with Constructors():
            return run_backward(*args, **options)

    patch.setattr(torch.autograd, "_engine_run_backward", backward)
    patch.setattr(torch._C, "_group_tensors_by_device_and_dtype", group_by_label)
    patch.setattr(torch, "Generator", Generator)
    patch.setattr(torch, "autocast", Autocast)

    def tag(storage):
        return str(storage.gpu) if hasattr(storage, "gpu") else None

    def restore(storage, location):
        if location.startswith("cuda"):
            storage.gpu = resolve(location)
            return storage
        return None

    patch.setattr(torch.serialization, "_package_registry", [(0, tag, restore), *torch.serialization._package_registry])


def _patch_cuda(patch, count, free_bytes):
    def set_device(device):
        if not 0 <= resolve(device).index < count:
            raise RuntimeError(f"invalid device ordinal: {device}")
        CURRENT.gpu = resolve(device).index

    properties = SimpleNamespace(name="Pretend GPU", total_memory=80 * 2**30, major=9, minor=0)
    functions = {
        "is_available": lambda: True,
        "device_count": lambda: count,
        "set_device": set_device,
        "current_device": lambda: CURRENT.gpu,
        "get_device_properties": lambda *_: properties,
        "mem_get_info": lambda *_: (free_bytes, properties.total_memory),
        "is_bf16_supported": lambda **_: True,
        "is_current_stream_capturing": lambda: False,
        "synchronize": lambda *_: LOG.append(Entry("wait", "synchronize")),
        "Stream": Stream,
        "stream": using,
        "current_stream": lambda *_: CURRENT.stream,
        "manual_seed": torch.default_generator.manual_seed,  # which draws their numbers too
        "get_rng_state_all": list,
        "set_rng_state_all": lambda states: None,
    }
    for name, function in functions.items():
        patch.setattr(torch.cuda, name, function)


def _patch_distributed(patch):
    connect = dist.init_process_group

    def wrap(strategy, model):
        return DistributedDataParallel(model, process_group=dist.new_group(group_desc="DDP"))

    def device_for_objects(group=None):
        return "cuda" if group in (None, dist.group.WORLD) else "cpu"

    patch.setattr(dist, "init_process_group", lambda backend, device_id=None, **options: connect("gloo", **options))
    patch.setattr(dist, "get_backend", lambda group=None: "nccl")
    patch.setattr(dist.distributed_c10d, "_get_object_coll_device", device_for_objects)
    patch.setattr(torch.cuda.nccl, "version", lambda: (2, 0, 0))
    patch.setattr(DDPStrategy, "_setup_model", wrap)


if __name__ == "__main__":
    with pretend_gpus(2):
        sys.exit(main())
