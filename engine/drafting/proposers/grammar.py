"""Drafts of the text that a grammar forces. They are verified like any other: the model picks the tokenization."""

from collections.abc import Sequence
from dataclasses import dataclass

from engine.drafting.interface import Context, Guess, Guesser
from engine.plan import Plan
from engine.vocabulary import Vocabulary


class GrammarProposer:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary

    def begin(self, context: Context) -> Guesser | None:
        return _ForcedText(context, self._vocabulary) if context.request.grammar else None

    def end(self, context: Context) -> None:
        pass


@dataclass(frozen=True)
class _ForcedText:
    context: Context
    vocabulary: Vocabulary

    def guess(self) -> Sequence[Guess]:
        text = self.context.forced_text()
        tokens = self.vocabulary.encode(text) if text else []
        if not tokens or not self.context.allows(tokens[0]):
            return ()
        token, is_last = tokens[0], len(tokens) == 1
        if not text[0].isalnum():
            # The last token may merge with the free text after it. Some nearly always do, so each has its own label.
            return [Guess(token, (token, is_last), 0.7 if is_last else 0.9)]
        # A model that did not expect a word spells it in odd pieces, and all the more once it has begun to.
        previous = (self.context.draft or self.context.tokens)[-1]
        inside_word = self.vocabulary.token_bytes[previous][-1:].isalnum()
        return [Guess(token, "inside a word" if inside_word else "a word", 0.6 if inside_word else 0.8)]


def create(plan: Plan, vocabulary: Vocabulary) -> GrammarProposer:
    return GrammarProposer(vocabulary)
