"""The ways to compile a schema. Each gives a `Compiled`, or raises if it refuses."""

import json
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import llguidance
import numpy as np
import xgrammar

from benchmarks.schemas.causes import Cause, cause_of
from engine.grammar.build import GrammarBuilder
from engine.grammar.matcher import Matchers
from engine.grammar.spec import from_json_schema
from engine.vocabulary import Vocabulary
from forerun_kernels.sampling import mask_allows
from test_support.grammars import Inline, ready
from test_support.spelling import Speller


class Compiled(NamedTuple):
    accepts: Callable[[Sequence[int]], bool]  # whether each token is in its mask, and the document ends with the last
    whole: bool = True  # it claims to enforce every keyword
    explain: Callable[[Any], Cause] | None = None


Contender = Callable[[Any], Compiled]


def contenders(vocabulary: Vocabulary, eos_ids: Collection[int]) -> dict[str, Contender]:
    matchers = Matchers(vocabulary, eos_ids, new_thread=Inline)
    builder = GrammarBuilder(vocabulary.token_bytes, vocabulary.special_ids)
    described = xgrammar.TokenizerInfo(list(vocabulary.token_bytes), stop_token_ids=list(eos_ids))

    def ours(schema: Any, strict: bool) -> Compiled:
        grammar, unenforced = builder.build(from_json_schema(schema, None, strict))

        def accepts(tokens: Sequence[int]) -> bool:
            matcher = ready(matchers.new(grammar))
            for token in tokens:
                if not mask_allows(matcher.mask(), token):
                    return False
                matcher.commit(token)
            return matcher.complete

        return Compiled(
            accepts, not unenforced, lambda value: cause_of(Speller(matchers.tokens, grammar), schema, value)
        )

    def bare_xgrammar(schema: Any) -> Compiled:
        compiler = xgrammar.GrammarCompiler(described, max_threads=1)
        grammar = compiler.compile_json_schema(json.dumps(schema), any_whitespace=False)

        def accepts(tokens: Sequence[int]) -> bool:
            matcher, mask = xgrammar.GrammarMatcher(grammar), np.empty_like(matchers.eos)
            for token in tokens:
                matcher.fill_next_token_bitmask(mask)
                if not (mask_allows(mask, token) and matcher.accept_token(token)):
                    return False
            return matcher.is_completed()

        return Compiled(accepts)

    def bare_llguidance(schema: Any) -> Compiled:
        grammar = f'%llguidance {{"no_forcing": true}}\nstart: %json {json.dumps(schema)}'
        start = llguidance.LLMatcher(matchers.tokens.tokenizer, grammar, log_level=0)
        if start.is_error():
            raise ValueError(start.get_error())

        def accepts(tokens: Sequence[int]) -> bool:
            matcher = start.deep_copy()
            for token in tokens:
                if not mask_allows(np.frombuffer(matcher.compute_bitmask(), np.int32), token):
                    return False
                matcher.consume_token(token)
            return matcher.is_accepting()

        return Compiled(accepts)

    return {
        "strict": lambda schema: ours(schema, strict=True),
        "not strict": lambda schema: ours(schema, strict=False),
        "xgrammar": bare_xgrammar,
        "llguidance": bare_llguidance,
    }
