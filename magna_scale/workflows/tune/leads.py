"""The trials with which a search carries on from the race: its runners-up in full, and steps from the best so far."""

from collections.abc import Callable, Sequence
from functools import partial

from magna_scale.settings.auto import Entrant
from magna_scale.settings.keys import AUTO_KEYS, AUTO_KEYS_OF_MAGNA, Settings
from magna_scale.workflows.tune.space import as_text

Flags = dict[str, str]
Lead = Callable[[Flags], Flags]  # from the flags of the best trial so far to those of the next

RUNNERS_UP = 2
# A key, its factor, and the highest value that it may get.
DEEPER = "model.network.num_layers", 2, 24
STEPS = (
    DEEPER,
    ("optimizer.lr", 0.5, 1),
    ("model.network.dropout", 1.4, 0.7),
    ("model.network.hidden_channels", 2, 256),
    ("model.network.dropout", 0.5, 1),
    DEEPER,
)


def runners_up(ranked: Sequence[Entrant]) -> list[Flags]:
    """Each as its changes to the winner, which is the first."""
    winner, *others = (each.settings for each in ranked if each.may_win)
    keys = [key for key in (*AUTO_KEYS, *AUTO_KEYS_OF_MAGNA) if key in winner]
    return [{key: as_text(each[key]) for key in keys if each[key] != winner[key]} for each in others[:RUNNERS_UP]]


def leads(settings: Settings, rivals: list[Flags]) -> list[Lead]:
    first, *steps = (partial(_stepped, settings, *step) for step in STEPS if step[0] in settings)
    return [first, *(partial(_instead, flags) for flags in rivals), *steps]


def _instead(flags: Flags, best: Flags) -> Flags:
    return flags


def _stepped(settings: Settings, key: str, factor: float, highest: float, best: Flags) -> Flags:
    kind = type(settings[key])
    value = kind(best.get(key, settings[key]))
    stepped = round(value * factor, 4)
    return best | {key: as_text(kind(stepped))} if value != stepped <= highest else best
