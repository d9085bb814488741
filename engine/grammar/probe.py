"""Questions about a terminal, which llguidance answers over a vocabulary of single bytes."""

import llguidance

from engine.grammar.lark import NOTHING, Rules, Unenforceable
from engine.grammar.parser import FULL_BUDGET, explain


class Probe:
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._bytes = llguidance.LLTokenizer("byte", slices=[])
        self._parsers: dict[str, llguidance.LLMatcher] = {}

    def first_bytes(self, terminal: str) -> set[int]:
        mask = int.from_bytes(self._parser(terminal).deep_copy().compute_bitmask(), "little")
        return {byte for byte in range(256) if mask >> byte & 1}

    def matches(self, terminal: str, text: str) -> bool:
        tokens = [*text.encode(), self._bytes.eos_token]
        return terminal != NOTHING and self._parser(terminal).validate_tokens(tokens) == len(tokens)

    def settled(self, terminal: str) -> str:
        """The terminal, or `NOTHING` if no text meets all its conditions."""
        return terminal if self.matches(terminal, "") or self.first_bytes(terminal) else NOTHING

    def _parser(self, terminal: str) -> llguidance.LLMatcher:
        if terminal not in self._parsers:
            grammar = self._rules.render(terminal)
            self._parsers[terminal] = llguidance.LLMatcher(self._bytes, grammar, log_level=0, limits=FULL_BUDGET.limits)
        if error := self._parsers[terminal].get_error():
            raise Unenforceable(explain(error))
        return self._parsers[terminal]
