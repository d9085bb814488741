"""Whether a grammar can write a value, in any of its spellings."""

import json
from decimal import Decimal

from engine.grammar.parser import Parser, Source, Tokens


class Speller:
    """Numbers may be written without an exponent and with other trailing zeros, and members in the grammar's order."""

    def __init__(self, tokens: Tokens, grammar):
        source = Source.load(grammar.serialized)
        self._start = Parser.load(tokens, source.lark, source.budget)

    def can_write(self, value, any_order):
        self._parser, self._any_order = self._start.copy(), any_order
        return self._value(value, "") and self._parser.complete

    def _put(self, text):
        """Takes all of the text, or none."""
        data = text.encode(errors="surrogatepass")
        taken = self._parser.consume_bytes(data)
        if taken < len(data):
            self._parser.rollback(taken)
        return taken == len(data)

    def _fits(self, text):
        return self._put(text) and not self._parser.rollback(len(text.encode()))

    def _value(self, value, following):
        """`following` is the byte that must be able to come next."""
        if isinstance(value, dict):
            return self._object(value)
        if isinstance(value, list):
            ends = [","] * (len(value) - 1) + ["]"]
            items = (self._put(", " * bool(at)) and self._value(item, ends[at]) for at, item in enumerate(value))
            return self._put("[") and all(items) and self._put("]")
        for text in _spellings(value):
            if self._put(text):
                if self._fits(following) if following else self._parser.complete:
                    return True
                self._parser.rollback(len(text.encode()))
        return False

    def _object(self, members):
        left, separator = list(members), ""
        if not self._put("{"):
            return False
        while left:
            name = self._first(left, members, separator) if self._any_order else left[0]
            left.remove(name)
            if not (self._put(separator + _key(name)) and self._value(members[name], "," if left else "}")):
                return False
            separator = ", "
        return self._put("}")

    def _first(self, names, members, separator):
        """The member after which most of those that may come now still may."""
        possible = [name for name in names if self._fits(separator + _key(name))]
        if len(possible) < 2:
            return (possible or names)[0]
        here, scores = self._parser, {}
        for name in possible:
            self._parser = here.copy()
            written = self._put(separator + _key(name)) and self._value(members[name], ",")
            scores[name] = sum(self._fits(", " + _key(other)) for other in possible if other != name) if written else -1
            if scores[name] == len(possible) - 1:
                break
        self._parser = here
        return max(scores, key=scores.get)


def _key(name):
    return json.dumps(name, ensure_ascii=False) + ": "


def _spellings(value):
    yield json.dumps(value, ensure_ascii=False)
    if isinstance(value, int | float) and not isinstance(value, bool):
        plain = str(int(value)) if value == int(value) else f"{Decimal(repr(value)):f}"
        yield plain
        yield plain + ("0" if "." in plain else ".0")
