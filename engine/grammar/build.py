"""From a spec to a serialized grammar. This can take any time and memory, so the router runs it in a sandbox."""

import json
from collections.abc import Collection, Sequence

from engine.errors import GrammarFailed, RequestError
from engine.grammar.parser import Parser, Source, Tokens
from engine.grammar.spec import Compiled, GrammarSpec
from engine.grammar.structure import Lowering
from engine.protocol import Grammar

MAX_SERIALIZED_BYTES = 16 << 20


class GrammarBuilder:
    def __init__(self, token_bytes: Sequence[bytes], special_ids: Collection[int]) -> None:
        self._token_bytes = token_bytes
        self._tokens = Tokens(token_bytes)
        self._special_texts = {token: token_bytes[token].decode(errors="replace") for token in sorted(special_ids)}

    def build(self, spec: GrammarSpec) -> Compiled:
        """Raises `RequestError` if the spec is at fault, and `MemoryError` if memory runs out."""
        lowering = Lowering(self._token_bytes)
        try:
            lark = lowering.lark(json.loads(spec.source), spec.param)
        except RecursionError:
            raise RequestError("The schema or pattern is nested too deeply.", spec.param) from None
        if len(lark) > MAX_SERIALIZED_BYTES:
            raise RequestError(f"The compiled grammar takes more than {MAX_SERIALIZED_BYTES >> 20} MiB.", spec.param)
        source = Source(lark, self._named_tokens(lowering.markers), lowering.may_be_ambiguous)
        try:  # whatever loading does, it does here first, and not in a worker
            Parser.load(self._tokens, lark, source.budget).allowed()
        except GrammarFailed as error:
            raise RequestError(f"The grammar is not valid: {error}", spec.param) from None
        return Compiled(Grammar(spec.key, source.dump()), tuple(dict.fromkeys(lowering.unenforced)))

    def _named_tokens(self, markers: set[str | int]) -> list[int]:
        texts = "\0".join(marker for marker in markers if isinstance(marker, str))
        return [token for token, text in self._special_texts.items() if token in markers or text in texts]
