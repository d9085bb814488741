"""A tokenizer as plain data. It is read once, at deployment, so that every process has the same one."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenizers import AddedToken, Tokenizer
    from transformers import TokenizersBackend


@dataclass(frozen=True)
class TokenizerSpec:
    """What forerun reads of transformers' tokenizer, under the same names. Only making one needs transformers."""

    compressed_json: bytes = field(repr=False)
    all_special_ids: tuple[int, ...]
    unk_token_id: int | None
    special_tokens_map: Mapping[str, object]
    chat_template: str | dict[str, str] | None

    @classmethod
    def of(cls, tokenizer: "TokenizersBackend") -> "TokenizerSpec":
        return cls(
            zlib.compress(tokenizer.backend_tokenizer.to_str().encode(), 1),
            tuple(tokenizer.all_special_ids),
            tokenizer.unk_token_id,
            dict(tokenizer.special_tokens_map),
            tokenizer.chat_template,
        )

    @property
    def backend_tokenizer(self) -> "Tokenizer":
        """A new one each time, which the caller may change."""
        from tokenizers import Tokenizer  # schedulers hold a spec, and never use it

        return Tokenizer.from_buffer(zlib.decompress(self.compressed_json))

    @property
    def added_tokens_decoder(self) -> dict[int, "AddedToken"]:
        return self.backend_tokenizer.get_added_tokens_decoder()
