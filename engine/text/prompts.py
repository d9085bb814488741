"""Turns what a request gives as a prompt into checked token ids, at a cost that its limit bounds."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple

from tokenizers import Tokenizer, normalizers

from engine.errors import RequestError
from engine.text.stream import TextOffsets
from engine.vocabulary import Vocabulary

if TYPE_CHECKING:
    from transformers import TokenizersBackend

_PIECE_CHARACTERS = 1 << 15

ESCAPE = "\ufdd0\ufdd1"
"""Inside a special token's spelling, this makes it ordinary text: the encoder drops it only after it has looked for
special tokens. Unicode keeps these two code points for a program's own use."""


class Echo(NamedTuple):
    """A prompt as a reply repeats it."""

    text: str
    offsets: list[int]  # where each token starts in `text`


class PromptEncoder:
    """Thread-safe. It calls only the tokenizer's batch methods, because those release the GIL."""

    def __init__(self, tokenizer: TokenizersBackend, vocabulary: Vocabulary, embedding_rows: int) -> None:
        self._tokenizer = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        steps = [normalizers.Replace(ESCAPE, ""), self._tokenizer.normalizer]
        self._tokenizer.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        self._vocabulary = vocabulary
        self._size = min(len(vocabulary.token_bytes), embedding_rows)

    def encode(self, text: str, add_special_tokens: bool, limit: int, param: str) -> list[int]:
        """A text far past `limit` tokens is refused from its beginning alone; one nearer is the caller's to judge."""
        self.check_length(text, limit, param)
        return self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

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
        count = 0
        for start in range(0, len(text), _PIECE_CHARACTERS):
            piece = text[start : start + _PIECE_CHARACTERS]
            count += len(self._tokenizer.encode_batch_fast([piece], add_special_tokens=False)[0])
            if count > limit + limit // 2:
                read = start + len(piece)
                raise RequestError(
                    f"The limit is {limit} tokens, but the first {read} of the text's {len(text)} characters "
                    f"already have {count}.",
                    param,
                )
