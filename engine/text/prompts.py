"""Turns what a request gives as a prompt into checked token ids, at a cost that its limit bounds."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from tokenizers import Tokenizer, normalizers

from engine.errors import RequestError, TooLong
from engine.text.markup import ESCAPE, Markup, Rendered
from engine.text.stream import TextOffsets
from engine.vocabulary import Vocabulary

if TYPE_CHECKING:
    from engine.tokenizer_spec import TokenizerSpec

_PIECE_CHARACTERS = 1 << 15
_LEAST_BYTES = 1 << 20  # a text may have this many, or `_BYTES_A_TOKEN` for each token of its limit
_BYTES_A_TOKEN = 16
_FEW_DROPPED = 1024  # characters that make no token


class Echo(NamedTuple):
    """A prompt as a reply repeats it."""

    text: str
    offsets: list[int]  # where each token starts in `text`


class PromptEncoder:
    """Thread-safe. It calls only the tokenizer's batch methods, because those release the GIL."""

    def __init__(self, tokenizer: TokenizerSpec, vocabulary: Vocabulary, embedding_rows: int) -> None:
        self._tokenizer = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        steps = [normalizers.Replace(ESCAPE, ""), self._tokenizer.normalizer]
        self._tokenizer.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        self._vocabulary = vocabulary
        self._markup = Markup(tokenizer)
        self._unknown = tokenizer.unk_token_id
        self._size = min(len(vocabulary.token_bytes), embedding_rows)

    def encode(self, text: str, add_special_tokens: bool, limit: int, param: str) -> list[int]:
        """A text far past `limit` tokens is refused from its beginning alone; one nearer is the caller's to judge."""
        self.check_length(text, limit, param)
        if isinstance(text, Rendered) and (self._markup.normalized or ESCAPE in text):
            tokens = self._encode_checking_markup(text, add_special_tokens, param)
        else:
            tokens = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        self._check_dropped(text, tokens, param)
        return tokens

    def decode(self, tokens: Sequence[int]) -> str:
        """The inverse of `encode`, which drops the space that some tokenizers put before a text."""
        return self._tokenizer.decode_batch([list(tokens)], skip_special_tokens=False)[0]

    def check_ids(self, tokens: Collection[int], param: str) -> None:
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self._size:
                raise RequestError(f"{param} has the token id {token}, but ids run from 0 to {self._size - 1}.", param)

    def echo(self, prompt: str | Sequence[int], add_special_tokens: bool) -> Echo:
        if isinstance(prompt, str):
            spans = self._tokenizer.encode_batch([prompt], add_special_tokens=add_special_tokens)[0].offsets
            return Echo(prompt, [start for start, _ in spans])
        text = b"".join(self._vocabulary.token_bytes[token] for token in prompt).decode(errors="replace")
        return Echo(text, TextOffsets(self._vocabulary, skip_special=False).feed(prompt))

    def check_length(self, text: str, limit: int, param: str) -> None:
        """Refuse a text that is far past `limit` tokens, without tokenizing the rest of it."""
        if len(text) <= max(limit, _PIECE_CHARACTERS):
            return
        # Each cut may add a few tokens, for which half the limit again leaves an ample margin.
        count, size, most = 0, 0, max(_LEAST_BYTES, _BYTES_A_TOKEN * limit)
        for start in range(0, len(text), _PIECE_CHARACTERS):
            piece = text[start : start + _PIECE_CHARACTERS]
            if (size := size + len(piece.encode())) > most:
                raise RequestError(
                    f"The limit is {limit} tokens in at most {most} bytes, and the text is longer.", param
                )
            tokens = self._tokenizer.encode_batch_fast([piece], add_special_tokens=False)[0].ids
            self._check_dropped(piece, tokens, param)
            count += len(tokens)
            if count > limit + limit // 2:
                read = start + len(piece)
                raise TooLong(
                    f"The limit is {limit} tokens, but the first {read} of the text's {len(text)} characters "
                    f"already have {count}.",
                    param,
                    limit,
                    count,
                )

    def _check_dropped(self, text: str, tokens: Sequence[int], param: str) -> None:
        """A limit on tokens does not bound the work on characters that the tokenizer drops."""
        if len(text) > 2 * len(tokens) + _FEW_DROPPED:
            kept = sum(map(len, map(self._vocabulary.token_bytes.__getitem__, tokens)))
            if len(text) > 2 * kept + _FEW_DROPPED:
                raise RequestError(
                    f"Of {len(text)} characters of the text, {len(text) - kept} have no token in this model.", param
                )

    def _encode_checking_markup(self, text: str, add_special_tokens: bool, param: str) -> list[int]:
        encoding = self._tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)[0]
        tokens, spelled_out = [], cache(self._spelled_out)
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token != self._unknown and self._markup.is_forged(token, text, start, end):
                tokens += spelled_out(text[start:end].replace(ESCAPE, ""), param)
            else:
                tokens.append(token)
        return tokens

    def _spelled_out(self, text: str, param: str) -> list[int]:
        """Ordinary tokens for a text that the tokenizer takes for markup."""
        tokens = self._vocabulary.encode(text)
        if self._markup.spellings.keys().isdisjoint(set(tokens) - {self._unknown}):
            return tokens
        if len(text) == 1:
            raise RequestError(f"The character {text!a} is a special token, which a message cannot hold.", param)
        return self._spelled_out(text[0], param) + self._spelled_out(text[1:], param)
