"""llguidance's parser over a model's tokens, and the budgets of work that it runs under."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import llguidance
import numpy as np

from engine.errors import GrammarFailed
from forerun_kernels.sampling import Mask

_BYTE_TOKENS = 255  # 0xFF is in no text, and llguidance marks its special tokens with it
_LIMIT = re.compile(r"Too many items|Current row has|too many (expressions|states)|fuel|too big|too large", re.I)


class Budget(NamedTuple):
    """What one token's mask may cost, in llguidance's units. They are counts, so they repeat from run to run."""

    fuel: int  # steps of building the terminals' automata
    items: int  # of the Earley parser
    row: int  # of those at one place in the text

    @property
    def limits(self) -> llguidance.LLParserLimits:
        return llguidance.LLParserLimits(
            step_lexer_fuel=self.fuel,
            step_max_items=self.items,
            max_items_in_row=self.row,
            initial_lexer_fuel=50_000_000,
            max_grammar_size=2_000_000,
            verbose_errors=False,
        )


QUICK_BUDGET = Budget(fuel=150_000, items=8_000, row=8_000)  # some milliseconds, which a step can wait for
FULL_BUDGET = Budget(fuel=10_000_000, items=500_000, row=500_000)
_AMBIGUOUS_ITEMS = 30_000
_AMBIGUOUS_ROW = 600  # and one more for each word of the grammar


@dataclass(frozen=True)
class Source:
    """What `Grammar.serialized` holds."""

    lark: str
    named_tokens: Sequence[int]  # the special tokens that the grammar names, and so allows
    may_be_ambiguous: bool  # it has rules that the client wrote

    @property
    def budget(self) -> Budget:
        """Under ambiguity the rows grow with the text, and the time of a mask with their cube."""
        if not self.may_be_ambiguous:
            return FULL_BUDGET
        return FULL_BUDGET._replace(items=_AMBIGUOUS_ITEMS, row=_AMBIGUOUS_ROW + self.lark.count(" "))

    @property
    def quick_budget(self) -> Budget:
        """Masks of the client's own rules are never made in the step, so they need no fewer items."""
        return self.budget._replace(fuel=QUICK_BUDGET.fuel) if self.may_be_ambiguous else QUICK_BUDGET

    def dump(self) -> str:
        return f"{json.dumps([self.named_tokens, self.may_be_ambiguous])}\n{self.lark}"

    @classmethod
    def load(cls, serialized: str) -> Self:
        header, _, lark = serialized.partition("\n")
        return cls(lark, *json.loads(header))


class Tokens:
    """A model's tokens as plain bytes, special ones too. After them come a token for each byte, and an end token."""

    bos_token_id = None

    def __init__(self, token_bytes: Sequence[bytes]) -> None:
        self.words = -(-len(token_bytes) // 32)
        self.first_byte = 32 * self.words
        self.eos_token_id = self.first_byte + _BYTE_TOKENS
        self.tokens = [b"" if 0xFF in data else data for data in token_bytes]
        self.tokens += [b""] * (self.first_byte - len(token_bytes))
        self.tokens += [*(bytes([byte]) for byte in range(_BYTE_TOKENS)), b"\xff<end>"]
        self.tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(self))

    def __call__(self, text: bytes) -> list[int]:
        return [self.first_byte + byte for byte in text]


class Parser:
    """Any method may raise `GrammarFailed`, after which the parser is of no more use."""

    def __init__(self, tokens: Tokens, inner: llguidance.LLMatcher) -> None:
        self._tokens = tokens
        self._inner = inner
        self._check()

    @classmethod
    def load(cls, tokens: Tokens, lark: str, budget: Budget) -> Self:
        """This can take seconds, but leaves the interpreter to other threads."""
        return cls(tokens, llguidance.LLMatcher(tokens.tokenizer, lark, log_level=0, limits=budget.limits))

    def copy(self) -> "Parser":
        return Parser(self._tokens, self._inner.deep_copy())

    @property
    def complete(self) -> bool:
        return self._inner.is_accepting()

    def allowed(self) -> tuple[Mask, int]:
        """The model's tokens that may come next, and a bit for each byte that may."""
        bits = self._inner.compute_bitmask()
        self._check()
        next_bytes = int.from_bytes(bits[4 * self._tokens.words :], "little") & ((1 << _BYTE_TOKENS) - 1)
        return np.frombuffer(bits, np.int32, self._tokens.words), next_bytes

    def consume(self, token: int, in_background: bool = False) -> None:
        """llguidance keeps the interpreter's lock for one matcher and frees it for a batch, so it gets a second."""
        if in_background:
            executor, idle = self._batch
            executor.consume_token_par([(self._inner, token), (idle, token)])
        else:
            self._inner.consume_token(token)
        self._check()

    def consume_bytes(self, data: bytes) -> int:
        """Takes as many as are legal, each as one token, and returns their number."""
        count = self._inner.try_consume_tokens(self._tokens(data))
        self._check()
        return count

    def rollback(self, count: int) -> None:
        if count and not self._inner.rollback(count):
            self._check()

    @cached_property
    def _batch(self) -> tuple[llguidance.LLExecutor, llguidance.LLMatcher]:
        """The matcher has no grammar, and so refuses every token at once."""
        return llguidance.LLExecutor(1), llguidance.LLMatcher(self._tokens.tokenizer, "start: none", log_level=0)

    def _check(self) -> None:
        if self._inner.is_error():
            raise GrammarFailed(explain(self._inner.get_error()))


def explain(error: str) -> str:
    reason = " ".join(error.split("\n<")[0].split())[:300]
    if "symbols.len()" in reason:
        return "it has more rules than the matcher can hold"
    return f"it needs more work than one token's budget allows ({reason})" if _LIMIT.search(reason) else reason
