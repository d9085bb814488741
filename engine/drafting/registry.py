"""Every proposer, a line each. The settings, the start-up checks, the worker and the metrics all read this table.

A proposer's file is imported only where it runs, since routers and schedulers must not load torch.
"""

import pkgutil
from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple

from engine.protocol import ProposerName

MODEL_LABEL = "model"  # a replica has at most one proposer whose guesses cost a pass, and all of them go by this


class Loads(Enum):
    """What a proposer needs in memory. With weights a guess costs a pass, and without them next to nothing."""

    NOTHING = auto()  # it makes a `Proposer` from the plan and the vocabulary
    TARGET = auto()  # it is a `DraftLoader` whose weights come from the target
    CHECKPOINT = auto()  # it is a `DraftLoader` of the checkpoint that `model` names
    EITHER = auto()  # it is a `DraftLoader` of a part of the target's checkpoint, unless `model` names another


class Entry(NamedTuple):
    path: str  # `module:name`, within `engine.drafting.proposers`
    methods: tuple[str, ...] = ()  # the values of `method` that turn it on beside `auto`; empty is all but `none`
    label: ProposerName = MODEL_LABEL  # in metrics and replies
    loads: Loads = Loads.NOTHING

    def load(self) -> Callable[..., Any]:
        return pkgutil.resolve_name(f"engine.drafting.proposers.{self.path}")


# Of proposers that agree on a token, the first has the credit, unless a later one is clearly surer.
# Of loaders that claim a checkpoint, the last has it.
PROPOSERS = (
    Entry("prediction:create", label="prediction"),
    Entry("grammar:create", label="grammar"),
    Entry("lookup:create", ("ngram", "suffix", "recycling"), "lookup"),
    Entry("recycling:create", ("recycling",), "recycling"),
    Entry("model:ModelLoader", ("draft_model",), loads=Loads.CHECKPOINT),
    Entry("self_draft:SelfLoader", ("self",), loads=Loads.TARGET),
    Entry("mtp.loader:MtpLoader", ("mtp",), loads=Loads.EITHER),
    Entry("eagle.loader:EagleLoader", ("eagle3",), loads=Loads.CHECKPOINT),
    Entry("dflash.loader:DFlashLoader", ("dflash",), loads=Loads.CHECKPOINT),
)

METHODS = ("auto", "none", *dict.fromkeys(method for entry in PROPOSERS for method in entry.methods))
LABELS = tuple(dict.fromkeys(entry.label for entry in PROPOSERS))


def turned_on(method: str) -> list[Entry]:
    if method == "none":
        return []
    return [entry for entry in PROPOSERS if method in ("auto", *entry.methods) or not entry.methods]
