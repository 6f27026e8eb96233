"""Building, loading and calling any network that a config names, which may be a user's own class."""

import inspect
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pkgutil import resolve_name
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from magna_scale.errors import InputError
from magna_scale.nn.scaling import restore_scaler, without_scaler

SIZES = ("in_channels", "out_channels", "num_relations")  # the arguments that only the graph can give
COMPILED = "_orig_mod."  # what torch.compile adds to the names of weights


def build_network(class_path: str, arguments: dict[str, Any], sizes: dict[str, int]) -> nn.Module:
    """The class gets those of the graph's ``sizes`` that it takes."""
    kind = _network_class(class_path)
    try:
        network = kind(**arguments | accepted_sizes(class_path, sizes))
    except Exception as error:
        # jsonargparse gives None to a required argument that has no annotation, and some classes can do with that.
        required = [name for name, each in _parameters(kind).items() if each.default is each.empty]
        unset = [f"model.network.{name}" for name in required if arguments.get(name, "") is None]
        if unset:
            raise InputError(f"{class_path} cannot be built ({error}); set {' and '.join(unset)}.") from error
        raise
    try:
        inspect.signature(network.forward).bind_partial("x", "edge_index")
    except TypeError as error:
        raise InputError(f"{class_path} is called with two tensors; give it forward(x, edge_index).") from error
    return network


def accepted_sizes(class_path: str, sizes: dict[str, int]) -> dict[str, int]:
    """A network that has other names for its widths gets those from the config. None may pass over relations."""
    parameters = _parameters(_network_class(class_path))
    accepted = {*parameters, "num_relations"}
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        accepted.update(SIZES)
    return {name: size for name, size in sizes.items() if name in accepted}


def materialize(network: nn.Module, sizes: dict[str, int]) -> None:
    """Give shapes to lazy layers, such as ``GCNConv(-1, 16)``. DDP and checkpoints need them before the first batch."""
    if not any(map(is_lazy, network.parameters())):
        return
    caching = [module for module in network.modules() if getattr(module, "cached", False) is True]
    for module in caching:  # PyG's layers would keep these edges for good
        vars(module)["cached"] = False
    keywords = {"edge_type": torch.zeros(2, dtype=torch.long)} if "num_relations" in sizes else {}
    edge_dim = edge_dim_of(network)
    if edge_dim is not None:
        keywords["edge_attr"] = torch.ones(2, max(edge_dim, 1))
    with evaluating(network):
        network(torch.ones(2, sizes["in_channels"]), torch.tensor([[0, 1], [1, 0]]), **keywords)
    for module in caching:
        vars(module)["cached"] = True


def load_weights(network: nn.Module, weights: Mapping[str, Any]) -> None:
    """``weights`` are named as in the LightningModule."""
    holder = nn.ModuleDict({"network": network})
    weights = named_like(weights, holder.state_dict())
    check_weights(weights, holder.state_dict())
    restore_scaler(network, weights, "")
    holder.load_state_dict(weights)


def named_like(weights: Mapping[str, Any], names: Iterable[str] = ()) -> OrderedDict[str, Any]:
    """``weights`` under those of ``names`` that differ only in what torch.compile adds, and otherwise without that."""
    wanted = {name.replace(COMPILED, ""): name for name in names}
    bare = {name.replace(COMPILED, ""): each for name, each in weights.items()}
    renamed = OrderedDict((wanted.get(name, name), each) for name, each in bare.items())
    vars(renamed).update(getattr(weights, "__dict__", {}))  # torch keeps the modules' versions there
    return renamed


def check_weights(saved: Mapping[str, Any], expected: Mapping[str, Any]) -> None:
    """Refuse weights that do not fit, naming the first that differs."""
    for name in without_scaler({**expected, **saved}):
        if name in saved and name in expected and is_lazy(expected[name]):  # it takes the saved shape
            continue
        ours = list(expected[name].shape) if name in expected else "absent"
        theirs = list(saved[name].shape) if name in saved else "absent"
        if ours != theirs:
            raise InputError(
                f"The checkpoint holds a network of another shape: {name} is {theirs} there and {ours} here. "
                "Leave out the model flags. If the class is your own, it must have the layers that it had then."
            )


def uncompiled(network: nn.Module) -> nn.Module:
    """The module that torch.compile wrapped, if it did."""
    return getattr(network, "_orig_mod", network)


def is_ours(network: nn.Module) -> bool:
    return type(network).__module__.startswith("magna_scale.")


def edge_dim_of(network: nn.Module) -> int | None:
    """How many features of an edge the network takes. With None, it is run without them."""
    network = uncompiled(network)
    edge_dim = next(filter(None, (getattr(module, "edge_dim", None) for module in network.modules())), None)
    return edge_dim if edge_dim and "edge_attr" in inspect.signature(network.forward).parameters else None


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


def _network_class(class_path: str) -> type[nn.Module]:
    try:
        kind = resolve_name(class_path)
    except (ImportError, AttributeError) as error:
        raise InputError(f"The network {class_path} cannot be imported ({error}); add it to PYTHONPATH.") from error
    if not issubclass(kind, nn.Module):
        raise InputError(f"The network {class_path} is no torch module; pass network=...")
    return kind


def _parameters(kind: type) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(kind.__init__).parameters  # type: ignore[misc]
