"""One request's part in one step: its rows of the batch, and the commit of what they yield."""

from collections.abc import Callable, Sequence

from torch import Tensor

from engine.errors import GrammarFailed
from engine.model.decoder import Span
from engine.protocol import Finish, Logprobs, Output, ProposerName
from engine.worker.generation import Generation
from forerun_kernels.sampling import NO_TOKEN, Sampled, SampleRow


class Turn:
    def __init__(self, generation: Generation, limit: int) -> None:
        self.generation = generation
        self.drafted_by: Sequence[ProposerName] = ()
        self.rows: list[SampleRow] = []
        self._ranks: Sequence[int] = ()  # of the prompt's tokens
        known = len(generation.tokens)
        self._end = min(limit, known)
        self._samples = self._end == known
        # Row p holds the logits of token p + 1.
        scores_until = min(self._end, len(generation.request.prompt) - 1)
        self._scores = max(0, scores_until - max(generation.scored, generation.computed))
        self.decodes = generation.computed == known - 1 and known > len(generation.request.prompt)
        self.prompt_rows = 0 if self.decodes else self._end - generation.computed
        # The last token that the length limits allow comes from the row before it.
        self.lookahead = min(limit - known, generation.remaining - 1) if self.decodes else 0

    def span(self) -> Span:
        generation = self.generation
        tokens = generation.tokens[generation.computed : self._end] + generation.draft
        logits = self._scores + (1 + len(generation.draft) if self._samples else 0)
        return Span(tokens, generation.computed, generation.blocks, logits)

    def prepare_rows(self) -> None:
        """Fill `rows`: one for each of the span's logits."""
        generation = self.generation
        self.rows = generation.scoring_rows(generation.scored + 1, generation.scored + 1 + self._scores)
        if self._samples:
            self.rows += generation.verification_rows()

    @property
    def wants_details(self) -> bool:
        request = self.generation.request
        return bool(request.logprob_token_ids or (self._scores and request.prompt_logprobs is not None))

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

    def commit(self, sampled: Sequence[Sampled], patience: Callable[[], float]) -> Output:
        """Commit token by token, while the sampled token equals the draft's.

        A token that the grammar has not read within `patience` is dropped, and a later step samples the same one again.
        Where a recurrent state has gone past its row, that step takes it from `generation.held` instead.
        """
        generation = self.generation
        draft = generation.drop_draft()
        scores, choices = sampled[: self._scores], sampled[self._scores :]
        committed: list[Sampled] = []
        accepted, finish, held, generation.held = 0, None, False, None
        for choice in choices:
            _require_finite(choice)
            if held := not generation.can_commit(choice.token, patience()):
                generation.held = None if committed else choice
                break
            committed.append(choice)
            finish = generation.commit(choice.token)
            if accepted == len(draft) or choice.token != draft[accepted]:
                break
            accepted += 1
            if finish:
                break
        generation.computed = len(generation.tokens) - 1 if self._samples else self._end
        generation.scored += len(scores)
        return Output(
            request_id=generation.request.id,
            computed=generation.computed,
            cached_tokens=generation.cached_tokens,
            tokens=tuple(choice.token for choice in committed),
            logprobs=_logprobs(committed) if generation.request.logprobs is not None else (),
            prompt_logprobs=_logprobs(scores, self._ranks),
            drafted_by=tuple(self.drafted_by[: len(committed) if finish or held else None]),
            accepted=accepted,
            finish=finish,
        )


def waiting(generation: Generation) -> Output:
    """Tells the scheduler that a request sat out the step."""
    return Output(generation.request.id, generation.computed, generation.cached_tokens)


def failure(request_id: str, error: Exception) -> Output:
    """Ends one request. It claims nothing as computed, so nothing more of it is cached."""
    clients_fault = isinstance(error, GrammarFailed)
    message = str(error) if clients_fault else f"{type(error).__name__}: {error}"
    return Output(request_id, 0, 0, finish=Finish("error", error=message, clients_fault=clients_fault))


def _require_finite(sampled: Sampled) -> None:
    if sampled.token == NO_TOKEN:
        raise ArithmeticError("the model's logits are not finite; another --dtype may help")


def _logprobs(sampled: Sequence[Sampled], ranks: Sequence[int] = ()) -> tuple[Logprobs, ...]:
    for row in sampled:
        _require_finite(row)
    return tuple(Logprobs(row.logprob, row.top, ranks[index] if ranks else 0) for index, row in enumerate(sampled))
