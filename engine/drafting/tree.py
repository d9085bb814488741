"""A draft's nodes, and their order among the rows of the target's pass."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from engine.drafting.interface import Path
from engine.drafting.offers import Guesses, Offer
from engine.protocol import ProposerName
from forerun_kernels.protocol import MAX_DETOUR
from forerun_kernels.sampling import SampleRow

ROOT = -1


@dataclass(slots=True, eq=False)
class Node:
    path: Path = ()
    proposer: ProposerName = ""
    reach: float = 1.0  # the chance that its whole path is accepted
    lead: float = 1.0  # the part of that which rests on free guesses alone, since the draft model last spoke
    row: SampleRow | None = None  # once the request has stood here
    guessed: list[Guesses] | None = None  # once the free proposers have been asked here
    heard: bool = False  # the draft model has been asked here
    hint: float = 0.0  # the chance of the best guess at the next token
    offers: Sequence[Offer] = ()  # that could become children
    children: dict[int, "Node"] = field(default_factory=dict)  # by token, in the draft or once considered for it


class Tree:
    """The nodes below the root, depth first and with the weightiest child first.

    So the likeliest path lies in the slots that plain decoding would use, and a chain is laid out as one.
    """

    def __init__(self, chosen: Sequence[Node] = ()) -> None:
        """Parents come before their children."""
        self.nodes: list[Node] = []
        self.parents: list[int] = []
        self._index: dict[tuple[int, int], int] = {}
        if chosen:
            self._lay_out(chosen)

    def __len__(self) -> int:
        return len(self.nodes)

    @property
    def is_chain(self) -> bool:
        return not self.nodes or len(self.nodes[-1].path) == len(self.nodes)

    @property
    def depth(self) -> int:
        return max((len(node.path) for node in self.nodes), default=0)

    def child(self, parent: int, token: int) -> int | None:
        return self._index.get((parent, token))

    def drafted_by(self, accepted: Sequence[int]) -> tuple[ProposerName, ...]:
        """One for each level: of the accepted nodes, and below them of the deepest branch. It must have a node."""
        branch = [max(range(len(self.nodes)), key=lambda index: len(self.nodes[index].path))]
        while self.parents[branch[-1]] != ROOT:
            branch.append(self.parents[branch[-1]])
        return tuple(self.nodes[index].proposer for index in (*accepted, *branch[::-1][len(accepted) :]))

    def _lay_out(self, chosen: Sequence[Node]) -> None:
        weights = {node: node.reach for node in chosen}
        below: dict[Path, list[Node]] = {}
        for node in reversed(chosen):
            weights[node] += sum(weights[child] for child in below.get(node.path, ()))
            below.setdefault(node.path[:-1], []).append(node)
        stack = [(node, ROOT, 0) for node in sorted(below[()], key=weights.__getitem__)]
        while stack:
            node, parent, detour = stack.pop()
            index = len(self.nodes)
            detour += len(node.path) != index + 1
            if detour <= MAX_DETOUR:
                self.nodes.append(node)
                self.parents.append(parent)
                self._index[parent, node.path[-1]] = index
                stack += ((child, index, detour) for child in sorted(below.get(node.path, ()), key=weights.__getitem__))
