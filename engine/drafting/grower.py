"""Grows the drafts of a batch, always by the node that is likeliest to be reached.

A pass of the draft model changes the chances, so after each the nodes are chosen afresh.
"""

import heapq
from collections.abc import Sequence
from itertools import count

from engine.drafting.acceptance import Acceptance
from engine.drafting.consulting import Consultant
from engine.drafting.containment import contained
from engine.drafting.controller import LengthController
from engine.drafting.draft import Draft
from engine.drafting.interface import Context, Labelled
from engine.drafting.tree import Node


class Grower:
    def __init__(
        self, proposers: Sequence[Labelled], consultant: Consultant | None, controller: LengthController, branches: bool
    ) -> None:
        self._proposers = proposers
        self._consultant = consultant
        self._controller = controller
        self._branches = branches
        self._acceptance = Acceptance()

    def begin(self, context: Context) -> Draft:
        guessers = []
        for label, proposer in self._proposers:
            with contained("Request %r goes without %s, which failed to begin.", context.request.id, label):
                if guesser := proposer.begin(context):
                    guessers.append((label, guesser))
        return Draft(context, guessers, Acceptance(self._acceptance), self._branches)

    def end(self, context: Context) -> None:
        for label, proposer in self._proposers:
            with contained("The proposer %s failed at the end of request %r.", label, context.request.id):
                proposer.end(context)

    def plant(self, drafts: Sequence[Draft]) -> None:
        """Guess at the roots of drafts that have been restarted with room for a node."""
        for draft in drafts:
            draft.gather(draft.root, 0.0)

    def grow(self, drafts: Sequence[Draft]) -> None:
        """Fill drafts that have been planted."""
        if consultant := self._consultant:
            consultant.begin_step(drafts)
            held_back = self._choose(drafts, consultant.least_lead)
            while consultant.consult(drafts):
                held_back = self._choose(drafts, consultant.least_lead)
            if not held_back:
                return
        self._choose(drafts, 0.0)

    def _choose(self, drafts: Sequence[Draft], least_lead: float) -> bool:
        """Returns whether a node was left a leaf, as the draft model's next pass would probably displace it."""
        controller, consultant, order = self._controller, self._consultant, count()
        controller.reopen()
        least_reach, held_back = controller.least_reach, False
        queue: list[tuple[float, int, Draft, Node, int]] = []

        def line_up(draft: Draft, parent: Node, rank: int) -> None:
            if rank < len(parent.offers):
                heapq.heappush(queue, (-parent.reach * parent.offers[rank].chance, next(order), draft, parent, rank))

        for draft in drafts:
            draft.chosen.clear()
            line_up(draft, draft.root, 0)
        while queue:
            _, _, draft, parent, rank = heapq.heappop(queue)
            if draft.is_full or not controller.buy_row(draft, parent, parent.offers[rank].chance):
                continue
            node = draft.choose(parent, parent.offers[rank])
            line_up(draft, parent, rank + 1)
            if len(node.path) == draft.most_depth:
                continue
            if node.lead < least_lead:
                held_back = True
                continue
            draft.gather(node, least_reach)
            if consultant:
                consultant.hear_block(draft, node)
            line_up(draft, node, 0)
        return held_back
