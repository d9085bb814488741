"""Drafts copied from the request's `prediction`."""

import re
from collections.abc import Sequence
from itertools import takewhile
from operator import eq
from weakref import WeakValueDictionary

from engine.drafting.interface import Context, Guess, Guesser
from engine.drafting.proposers.copier import Copier, Place
from engine.drafting.proposers.index import NgramIndex
from engine.plan import Plan
from engine.vocabulary import Vocabulary

_LONGEST_MATCH = 32
_PIECE_CHARACTERS = 4096  # tokenized in one step, for which every running request waits
_WORD_START = re.compile(r"(?<=\S) (?=\S)|(?<=\S\n)(?=\w)|\Z")  # where tokenizers split a text anyway
_CHARACTERS_A_TOKEN = 8  # generous: text past this much of the context limit is not indexed


class _Text:
    """A prediction's tokens and their index, which grow by a piece in each step, far ahead of any answer."""

    def __init__(self, text: str, vocabulary: Vocabulary) -> None:
        self.index = NgramIndex([], 1, _LONGEST_MATCH)
        self._text, self._read, self._vocabulary = text, 0, vocabulary
        self.read_on()

    def read_on(self) -> None:
        if (start := self._read) < len(self._text):
            cut = _WORD_START.search(self._text, start + _PIECE_CHARACTERS, start + 2 * _PIECE_CHARACTERS)
            self._read = cut.start() if cut else len(self._text)
            self.index.tokens += self._vocabulary.encode(self._text[start : self._read])
            self.index.update()


class PredictionProposer:
    def __init__(self, vocabulary: Vocabulary, max_model_len: int) -> None:
        self.vocabulary = vocabulary
        self._most_characters = max_model_len * _CHARACTERS_A_TOKEN
        self._texts: WeakValueDictionary[str, _Text] = WeakValueDictionary()  # shared by a prompt's choices

    def begin(self, context: Context) -> Guesser | None:
        text = context.request.prediction
        return _Prediction(self, context, text[: self._most_characters]) if text else None

    def end(self, context: Context) -> None:
        pass

    def follow(self, context: Context, text: str) -> tuple[_Text, Copier]:
        if (shared := self._texts.get(text)) is None:
            shared = self._texts[text] = _Text(text, self.vocabulary)
        index = shared.index
        # An answer may be under way. As far as it equals the text, its place needs no search, which repeats mislead.
        at = len(context.request.prompt)
        same = sum(takewhile(bool, map(eq, index.tokens, context.tokens[at:])))
        start = Place(index.tokens, same, at + same)
        return shared, Copier(context, lambda: [index], 0, _LONGEST_MATCH, start)


class _Prediction:
    """Follows the text with LF line ends, or with CRLF once the answer has shown a carriage return."""

    def __init__(self, proposer: PredictionProposer, context: Context, text: str) -> None:
        self._proposer = proposer
        self._context = context
        self._text = text.replace("\r\n", "\n").replace("\r", "\n")
        self._checked = len(context.request.prompt)
        self._crlf = False
        self._shared, self._copier = proposer.follow(context, self._text)

    def guess(self) -> Sequence[Guess]:
        tokens, token_bytes = self._context.tokens, self._proposer.vocabulary.token_bytes
        if not self._crlf and any(b"\r" in token_bytes[token] for token in tokens[self._checked :]):
            self._crlf = True
            self._shared, self._copier = self._proposer.follow(self._context, self._text.replace("\n", "\r\n"))
        self._checked = len(tokens)
        if not self._context.draft:
            self._shared.read_on()
        return self._copier.guess()


def create(plan: Plan, vocabulary: Vocabulary) -> PredictionProposer:
    return PredictionProposer(vocabulary, plan.max_model_len)
