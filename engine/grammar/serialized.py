"""What the compiler and the matcher must agree on: xgrammar's view of the tokens, and `Grammar.serialized`."""

import json
from collections.abc import Collection, Sequence
from typing import NamedTuple

import xgrammar

_WHOLE = '"complete_fsm":'


class Compiled(NamedTuple):
    grammar: xgrammar.CompiledGrammar
    named_tokens: list[int]  # the special tokens that the grammar names, and so allows


def describe_tokens(token_bytes: Sequence[bytes], eos_ids: Collection[int]) -> xgrammar.TokenizerInfo:
    stop_ids = sorted(token for token in eos_ids if token < len(token_bytes))
    return xgrammar.TokenizerInfo(list(token_bytes), xgrammar.VocabType.RAW, stop_token_ids=stop_ids)


def dump(compiled: Compiled) -> str:
    grammar = _without_copies(compiled.grammar.serialize_json())
    return f"{json.dumps(compiled.named_tokens)}\n{grammar}"


def load(serialized: str, tokens: xgrammar.TokenizerInfo) -> Compiled:
    named_tokens, _, grammar = serialized.partition("\n")
    return Compiled(xgrammar.CompiledGrammar.deserialize_json(grammar, tokens), json.loads(named_tokens))


def _without_copies(serialized: str) -> str:
    """xgrammar writes the automaton of the whole grammar once for each rule. Each rule keeps only its own edges here.

    That makes a large grammar a tenth of the size, and as much quicker for a worker to load.
    """
    start = serialized.index(_WHOLE) + len(_WHOLE)
    whole, end = json.JSONDecoder().raw_decode(serialized, start)
    document = json.loads(serialized.replace(serialized[start:end], "null"))
    document["grammar"]["complete_fsm"] = whole
    edges, offsets = whole["edges"]["data_"], whole["edges"]["indptr_"]
    first = 0  # each rule's states follow those of the rule before
    for automaton, _, states in filter(None, document["grammar"]["per_rule_fsms"]):
        low, high = offsets[first], offsets[first + states]
        own = [0] * first + [offset - low for offset in offsets[first : first + states]]
        own += [high - low] * (len(offsets) - len(own))
        automaton[0] = whole | {"edges": {"data_": edges[low:high], "indptr_": own}, "edge_num": high - low}
        automaton[-1] = high - low
        first += states
    return json.dumps(document, separators=(",", ":")) if first == len(offsets) - 1 else serialized
