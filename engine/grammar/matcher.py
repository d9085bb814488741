"""A request's place in its grammar. A draft can be tried there and taken back."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import xgrammar
from numpy.typing import NDArray

from engine.grammar import serialized, utf8
from engine.grammar.cache import SizedCache
from engine.protocol import Grammar
from engine.vocabulary import Vocabulary
from forerun_kernels.sampling import Mask, mask_allows, pack_mask

FORCED_BYTES = 24  # enough to settle the next token


@dataclass(frozen=True)
class _Loaded:
    """What the matchers of one grammar share."""

    grammar: xgrammar.CompiledGrammar
    token_bytes: Sequence[bytes]
    admitted: dict[utf8.Pending, Mask]  # tokens that keep the text valid UTF-8, less the special ones not named
    eos: Mask
    byte_tokens: NDArray[np.intp]  # those of one byte


@dataclass(slots=True)
class _State:
    """A place in the grammar, and what has been worked out about it."""

    token: int  # the one that led here
    pending: utf8.Pending
    complete: bool
    mask: Mask | None = None
    forced: bytes = b""  # what is known to come next
    all_forced: bool = False  # and after that there is a choice


class Matcher:
    """Keeps a stack of tentative tokens over its committed state. Every question is about the top of the stack.

    A rewind forgets nothing: pushing or committing the same tokens again finds their states, masks included.
    """

    def __init__(self, loaded: _Loaded) -> None:
        self._loaded = loaded
        self._parser = xgrammar.GrammarMatcher(loaded.grammar)
        self._trail = [_State(-1, utf8.WHOLE, self._parser.is_completed())]  # the committed state, then the last draft
        self._depth = 0  # the top of the stack, in `_trail`
        self._parser_depth = 0  # the parser follows only when it is needed
        self._rereader: _Rereader | None = None

    def push(self, token: int) -> bool:
        """Try one more token. An illegal one changes nothing; nor does end-of-sequence, which no token can follow."""
        above = self._depth + 1
        if above == len(self._trail) or self._trail[above].token != token:
            state = self._advance(token)
            if state is None:
                return False
            self._trail[above:] = [state]
        self._depth = above
        return True

    def rewind(self) -> None:
        self._depth = 0

    def commit(self, token: int) -> None:
        """Drop the tentative tokens, and advance for good by a legal token that is not end-of-sequence."""
        self.rewind()
        if not self.push(token):
            raise ValueError(f"the grammar does not allow token {token} here")
        if self._parser_depth == 0:
            self._seek()
        del self._trail[0]
        self._parser_depth -= 1
        self._depth = 0

    def mask(self) -> Mask:
        """The tokens that may come next, read-only. End-of-sequence is among them exactly when `complete`."""
        state = self._trail[self._depth]
        if state.mask is None:
            mask = np.empty_like(self._loaded.eos)
            self._seek().fill_next_token_bitmask(mask)
            mask &= self._loaded.admitted[state.pending]
            if state.complete:
                mask |= self._loaded.eos
            mask.flags.writeable = False
            state.mask = mask
        return state.mask

    @property
    def complete(self) -> bool:
        """Whether the document may end here."""
        return self._trail[self._depth].complete

    @property
    def exhausted(self) -> bool:
        """Whether the document must end here."""
        return self.complete and np.array_equal(self.mask(), self._loaded.eos)

    def forced_text(self) -> str:
        """The start of what must come next, in whole characters; nothing in the middle of one."""
        state = self._trail[self._depth]
        if state.complete or state.pending != utf8.WHOLE:
            return ""
        if not state.all_forced and len(state.forced) <= FORCED_BYTES // 2:
            self._read_ahead(state)
        return state.forced.decode(errors="ignore")

    def accepts_whole(self, text: bytes) -> bool:
        """Whether `text`, from the very start, is a finished document."""
        if self._rereader is None:
            self._rereader = _Rereader(self._loaded.grammar)
        return self._rereader.accepts_whole(text)

    def _advance(self, token: int) -> _State | None:
        state = self._trail[self._depth]
        if not 0 <= token < len(self._loaded.token_bytes):
            return None
        data = self._loaded.token_bytes[token]
        pending = utf8.advance(state.pending, data)
        if pending is None or not mask_allows(self._loaded.admitted[state.pending], token):
            return None
        if not self._seek().accept_token(token):
            return None
        self._parser_depth += 1
        complete = pending == utf8.WHOLE and self._parser.is_completed()
        all_forced = state.all_forced and len(data) <= len(state.forced)
        return _State(token, pending, complete, forced=state.forced[len(data) :], all_forced=all_forced)

    def _read_ahead(self, state: _State) -> None:
        """Step while only one byte is legal. xgrammar's own jump has no bound, and can take minutes."""
        parser, candidates = self._seek(), self._loaded.byte_tokens
        mask, steps = np.empty_like(self._loaded.eos), 0
        if state.forced:
            steps += parser.accept_string(state.forced)
        while len(state.forced) < FORCED_BYTES and not state.all_forced:
            parser.fill_next_token_bitmask(mask)
            legal = candidates[mask[candidates // 32] >> candidates % 32 & 1 == 1]
            state.all_forced = len(legal) != 1 or parser.is_completed()
            if not state.all_forced:
                steps += parser.accept_token(int(legal[0]))
                state.forced += self._loaded.token_bytes[legal[0]]
        parser.rollback(steps)

    def _seek(self) -> xgrammar.GrammarMatcher:
        """The parser, at the top of the stack."""
        if self._parser_depth > self._depth:
            self._parser.rollback(self._parser_depth - self._depth)
        for state in self._trail[self._parser_depth + 1 : self._depth + 1]:
            self._parser.accept_token(state.token)
        self._parser_depth = self._depth
        return self._parser


class _Rereader:
    """A second parser that goes byte by byte. It keeps its place, since the texts asked about share their start."""

    def __init__(self, grammar: xgrammar.CompiledGrammar) -> None:
        self._parser = xgrammar.GrammarMatcher(grammar)
        self._read = bytearray()

    def accepts_whole(self, text: bytes) -> bool:
        kept = min(len(self._read), len(text))
        if not text.startswith(self._read[:kept]):
            kept = 0
        self._parser.rollback(len(self._read) - kept)
        del self._read[kept:]
        for byte in text[kept:]:
            if not self._parser.accept_string(bytes([byte])):
                return False
            self._read.append(byte)
        return self._parser.is_completed() and text.decode(errors="ignore").encode() == text


class Matchers:
    """Makes the matchers of one worker, and keeps the grammars that they use loaded."""

    def __init__(self, vocabulary: Vocabulary, eos_ids: Collection[int], cache_bytes: int = 256 << 20) -> None:
        self._token_bytes = vocabulary.token_bytes
        self._tokens = serialized.describe_tokens(self._token_bytes, eos_ids)
        self._cache: SizedCache[_Loaded] = SizedCache(cache_bytes)
        self._eos = self._mask_of(self._tokens.stop_token_ids)
        single = {data: token for token, data in enumerate(self._token_bytes) if len(data) == 1}
        self._byte_tokens = np.array(list(single.values()), dtype=np.intp)
        self._special = self._mask_of(vocabulary.special_ids)
        self._valid = {pending: self._valid_after(pending) & ~self._eos for pending in utf8.STATES}

    def new(self, grammar: Grammar) -> Matcher:
        loaded = self._cache.get(grammar.key)
        if loaded is None:
            loaded = self._load(grammar)
            masks = sum(mask.nbytes for mask in loaded.admitted.values())
            self._cache.put(grammar.key, loaded, loaded.grammar.memory_size_bytes + masks)
        return Matcher(loaded)

    def _load(self, grammar: Grammar) -> _Loaded:
        compiled = serialized.load(grammar.serialized, self._tokens)
        unbarred = ~self._special | self._mask_of(compiled.named_tokens)
        admitted = {pending: valid & unbarred for pending, valid in self._valid.items()}
        return _Loaded(compiled.grammar, self._token_bytes, admitted, self._eos, self._byte_tokens)

    def _valid_after(self, pending: utf8.Pending) -> Mask:
        tokens = enumerate(self._token_bytes)
        return self._mask_of(token for token, data in tokens if data and utf8.advance(pending, data) is not None)

    def _mask_of(self, tokens: Iterable[int]) -> Mask:
        bits = np.zeros(len(self._token_bytes), dtype=np.bool_)
        bits[list(tokens)] = True
        return pack_mask(bits)
