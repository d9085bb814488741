"""Drafts copied from the request's `prediction`."""

from itertools import takewhile
from operator import eq
from weakref import WeakValueDictionary

from engine.drafting.interface import Context, Guess, Guesser
from engine.drafting.proposers.copier import Copier, Place
from engine.drafting.proposers.index import NgramIndex
from engine.plan import Plan
from engine.vocabulary import Vocabulary

_LONGEST_MATCH = 32
_CHARACTERS_A_TOKEN = 8  # generous: text past this much of the context limit is not indexed


class PredictionProposer:
    def __init__(self, vocabulary: Vocabulary, max_model_len: int) -> None:
        self.vocabulary = vocabulary
        self._most_characters = max_model_len * _CHARACTERS_A_TOKEN
        self._indexes: WeakValueDictionary[str, NgramIndex] = WeakValueDictionary()  # shared by a prompt's choices

    def begin(self, context: Context) -> Guesser | None:
        text = context.request.prediction
        return _Prediction(self, context, text[: self._most_characters]) if text else None

    def end(self, context: Context) -> None:
        pass

    def follow(self, context: Context, text: str) -> Copier:
        index = self._indexes.get(text)
        if index is None:
            index = self._indexes[text] = NgramIndex(self.vocabulary.encode(text), 1, _LONGEST_MATCH)
            index.update()
        # An answer may be under way. As far as it equals the text, its place needs no search, which repeats mislead.
        at = len(context.request.prompt)
        same = sum(takewhile(bool, map(eq, index.tokens, context.tokens[at:])))
        start = Place(index.tokens, same, at + same)
        return Copier(context, lambda: [index], 0, _LONGEST_MATCH, start)


class _Prediction:
    """Follows the text with LF line ends, or with CRLF once the answer has shown a carriage return."""

    def __init__(self, proposer: PredictionProposer, context: Context, text: str) -> None:
        self._proposer = proposer
        self._context = context
        self._text = text.replace("\r\n", "\n").replace("\r", "\n")
        self._checked = len(context.request.prompt)
        self._crlf = False
        self._copier = proposer.follow(context, self._text)

    def guess(self) -> Guess | None:
        tokens, token_bytes = self._context.tokens, self._proposer.vocabulary.token_bytes
        if not self._crlf and any(b"\r" in token_bytes[token] for token in tokens[self._checked :]):
            self._crlf = True
            self._copier = self._proposer.follow(self._context, self._text.replace("\n", "\r\n"))
        self._checked = len(tokens)
        return self._copier.guess()


def create(plan: Plan, vocabulary: Vocabulary) -> PredictionProposer:
    return PredictionProposer(vocabulary, plan.max_model_len)
