"""One request's part in one step: its rows of the batch, and the commit of what they yield."""

from collections.abc import Callable, Sequence

from torch import Tensor

from engine.drafting.tree import ROOT, Tree
from engine.errors import GrammarFailed
from engine.model.decoder import Span
from engine.model.inputs import Move
from engine.protocol import Finish, Logprobs, Output
from engine.worker.generation import Generation
from forerun_kernels.sampling import NO_TOKEN, Sampled, SampleRow

_NO_DRAFT = Tree()
_NOT_FINITE = "the model's logits are not finite; another --dtype may help"

Settle = Callable[[Generation, Sequence[int], Finish | None, Tree], int]
"""Hears of the committed tokens, and returns `Output.lookahead`."""


class Turn:
    def __init__(self, generation: Generation, limit: int) -> None:
        self.generation = generation
        self.tree = _NO_DRAFT
        self.ranked = 0  # how many of the likeliest tokens a proposer wants to see of each row that decodes
        self.kept: Sequence[int] = ()  # the tree's nodes that were committed, and now count as computed
        self.rows: list[SampleRow] = []
        self.wants_details = False
        self._ranks: Sequence[int] = ()  # of the prompt's tokens
        known, prompt = len(generation.tokens), len(generation.request.prompt)
        self.start = start = generation.computed
        self.decodes = start == known - 1 and known > prompt
        if self.decodes:
            self._end, self._scores, self.prompt_rows, self.lookahead = known, 0, 0, limit - known
        else:
            self._end = min(limit, known)
            # Row p holds the logits of token p + 1.
            self._scores = max(0, min(self._end, prompt - 1) - max(generation.scored, start))
            self.prompt_rows, self.lookahead = self._end - start, 0
        self._samples = self._end == known

    @property
    def most_depth(self) -> int:
        """The last token that the length limits allow comes from the row before it."""
        return self.generation.remaining - 1

    def span(self) -> Span:
        generation, tree = self.generation, self.tree
        tokens, logits = generation.tokens[self.start : self._end], self._scores + self._samples
        if not tree.nodes:
            return Span(tokens, self.start, generation.blocks, logits)
        tokens += [node.path[-1] for node in tree.nodes]
        parents = () if tree.is_chain else [self._end + parent for parent in tree.parents]
        return Span(tokens, self.start, generation.blocks, logits + len(tree), None, parents)

    def prepare_rows(self) -> None:
        """Fill `rows`: one for each of the span's logits."""
        generation, request = self.generation, self.generation.request
        self.rows = generation.scoring_rows(generation.scored + 1, generation.scored + 1 + self._scores)
        self.wants_details = bool(request.logprob_token_ids or (self._scores and request.prompt_logprobs is not None))
        if self._samples:
            rows = [generation.sample_row(), *(node.row for node in self.tree.nodes if node.row)]
            logprobs = max(request.logprobs or 0, self.ranked) or request.logprobs
            self.rows += rows if logprobs is None else [row._replace(logprobs=logprobs) for row in rows]

    def trimmed(self, sampled: Sequence[Sampled]) -> Sequence[Sampled]:
        """Without the alternatives that only a proposer asked for."""
        logprobs = self.generation.request.logprobs
        if logprobs is None or logprobs >= self.ranked:
            return sampled
        return [row._replace(top=row.top[:logprobs]) for row in sampled]

    def move(self) -> Move | None:
        """What brings the KV of the committed nodes to the slots of their positions."""
        if not self.kept or self.kept[-1] < len(self.kept):
            return None
        return Move(self.generation.blocks, self._end, [self._end + node for node in self.kept])

    def computed_rows(self, first: int) -> Sequence[int]:
        """Which rows have left KV, by position, if the span's begin at `first`."""
        known = range(first, first + min(self.generation.computed, self._end) - self.start)
        return [*known, *(known.stop + node for node in self.kept)] if self.kept else known

    def detailed(self, logits: Tensor, sampled: Sequence[Sampled]) -> list[Sampled]:
        """Adds what few requests ask for, and so no sampler reports. logits: [the span's logits, vocabulary]."""
        request, scores = self.generation.request, self._scores
        own = logits[range(len(sampled)), [row.token for row in sampled]].unsqueeze(1)
        if request.prompt_logprobs is not None:
            self._ranks = ((logits[:scores] > own[:scores]).sum(dim=1) + 1).tolist()
        if not (ids := request.logprob_token_ids):
            return list(sampled)
        leads = (logits[scores:, list(ids)].double() - own[scores:].double()).tolist()
        return [*sampled[:scores]] + [
            row._replace(top=tuple((token, row.logprob + lead) for token, lead in zip(ids, each, strict=True)))
            for row, each in zip(sampled[scores:], leads, strict=True)
        ]

    def commit(self, sampled: Sequence[Sampled], patience: Callable[[], float], settle: Settle) -> Output:
        """Commit token by token, and go on to the child that equals the sampled token while there is one.

        A token that the grammar has not read within `patience` is dropped, and a later step samples the same one again.
        Where a recurrent state has gone past its row, that step takes it from `generation.held` instead.
        """
        generation, tree, scores = self.generation, self.tree, self._scores
        committed: list[Sampled] = []
        accepted: list[int] = []
        tokens: tuple[int, ...] = ()
        node, finish, held, generation.held = ROOT if len(sampled) > scores else None, None, False, None
        while node is not None and not finish:
            choice = sampled[scores + node + 1]
            if (token := choice.token) == NO_TOKEN:
                raise ArithmeticError(_NOT_FINITE)
            if held := generation.has_grammar and not generation.can_commit(token, patience()):
                generation.held = None if committed else choice
                break
            committed.append(choice)
            tokens += (token,)
            finish = generation.commit(token)
            if (node := tree.child(node, token) if tree.nodes else None) is not None:
                accepted.append(node)
        generation.computed = len(generation.tokens) - 1 if self._samples else self._end
        if accepted:
            self.kept = accepted[: max(0, generation.computed - self._end)]
        generation.scored += scores
        return Output(
            generation.request.id,
            generation.computed,
            generation.cached_tokens,
            tokens,
            logprobs=_logprobs(committed) if generation.request.logprobs is not None else (),
            prompt_logprobs=_logprobs(sampled[:scores], self._ranks) if scores else (),
            drafted_by=tree.drafted_by(accepted)[: len(tokens) if finish or held else None] if tree.nodes else (),
            accepted=len(accepted),
            lookahead=settle(generation, tokens, finish, tree),
            finish=finish,
            draft_rows=len(tree.nodes),
        )


def waiting(generation: Generation) -> Output:
    """Tells the scheduler that a request sat out the step."""
    return Output(generation.request.id, generation.computed, generation.cached_tokens)


def failure(request_id: str, error: Exception) -> Output:
    """Ends one request. It claims nothing as computed, so nothing more of it is cached."""
    clients_fault = isinstance(error, GrammarFailed)
    message = str(error) if clients_fault else f"{type(error).__name__}: {error}"
    return Output(request_id, 0, 0, finish=Finish("error", error=message, clients_fault=clients_fault))


def _logprobs(sampled: Sequence[Sampled], ranks: Sequence[int] = ()) -> tuple[Logprobs, ...]:
    if any(row.token == NO_TOKEN for row in sampled):
        raise ArithmeticError(_NOT_FINITE)
    return tuple(Logprobs(row.logprob, row.top, ranks[index] if ranks else 0) for index, row in enumerate(sampled))
