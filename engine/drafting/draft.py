"""One request's draft as it grows, and what its guesses teach once they are verified."""

import logging
from collections.abc import Sequence

from engine.drafting.acceptance import Acceptance
from engine.drafting.interface import Context, Guess, Guesser, Indexer
from engine.drafting.offers import Offer, merge, score
from engine.drafting.registry import MODEL_LABEL
from engine.drafting.tree import Node, Tree
from engine.protocol import ProposerName

logger = logging.getLogger("forerun")

_FIRST_MODEL_GUESS = "model"
_MODEL_PRIOR = 0.7


class Draft:
    def __init__(
        self, context: Context, guessers: Sequence[tuple[ProposerName, Guesser]], acceptance: Acceptance, branches: bool
    ) -> None:
        self.context = context
        self.branches = branches
        self._use(guessers)
        self._acceptance = acceptance
        self.restart(0, 0)

    def restart(self, most_depth: int, most_nodes: int, guesses: bool = True) -> None:
        """Without `guesses` the free proposers are not asked, and only a draft model can fill it."""
        self.guesses = guesses
        self.most_depth, self.most_nodes = min(most_depth, most_nodes), most_nodes
        self.root = Node()
        self.chosen: list[Node] = []  # in the order of their choice, so by falling reach
        self.position = len(self.context.tokens)
        self.model_rate = self._acceptance.chance(_FIRST_MODEL_GUESS, _MODEL_PRIOR)  # for this request

    @property
    def is_full(self) -> bool:
        return len(self.chosen) >= self.most_nodes

    def choose(self, parent: Node, offer: Offer) -> Node:
        if (node := parent.children.get(offer.token)) is None:
            node = parent.children[offer.token] = Node((*parent.path, offer.token))
        node.proposer, node.reach = offer.proposer, parent.reach * offer.chance
        node.lead = 1.0 if parent.heard else parent.lead * offer.chance
        self.chosen.append(node)
        return node

    def gather(self, node: Node, least_reach: float) -> None:
        """Ask the free proposers at a node, unless that is done or the grammar cannot get there."""
        if node.guessed is not None or not self._visit(node):
            return
        node.guessed = []
        for name, guesser in self._guessers if self.guesses else ():
            try:
                if guesses := guesser.guess():
                    node.guessed.append((name, guesses))
            except Exception:
                logger.exception("Drafting failed, so request %r goes on without %s.", self.context.request.id, name)
                self._use([entry for entry in self._guessers if entry[1] is not guesser])
        self._merge(node, least_reach)

    def hear_model(self, node: Node, guesses: Sequence[Guess], least_reach: float) -> None:
        assert node.guessed is not None
        node.heard = True
        if guesses:
            node.guessed.append((MODEL_LABEL, guesses))
            self._merge(node, least_reach)

    def finish(self) -> Tree:
        tree = Tree([node for node in self.chosen if node.row or self._visit(node)])
        self.context.seek(())
        return tree

    def learn(self, committed: Sequence[int]) -> None:
        """Every guess at a committed position counts, so free proposers are measured even while unused."""
        node: Node | None = self.root
        for token in committed:
            if node is None or node.guessed is None:
                break
            score(node.guessed, node.offers, self._acceptance, token)
            if node.guessed and node.guessed[-1][0] == MODEL_LABEL:
                self._acceptance.record(_FIRST_MODEL_GUESS, _MODEL_PRIOR, node.guessed[-1][1][0].token == token)
            node = node.children.get(token)
        self.root = Node()

    def _use(self, guessers: Sequence[tuple[ProposerName, Guesser]]) -> None:
        self._guessers = guessers
        self.indexers = [guesser for _, guesser in guessers if isinstance(guesser, Indexer)]

    def _visit(self, node: Node) -> bool:
        if not self.context.seek(node.path):
            return False
        node.row = self.context.sample_row()
        return True

    def _merge(self, node: Node, least_reach: float) -> None:
        if node.guessed and self.context.seek(node.path):
            least = least_reach / node.reach if least_reach else 0.0
            offers = merge(node.guessed, self._acceptance, least)
            node.hint = offers[0].chance if offers else 0.0
            # An end token needs no row of its own: the row before it yields it.
            ends = self.context.ends_with
            rivals = offers if self.branches else offers[:1]
            node.offers = [offer for offer in rivals if not ends(offer.token)]
