"""From a Lark grammar without recursion to a regular expression.

Inside a JSON string a line feed and a quote both start with a backslash, where a greedy lexer could not end a
terminal. So a grammar for a string's text has to become one terminal.
"""

import json
import re

from engine.grammar.lark import Unenforceable

_LONGEST = 1 << 17  # each use of a rule copies it
_TOKEN = re.compile(
    r'[ \t\r]+|(?://|#).*|(?P<token>"(?:\\.|[^"\\\n])*"i?|/(?:\\.|[^/\\\n])+/[a-z]*|\n|->|\.\.|\{[\d, ]+\}|%?[\w-]+|.)'
)
_NAME = re.compile(r"[A-Za-z_][\w-]*")
_FLAGS = re.compile(r"\(\?([a-z]+)\)")
_DECIMAL = r"[0-9]+\.[0-9]*|\.[0-9]+"
_FLOAT = rf"[0-9]+[eE][+-]?[0-9]+|(?:{_DECIMAL})(?:[eE][+-]?[0-9]+)?"
_COMMON = {
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "DECIMAL": _DECIMAL,
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[+-]?(?:{_FLOAT})",
    "NUMBER": f"{_FLOAT}|[0-9]+",
    "SIGNED_NUMBER": f"[+-]?(?:{_FLOAT}|[0-9]+)",
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[A-Za-z]",
    "WORD": "[A-Za-z]+",
    "CNAME": "[A-Za-z_][A-Za-z0-9_]*",
    "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"',
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
}


def grouped(pattern: str, flags: str = "") -> str:
    """The pattern as one item of a larger one."""
    if leading := _FLAGS.match(pattern):
        pattern, flags = pattern[leading.end() :], flags + leading[1]
    return f"(?{flags}:{pattern})"


def lark_as_regex(text: str) -> str:
    """Raises `Unenforceable`."""
    return _Grammar(text).pattern()


class _Grammar:
    def __init__(self, text: str) -> None:
        self._bodies: dict[str, list[str]] = {}
        self._patterns: dict[str, str | None] = {}  # None while it is being written
        self._ignored: list[str] = []
        self._gap = ""  # what may stand before each terminal of a rule
        lines: list[list[str]] = [[]]
        for token in (found["token"] for found in _TOKEN.finditer(text) if found["token"]):
            if token == "\n":
                lines += [[]] if lines[-1] else []
            elif token == "|" and not lines[-1] and len(lines) > 1:
                lines.pop()
                lines[-1].append(token)
            else:
                lines[-1].append(token)
        for line in filter(None, lines):
            self._read(line)

    def pattern(self) -> str:
        if self._ignored:
            self._gap = self._whole(self._ignored[1:], in_rule=False) + "*"
        return self._named("start") + self._gap

    def _read(self, line: list[str]) -> None:
        match line[1:] if line[0] in "?!" else line:
            case ["%import", "common", ".", name, "->", alias] if name in _COMMON:
                self._patterns[alias] = grouped(_COMMON[name])
            case ["%import", "common", *rest] if (names := set(rest) - set(".(,)")) <= _COMMON.keys():
                self._patterns |= {name: grouped(_COMMON[name]) for name in names}
            case ["%ignore", *body]:
                self._ignored += ["|", *body]
            case [name, ":", *body] if _NAME.fullmatch(name):
                self._bodies[name] = body
            case _:
                raise Unenforceable(f"the server cannot read the line `{' '.join(line)[:80]}`")

    def _named(self, name: str) -> str:
        if name not in self._patterns:
            if name not in self._bodies:
                raise Unenforceable(f"`{name[:80]}` is not defined")
            self._patterns[name] = None
            self._patterns[name] = self._whole(self._bodies[name], in_rule=not name.isupper())
        if (pattern := self._patterns[name]) is None:
            raise Unenforceable(f"`{name[:80]}` is recursive")
        return pattern

    def _whole(self, body: list[str], in_rule: bool) -> str:
        return self._choice(["\n", *reversed(body)], "\n", in_rule)

    def _choice(self, tokens: list[str], end: str, in_rule: bool) -> str:
        """Takes `tokens` from their end, up to and with `end`."""
        pattern = ""
        while (token := tokens.pop()) != end:
            if token == "|":
                pattern += "|"
            elif token == "->" and _NAME.fullmatch(tokens[-1]):
                tokens.pop()
            else:
                pattern += self._item(token, tokens, in_rule) + _repetition(tokens)
            if len(pattern) > _LONGEST:
                raise Unenforceable("it is too large")
        return f"(?:{pattern})"

    def _item(self, token: str, tokens: list[str], in_rule: bool) -> str:
        if token == "(":
            return self._choice(tokens, ")", in_rule)
        if token == "[":
            return f"(?:{self._choice(tokens, ']', in_rule)}?)"
        if _NAME.fullmatch(token):
            terminal = self._named(token)
            if not token.isupper():
                return terminal
        elif token.startswith('"') and tokens[-1] == "..":
            tokens.pop()
            terminal = f"[{_literal(token)}-{_literal(tokens.pop())}]"
        elif token.startswith('"'):
            terminal = grouped(_literal(token.removesuffix("i")), "i" * token.endswith("i"))
        elif token.startswith("/") and len(token) > 1:
            terminal = grouped(*token[1:].rsplit("/", 1))
        else:
            raise Unenforceable(f"the server cannot read {token[:80]!r} in a rule")
        return f"(?:{self._gap}{terminal})" if in_rule else terminal


def _literal(token: str) -> str:
    try:
        return re.escape(json.loads(token, strict=False))
    except (ValueError, TypeError):
        raise Unenforceable(f"the server cannot read the text {token[:80]}") from None


def _repetition(tokens: list[str]) -> str:
    match tokens[-4:][::-1]:
        case ["~", low, "..", high] if low.isdigit() and high.isdigit():
            del tokens[-4:]
            return f"{{{low},{high}}}"
        case ["~", count, *_] if count.isdigit():
            del tokens[-2:]
            return f"{{{count}}}"
        case [token, *_] if token in "?*+" or (token.startswith("{") and len(token) > 1):
            return tokens.pop().replace(" ", "")
    return ""
