"""Makes a grammar of fewer rules, because xgrammar takes time and memory of rules × size to serialize one."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator

_ELEMENT = re.compile(r'"(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\]\S*|\S+')

_Elements = list[str]
_Grammar = dict[str, list[_Elements]]


def inline(rules: dict[str, list[str]], pinned: Collection[str]) -> dict[str, list[str]]:
    """What `root` reaches, less the aliases and the rules that fit where they are used. There is no dead end."""
    grammar = {name: [_ELEMENT.findall(alternative) for alternative in rules[name]] for name in rules}
    aliases = {name for name, body in grammar.items() if len(body) == len(body[0]) == 1 and name not in pinned}
    grammar = _rewrite(grammar, aliases.__contains__)
    uses = Counter(element.partition("{")[0] for body in grammar.values() for each in body for element in each)
    grammar = _rewrite(grammar, lambda name: name in grammar and uses[name] == 1 and name not in pinned)
    return {name: [" ".join(alternative) for alternative in body] for name, body in grammar.items()}


def _rewrite(grammar: _Grammar, may_inline: Callable[[str], bool]) -> _Grammar:
    rewritten: _Grammar = {}
    wanted = ["root"]
    for name in wanted:
        if name in grammar and name not in rewritten:
            rewritten[name] = list(_expand(grammar[name], grammar, may_inline))
            wanted += [element.partition("{")[0] for alternative in rewritten[name] for element in alternative]
    return rewritten


def _expand(body: list[_Elements], grammar: _Grammar, may_inline: Callable[[str], bool]) -> Iterator[_Elements]:
    """A rule with one alternative fits anywhere, and a rule with several where it is a whole alternative."""
    alternatives = list(body)
    for alternative in alternatives:
        elements: _Elements = []
        unread = alternative[::-1]
        while unread:
            element = unread.pop()
            if may_inline(element) and len(grammar[element]) == 1:
                unread += grammar[element][0][::-1]
            else:
                elements.append(element)
        if len(elements) == 1 and may_inline(elements[0]):
            alternatives += grammar[elements[0]]
        else:
            yield elements
