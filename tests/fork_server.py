"""What the server of ``forks`` does once, so that no forked process has to."""

import gc
from importlib import import_module

from numba.core.registry import cpu_target

for module in ("magna_scale.training.fit", "torch_geometric", "pretend_gpus"):
    import_module(module)
cpu_target.target_context.refresh()  # numba would do this for a process's first kernel
gc.freeze()  # a collection in a forked process would copy all of these objects' pages
