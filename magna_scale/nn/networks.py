"""Building the network that a config names, which may be a user's own class."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pkgutil import resolve_name
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from magna_scale.errors import InputError

# The network's arguments that come from the data, and the attribute of the data settings that gives each.
FROM_DATA = {"in_channels": "num_features", "out_channels": "num_classes", "num_relations": "num_relations"}


def build_network(description: dict[str, Any] | None) -> nn.Module:
    if description is None:
        raise InputError("The checkpoint does not say how to build its network; pass network=... as well.")
    try:
        kind = resolve_name(description["class_path"])
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"The network {description['class_path']} cannot be imported ({error}); add its folder to PYTHONPATH."
        ) from error
    if not issubclass(kind, nn.Module):
        raise InputError(f"The network {description['class_path']} is no torch module; pass network=...")
    return kind(**description["init_args"], **description.get("dict_kwargs", {}))


def uncompiled(network: nn.Module) -> nn.Module:
    """The module that torch.compile wrapped, if it did."""
    return getattr(network, "_orig_mod", network)


def is_ours(network: nn.Module) -> bool:
    return type(network).__module__.startswith("magna_scale.")


def edge_dim_of(network: nn.Module) -> int | None:
    network = uncompiled(network)
    edge_dim = next(filter(None, (getattr(module, "edge_dim", None) for module in network.modules())), None)
    return edge_dim if edge_dim and "edge_attr" in inspect.signature(network.forward).parameters else None


def takes_edge_features(network: nn.Module) -> bool:
    """Any other network is run without them."""
    return edge_dim_of(network) is not None


@contextmanager
def evaluating(network: nn.Module) -> Iterator[None]:
    """Eval mode without gradients. Afterwards each module has the mode that it had."""
    modes = {module: module.training for module in network.modules()}
    network.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training


def accepted_sizes(class_path: str, sizes: dict[str, int]) -> dict[str, int]:
    """A network that has other names for its input and output widths gets those from the config."""
    parameters = _parameters(class_path)
    sizes = {name: size for name, size in sizes.items() if name != "edge_dim" or name in parameters}
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return sizes
    return {name: size for name, size in sizes.items() if name in parameters or name == "num_relations"}


def checked_network(class_path: str, arguments: dict[str, Any]) -> nn.Module:
    try:
        network = build_network({"class_path": class_path, "init_args": arguments})
    except Exception as error:
        # jsonargparse gives None to a required argument that has no annotation, and some classes can do with that.
        required = [name for name, each in _parameters(class_path).items() if each.default is each.empty]
        if unset := [f"model.network.{name}" for name in required if name in arguments and arguments[name] is None]:
            raise InputError(f"{class_path} cannot be built ({error}); set {' and '.join(unset)}.") from error
        raise
    try:
        inspect.signature(network.forward).bind_partial("x", "edge_index")
    except TypeError as error:
        raise InputError(f"{class_path} is called with two tensors; give it forward(x, edge_index).") from error
    return network


def materialize(network: nn.Module, num_features: int, relations: bool) -> None:
    """Give shapes to lazy layers, such as ``GCNConv(-1, 16)``. DDP and checkpoints need them before the first batch."""
    if not any(map(is_lazy, network.parameters())):
        return
    caching = [module for module in network.modules() if getattr(module, "cached", False) is True]
    for module in caching:  # PyG's layers would keep these edges for good
        vars(module)["cached"] = False
    types = {"edge_type": torch.zeros(2, dtype=torch.long)} if relations else {}
    if edge_dim := edge_dim_of(network):
        types["edge_attr"] = torch.ones(2, max(edge_dim, 1))
    with evaluating(network):
        network(torch.ones(2, num_features), torch.tensor([[0, 1], [1, 0]]), **types)
    for module in caching:
        vars(module)["cached"] = True


def _parameters(class_path: str) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(resolve_name(class_path).__init__).parameters
