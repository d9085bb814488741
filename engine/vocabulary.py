"""The true bytes of every token. Text is always made from these, never by the tokenizer's own decoder."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tokenizers import Tokenizer

from engine.errors import StartupError

if TYPE_CHECKING:
    from engine.tokenizer_spec import TokenizerSpec

_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


@dataclass(frozen=True, eq=False, repr=False)
class Vocabulary:
    token_bytes: Sequence[bytes]  # by id, special tokens included
    special_ids: frozenset[int]
    _encoder: Tokenizer

    @classmethod
    def from_tokenizer(cls, tokenizer: TokenizerSpec) -> Vocabulary:
        """Raises `StartupError` unless the tokenizer is byte-level or in SentencePiece's style."""
        backend = tokenizer.backend_tokenizer
        description = json.loads(backend.to_str())
        piece_bytes = _piece_reader(description)
        ids = backend.get_vocab(with_added_tokens=True)
        token_bytes = [b""] * (max(ids.values()) + 1)
        for piece, token in ids.items():
            token_bytes[token] = piece_bytes(piece)
        added = backend.get_added_tokens_decoder()
        if _steps(description["decoder"], "ByteLevel"):  # there, added tokens are plain text
            for token, entry in added.items():
                token_bytes[token] = entry.content.encode()
        special_ids = {token for token, entry in added.items() if entry.special}.union(tokenizer.all_special_ids)
        return cls(tuple(token_bytes), frozenset(special_ids), _continuation_encoder(description))

    def encode(self, text: str) -> list[int]:
        """Tokenize text from the middle of an answer: with no BOS and no leading space. Thread-safe."""
        return self._encoder.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def text_bytes(self, token: int, skip_special: bool) -> bytes:
        """What the token adds to an answer's text."""
        return b"" if skip_special and token in self.special_ids else self.token_bytes[token]


def _steps(component: dict[str, Any] | None, kind: str) -> list[dict[str, Any]]:
    """The steps of one kind in a normalizer, pre-tokenizer or decoder, which may be a sequence of steps."""
    if component is None:
        return []
    if component["type"] != "Sequence":
        return [component] if component["type"] == kind else []
    children = component.get("decoders") or component.get("pretokenizers") or component.get("normalizers") or []
    return [step for child in children for step in _steps(child, kind)]


def _piece_reader(description: dict[str, Any]) -> Callable[[str], bytes]:
    decoder = description["decoder"]
    if _steps(decoder, "ByteLevel"):
        alphabet = _byte_level_alphabet()
        return lambda piece: b"".join(alphabet.get(character) or character.encode() for character in piece)
    if _steps(decoder, "Metaspace") or _steps(decoder, "Replace"):
        return _sentencepiece_bytes
    raise StartupError("The tokenizer is neither byte-level nor SentencePiece, so its tokens' bytes are unknown.")


def _byte_level_alphabet() -> dict[str, bytes]:
    """A visible Latin-1 byte stands for itself, and the others take the characters from U+0100 on, in order."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    hidden = [byte for byte in range(256) if byte not in visible]
    codes = {byte: byte for byte in visible} | dict(enumerate(hidden, start=256))
    return {chr(code): bytes([byte]) for code, byte in codes.items()}


def _sentencepiece_bytes(piece: str) -> bytes:
    fallback = _BYTE_PIECE.fullmatch(piece)
    return bytes.fromhex(fallback[1]) if fallback else piece.replace("▁", " ").encode()


def _continuation_encoder(description: dict[str, Any]) -> Tokenizer:
    """A copy of the tokenizer that neither pads, truncates nor puts a space before the text."""
    for step in _steps(description["normalizer"], "Prepend"):
        step["prepend"] = ""
    for step in _steps(description["pre_tokenizer"], "Metaspace"):
        step["prepend_scheme"] = "never"
    for step in _steps(description["pre_tokenizer"], "ByteLevel"):
        step["add_prefix_space"] = False
    return Tokenizer.from_str(json.dumps(description | {"padding": None, "truncation": None}))
