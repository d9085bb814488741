"""One request's tokens: what may come next, and where it all ends.

Every answer here depends on the committed tokens and the draft alone, so a draft position is treated exactly as
if the draft tokens before it had been committed.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from engine.model.inputs import NO_SLOT
from engine.protocol import Finish, Request, Start
from engine.worker.bad_words import BadWords
from engine.worker.stops import StopStrings
from engine.worker.thinking_budget import ThinkingMeter
from forerun_kernels.sampling import Mask, Sampled, SampleRow, SampleRule, mask_allows, pack_mask

if TYPE_CHECKING:
    from engine.grammar.matcher import Matcher
    from engine.vocabulary import Vocabulary

_KEPT_MASKS = 16
_NONE: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Language:
    """What all requests to one model share."""

    vocabulary: Vocabulary
    vocab: int  # ids from here up are an embedding's padding
    eos_ids: frozenset[int]
    max_model_len: int


class Generation:
    def __init__(self, request: Request, language: Language, matcher: Matcher | None) -> None:
        self.request = request
        self.tokens = list(request.prompt)
        self.draft: tuple[int, ...] = ()  # the node of the draft's tree at which it stands
        self.computed = 0
        self.blocks = np.zeros(0, dtype=np.int32)
        self.seat = 0
        self.state = NO_SLOT  # where a recurrent model's state after the computed tokens lies
        self.new_snapshots: tuple[tuple[int, int], ...] = ()
        self.held: Sampled | None = None  # the next token, which the grammar has yet to read
        self.cached_tokens = 0
        self.scored = 0 if request.score_prompt else len(request.prompt) - 1  # prompt rows that need no logits
        self._language = language
        self._matcher = matcher
        self.has_grammar = matcher is not None
        self._rule = _sample_rule(request, language.vocab)
        stopping = request.stopping
        self._max_length = min(len(request.prompt) + stopping.max_tokens, language.max_model_len)
        self._min_length = len(request.prompt) + stopping.min_tokens
        self._stop_strings = StopStrings(stopping) if stopping.strings else None
        # A grammar cannot read on past end-of-sequence, so there `ignore_eos` masks it instead.
        self._masks_eos = stopping.ignore_eos and matcher is not None
        eos_ids = () if stopping.ignore_eos and matcher is None else language.eos_ids
        self._end_ids = frozenset([*eos_ids, *stopping.token_ids])
        self._mask_without: dict[frozenset[int], Mask] = {}
        self._bad_words = BadWords(request.bad_words, len(request.prompt)) if request.bad_words else None
        budget = request.thinking_budget
        self._thinking = ThinkingMeter(budget, language.vocabulary, len(request.prompt)) if budget else None
        for token in request.generated:  # the penalties and the stop strings then stand where they stood
            if self._resume(token):
                raise ValueError("the request had already ended")

    @property
    def remaining(self) -> int:
        return self._max_length - len(self.tokens)

    @property
    def is_dear(self) -> bool:
        """Whether its grammar's masks cost too much for drafts."""
        return self._matcher is not None and self._matcher.is_dear

    @property
    def is_busy(self) -> bool:
        """Whether its grammar was left working on something."""
        return self._matcher is not None and self._matcher.is_busy

    def ready(self, patience: float) -> bool:
        """Whether the next token can be sampled, after waiting at most so many seconds for the grammar."""
        return self._matcher is None or self._matcher.ready(patience)

    def can_commit(self, token: int, patience: float) -> bool:
        """Whether the grammar has read a sampled token, after waiting at most so many seconds."""
        if self._matcher is None:
            return True
        return self.ends_with(token) or self._matcher.prepare(token, patience)

    def start(self, start: Start, block_size: int) -> None:
        self.blocks = np.array(start.cached_blocks, dtype=np.int32)
        self.computed = len(start.cached_blocks) * block_size
        self.held = None
        self.seat, self.new_snapshots = start.seat, start.new_snapshots
        self.state = NO_SLOT if start.snapshot is None else start.snapshot

    def allows(self, token: int) -> bool:
        if token >= self._language.vocab:
            return False
        mask = self._mask()
        return mask is None or mask_allows(mask, token)

    def ends_with(self, token: int) -> bool:
        return token in self._end_ids and (self._matcher is None or self._matcher.complete)

    def forced_text(self) -> str:
        return self._matcher.forced_text() if self._matcher else ""

    def sample_row(self) -> SampleRow:
        pending = () if self._rule.history is None else self.draft
        return SampleRow(self._rule, len(self.tokens) + len(self.draft), pending, self._mask())

    def seek(self, path: tuple[int, ...]) -> bool:
        """Stand at a node of the draft, or at its root if the grammar cannot follow."""
        if self._matcher and (path != self.draft or not path):
            self._matcher.rewind()
            if not all(map(self._matcher.push, path)):
                self._matcher.rewind()
                self.draft = ()
                return False
        self.draft = path
        return True

    def scoring_rows(self, start: int, end: int) -> list[SampleRow]:
        """Rows that report the prompt's own tokens at these positions."""
        request = self.request
        logprobs = (request.logprobs or 0) if request.prompt_logprobs is None else request.prompt_logprobs
        return [SampleRow(self._rule, at, logprobs=logprobs, given=self.tokens[at]) for at in range(start, end)]

    def commit(self, token: int) -> Finish | None:
        """Append a sampled token, at the draft's root. Every end is decided here."""
        stopping, matcher = self.request.stopping, self._matcher
        ends = token in self._end_ids and self.ends_with(token)
        self._append(token)
        if ends:
            # A document takes no more text.
            cut = 0 if stopping.include_stop and matcher is None else len(self._text(token))
            return Finish("stop", cut, token if token in stopping.token_ids else None)
        if matcher:
            matcher.commit(token)
        if self._stop_strings:
            armed = len(self.tokens) > self._min_length
            if finish := self._stop_strings.append(self._text(token), armed, matcher):
                return finish
        if matcher and matcher.exhausted:
            return Finish("stop")
        return Finish("length") if len(self.tokens) == self._max_length else None

    def _resume(self, token: int) -> Finish | None:
        """Take in a token from before a failover. A matcher reads those itself, away from the step."""
        if self._matcher is None:
            return self.commit(token)
        self._append(token)
        if self._stop_strings:
            self._stop_strings.append(self._text(token), False, None)
        return Finish("length") if self.remaining == 0 else None

    def _append(self, token: int) -> None:
        self.tokens.append(token)
        self._rule.count(token)

    def _text(self, token: int) -> bytes:
        stopping = self.request.stopping
        return self._language.vocabulary.text_bytes(token, stopping.skip_special_tokens, stopping.shown_tokens)

    def _mask(self) -> Mask | None:
        """The grammar wins over every other rule, where that would leave no token at all."""
        grammar = self._matcher.mask() if self._matcher else None
        forced = self._thinking.forced(self.tokens, self.draft) if self._thinking else None
        if forced is not None and (grammar is None or mask_allows(grammar, forced)):
            return pack_mask(np.arange(len(self._language.vocabulary.token_bytes)) == forced)
        if not (banned := self._banned()):
            return grammar
        if banned not in self._mask_without:
            if len(self._mask_without) == _KEPT_MASKS:
                self._mask_without.clear()
            self._mask_without[banned] = _mask_without(banned, self._language)
        mask = self._mask_without[banned] if grammar is None else self._mask_without[banned] & grammar
        return mask if mask.any() else grammar

    def _banned(self) -> frozenset[int]:
        words = self._bad_words.banned(self.tokens, self.draft) if self._bad_words else _NONE
        if self._matcher and not self._matcher.complete:
            return words
        too_soon = len(self.tokens) + len(self.draft) < self._min_length
        ends = self._end_ids if too_soon else self._language.eos_ids if self._masks_eos else _NONE
        return words | ends if words else ends


def _mask_without(tokens: Collection[int], language: Language) -> Mask:
    allowed = np.arange(len(language.vocabulary.token_bytes)) < language.vocab
    allowed[[token for token in tokens if token < language.vocab]] = False
    return pack_mask(allowed)


def _sample_rule(request: Request, vocab: int) -> SampleRule:
    sampling = request.sampling
    bias = history = None
    if sampling.logit_bias:
        bias = np.zeros(vocab, dtype=np.float32)
        for token, value in sampling.logit_bias:
            if token < vocab:
                bias[token] = value
    if sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty:
        history = np.zeros(vocab, dtype=np.int32)
        history[[token for token in request.prompt if token < vocab]] = 1
    return SampleRule(
        vocab=vocab,
        seed=sampling.seed,
        temperature=sampling.temperature,
        top_k=sampling.top_k,
        top_p=sampling.top_p,
        min_p=sampling.min_p,
        repetition_penalty=sampling.repetition_penalty,
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        bias=bias,
        history=history,
    )
