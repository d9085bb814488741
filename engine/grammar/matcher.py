"""A request's place in its grammar. A draft can be tried there and taken back.

No grammar may hold up a step. A mask is made in the step only while it is sure to be cheap. Loading, and every other
mask, runs on a thread of the request's own, and the request sits out steps until that is done.

A request starts under the quick budget. Once any mask passes it, a draft's too, the request is *dear*: it gets no more
drafts, and a new parser reads its committed tokens again under the full budget. Only that parser can fail a request,
and it never sees a draft, so drafts do not decide the outcome.
"""

import concurrent.futures
import os
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from engine.errors import GrammarFailed
from engine.grammar.cache import SizedCache
from engine.grammar.parser import Parser, Source, Tokens
from engine.protocol import Grammar, Stopping
from engine.vocabulary import Vocabulary
from forerun_kernels.sampling import Mask, mask_allows, pack_mask

FORCED_BYTES = 24  # enough to settle the next token
DRAFT_SECONDS = 0.005  # of masks for one draft, over all its branches
_SLOW_SECONDS = 0.003  # after such a mask, the next is made on the thread
_NICENESS = 10  # of that thread, so that it gives way to the kernels
_BYTES_A_CHARACTER = 100  # a loaded grammar's size, for each character of its text


@dataclass(slots=True)
class _State:
    """A place in the grammar."""

    token: int  # the one that led here
    mask: Mask
    complete: bool
    next_bytes: int  # a bit for each byte that may follow
    ends: bytes = b""  # for each byte of the token's text, whether the document could end after it
    seconds: float = 0.0  # that all this took
    forced: bytes = b""  # what is known to come next
    all_forced: bool = False  # and after that there is a choice
    children: dict[int, "_State"] = field(default_factory=dict)  # that have been tried, by token


class _Loaded(NamedTuple):
    """What the matchers of one grammar share."""

    source: Source
    admitted: Mask  # all tokens with text, less the special ones that the grammar does not name
    parser: Parser | None  # at the start and under the quick budget, unless its first mask passes that


class Matchers:
    """Makes the matchers of one worker, and keeps the grammars that they use loaded."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        eos_ids: Collection[int],
        cache_bytes: int = 256 << 20,
        new_thread: Callable[[], Executor] | None = None,
    ) -> None:
        self.vocabulary = vocabulary
        self.tokens = Tokens(vocabulary.token_bytes)
        self.eos = self._mask_of(token for token in eos_ids if token < len(vocabulary.token_bytes))
        self._textual = self._mask_of(token for token, data in enumerate(vocabulary.token_bytes) if data) & ~self.eos
        self._ordinary = ~self._mask_of(vocabulary.special_ids)
        self._cache: SizedCache[Future[_Loaded]] = SizedCache(cache_bytes)
        self._new_thread = new_thread or _background_thread

    def new(self, grammar: Grammar, generated: Sequence[int] = (), stopping: Stopping | None = None) -> "Matcher":
        """Returns at once. The matcher will stand after `generated`."""
        thread = self._new_thread()
        if (loading := self._cache.get(grammar.key)) is None:
            loading = thread.submit(self._load, grammar)
            self._cache.put(grammar.key, loading, _BYTES_A_CHARACTER * len(grammar.serialized) + (1 << 18))
        return Matcher(self, loading, thread, generated, stopping)

    def _load(self, grammar: Grammar) -> _Loaded:
        source = Source.load(grammar.serialized)
        admitted = self._textual & (self._ordinary | self._mask_of(source.named_tokens))
        try:
            parser = Parser.load(self.tokens, source.lark, source.quick_budget)
            parser.allowed()
        except GrammarFailed:
            return _Loaded(source, admitted, None)
        return _Loaded(source, admitted, parser)

    def _mask_of(self, tokens: Iterable[int]) -> Mask:
        bits = np.zeros(len(self.vocabulary.token_bytes), dtype=np.bool_)
        bits[list(tokens)] = True
        return pack_mask(bits)


class Matcher:
    """Keeps a stack of tentative tokens over its committed state. Every question is about the top of the stack.

    A rewind forgets nothing: pushing or committing the same tokens again finds their states, masks included.
    Ask nothing of a new matcher until it is `ready`.
    """

    def __init__(
        self,
        matchers: Matchers,
        loading: Future[_Loaded],
        thread: Executor,
        generated: Sequence[int],
        stopping: Stopping | None,
    ) -> None:
        self._matchers = matchers
        self._thread = thread
        self._stopping = stopping if stopping and stopping.strings else None
        self._committed = list(generated)
        self._ends = bytearray()  # by the length of the committed text, whether that much is a document
        self._stack: list[_State] = []  # the committed state, then the tentative ones
        self._spent = 0.0  # seconds of masks since the last commit, its own included
        self._read: list[int] = []  # the tokens that the parser has taken; it follows only when it is needed
        self._agreed = 0  # so many of them are known to be committed
        self._dear = False
        self._held = False  # a sampled token waits, so drafts must not keep the thread from it
        self._parser: Parser | None = None
        self._loaded: _Loaded
        # While a job runs, it alone touches the parser.
        self._job: Future[list[_State]] | None = thread.submit(self._begin, loading)
        self._job_parent: _State | None = None  # of its states

    @property
    def is_dear(self) -> bool:
        return self._dear

    @property
    def is_busy(self) -> bool:
        return self._job is not None

    def ready(self, patience: float = 0.0) -> bool:
        """Whether the thread is done, after waiting at most so many seconds. Raises `GrammarFailed`."""
        if self._job is None:
            return True
        if not self._job.done() and (patience <= 0 or concurrent.futures.wait([self._job], patience).not_done):
            return False
        job, self._job = self._job, None
        try:
            self._attach(self._job_parent, job.result())
        except GrammarFailed as error:
            raise GrammarFailed(f"The grammar cannot go on after {len(self._committed)} tokens: {error}.") from None
        return True

    def push(self, token: int) -> bool:
        """Try one more token, unless it is illegal or end-of-sequence, or its mask is too dear for a draft."""
        if not self._is_known(token):
            if not self._may_draft() or not self._is_legal(token):
                return False
            self._start(self._try, token)
            if not self.ready(DRAFT_SECONDS) or not self._is_known(token):
                return False
        self._stack.append(self._stack[-1].children[token])
        return True

    def rewind(self) -> None:
        del self._stack[1:]

    def prepare(self, token: int, patience: float) -> bool:
        """Drop the tentative tokens, and work out the state after a sampled token. False if that is not done yet."""
        self.rewind()
        deadline = time.monotonic() + patience
        while self.ready(deadline - time.monotonic()):
            if self._is_known(token):
                return True
            if not self._is_legal(token):
                raise ValueError(f"the grammar does not allow token {token} here")
            self._start(self._judge if self._dear else self._try, token)
        self._held = True
        return False

    def commit(self, token: int) -> None:
        """Advance for good by a legal token that is not end-of-sequence. It waits unless the token is prepared."""
        self.prepare(token, threading.TIMEOUT_MAX / 2)
        self._stack = [self._stack[0].children[token]]
        self._held, self._spent = False, self._stack[0].seconds
        self._committed.append(token)
        self._ends += self._stack[0].ends

    def mask(self) -> Mask:
        """The tokens that may come next, read-only. End-of-sequence is among them exactly when `complete`."""
        return self._stack[-1].mask

    @property
    def complete(self) -> bool:
        """Whether the document may end here."""
        return self._stack[-1].complete

    @property
    def exhausted(self) -> bool:
        """Whether the document must end here."""
        return self.complete and np.array_equal(self.mask(), self._matchers.eos)

    def was_complete(self, length: int) -> bool:
        """Whether the first `length` bytes of the committed text are a document. Only a request with stops may ask."""
        return bool(self._ends[length])

    def forced_text(self) -> str:
        """The start of what must come next, in whole characters; nothing in the middle of one."""
        state = self._stack[-1]
        if state.complete or state.next_bytes.bit_count() != 1 or 0x80 < state.next_bytes.bit_length() <= 0xC0:
            return ""
        if not state.all_forced and len(state.forced) <= FORCED_BYTES // 2 and self._may_draft():
            self._start(self._read_ahead, state)
            self.ready(DRAFT_SECONDS)
        return state.forced.decode(errors="ignore")

    @property
    def _is_unbounded(self) -> bool:
        """Whether a token may take longer than a step can wait."""
        return self._dear or self._loaded.source.may_be_ambiguous

    def _is_known(self, token: int) -> bool:
        return token in self._stack[-1].children

    def _is_legal(self, token: int) -> bool:
        in_range = 0 <= token < len(self._matchers.vocabulary.token_bytes)
        return in_range and mask_allows(self.mask(), token) and mask_allows(self._loaded.admitted, token)

    def _may_draft(self) -> bool:
        return self._job is None and not (self._dear or self._held) and self._spent < DRAFT_SECONDS

    def _start(self, work: Callable[..., list[_State]], argument: object) -> None:
        """`work` gets the states up to the top of the stack, and returns the top's new children."""
        states = self._stack.copy()
        if self._is_unbounded or states[-1].seconds > _SLOW_SECONDS:
            self._job, self._job_parent = self._thread.submit(work, states, argument), states[-1]
        else:
            self._attach(states[-1], work(states, argument))

    def _attach(self, parent: _State | None, states: list[_State]) -> None:
        for state in states:
            self._spent += state.seconds
            if parent:
                parent.children[state.token] = state
            else:
                self._stack = [state]

    def _begin(self, loading: Future[_Loaded]) -> list[_State]:
        self._loaded = loading.result()
        if self._loaded.parser:
            try:
                return [self._reread(self._loaded.parser.copy())]
            except GrammarFailed:
                pass
        self._dear = True
        return [self._reread(Parser.load(self._matchers.tokens, self._loaded.source.lark, self._loaded.source.budget))]

    def _reread(self, parser: Parser) -> _State:
        state = self._observe(parser, -1)
        ends = bytearray([state.complete])
        for token in self._committed:
            state = self._advance(parser, token)
            ends += state.ends
        self._parser, self._read, self._agreed, self._ends = parser, self._committed.copy(), len(self._committed), ends
        return state

    def _try(self, states: list[_State], token: int) -> list[_State]:
        """The state after `token`, under the quick budget. Past that there is none, and the request is dear."""
        try:
            state = self._advance(self._seek(states), token)
        except GrammarFailed:
            self._dear, self._parser = True, None
            return []
        self._read.append(token)
        before, size = states[-1], len(self._matchers.vocabulary.token_bytes[token])
        state.forced, state.all_forced = before.forced[size:], before.all_forced and size <= len(before.forced)
        return [state]

    def _judge(self, states: list[_State], token: int) -> list[_State]:
        """The state after a sampled token, under the full budget."""
        if self._parser is None:
            self._reread(Parser.load(self._matchers.tokens, self._loaded.source.lark, self._loaded.source.budget))
        state = self._advance(self._seek(states), token)
        self._read.append(token)
        return [state]

    def _read_ahead(self, states: list[_State], state: _State) -> list[_State]:
        """Step while only one byte is legal. llguidance's own jump has no bound."""
        forced, next_bytes = state.forced, state.next_bytes
        try:
            parser = self._seek(states)
            if parser.consume_bytes(forced):
                next_bytes = parser.allowed()[1]
            while len(forced) < FORCED_BYTES and next_bytes.bit_count() == 1 and not parser.complete:
                forced += bytes([next_bytes.bit_length() - 1])
                parser.consume_bytes(forced[-1:])
                next_bytes = parser.allowed()[1]
            parser.rollback(len(forced))
        except GrammarFailed:
            self._dear, self._parser = True, None
        state.forced, state.all_forced = forced, len(forced) < FORCED_BYTES
        return []

    def _seek(self, states: list[_State]) -> Parser:
        """The parser, at the last of `states`."""
        assert self._parser
        wanted = self._committed[self._agreed :] + [state.token for state in states[1:]]
        taken = self._read[self._agreed :]
        shared = min(len(wanted), len(taken))
        kept = next((index for index in range(shared) if wanted[index] != taken[index]), shared)
        self._parser.rollback(len(taken) - kept)
        for token in wanted[kept:]:
            self._parser.consume(token, self._is_unbounded)
        self._read[self._agreed :] = wanted
        self._agreed = len(self._committed)
        return self._parser

    def _advance(self, parser: Parser, token: int) -> _State:
        started = time.thread_time()
        stopping, ends = self._stopping, bytearray()
        text = (
            self._matchers.vocabulary.text_bytes(token, stopping.skip_special_tokens, stopping.shown_tokens)
            if stopping
            else b""
        )
        taken = 0
        for byte in text[:-1]:
            taken += parser.consume_bytes(bytes([byte])) if taken == len(ends) else 0
            ends.append(taken > len(ends) and parser.complete)
        parser.rollback(taken)
        parser.consume(token, self._is_unbounded)
        state = self._observe(parser, token)
        state.ends = bytes([*ends, state.complete]) if text else b""
        state.seconds = time.thread_time() - started
        return state

    def _observe(self, parser: Parser, token: int) -> _State:
        complete = parser.complete
        allowed, next_bytes = parser.allowed()
        mask = allowed & self._loaded.admitted
        if complete:
            mask |= self._matchers.eos
        if not mask.any():
            raise GrammarFailed("no token of the model can follow")
        mask.flags.writeable = False
        return _State(token, mask, complete, next_bytes)


def _background_thread() -> Executor:
    return ThreadPoolExecutor(1, "grammar", _give_way)


def _give_way() -> None:
    if sys.platform == "linux":  # elsewhere a priority belongs to the whole process
        os.nice(_NICENESS)
