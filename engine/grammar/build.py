"""From a spec to a serialized grammar. This can take any time and memory, so the router runs it in a sandbox."""

import json
import re
from collections.abc import Collection, Sequence

import xgrammar

from engine.errors import RequestError
from engine.grammar import serialized
from engine.grammar.shortest import read_productions, shortest_lengths
from engine.grammar.shrinking import shrink
from engine.grammar.spec import GrammarSpec, Structure
from engine.grammar.structure import Lowering
from engine.protocol import Grammar

MAX_FORCED_CHARACTERS = 1 << 18  # a worker spells out forced text in one call, which must end
MAX_SERIALIZED_BYTES = 64 << 20  # a worker loads the grammar between two steps

_TOKEN_BUDGET = re.compile(r"^[\w.-]+\[[^\]]*max_tokens=", re.MULTILINE)  # depends on which masks were filled
_SOURCE_LOCATION = re.compile(r"\[[\d:]+\] \S+:\d+: ")


class GrammarBuilder:
    def __init__(self, token_bytes: Sequence[bytes], special_ids: Collection[int], eos_ids: Collection[int]) -> None:
        self._compiler = xgrammar.GrammarCompiler(serialized.describe_tokens(token_bytes, eos_ids), max_threads=1)
        self._special_texts = {token: token_bytes[token].decode(errors="replace") for token in sorted(special_ids)}

    def build(self, spec: GrammarSpec) -> Grammar:
        """Raises `RequestError` if the spec is at fault, and `MemoryError` if memory runs out."""
        lowering = Lowering()
        try:
            structure = lowering.lower(json.loads(spec.source), spec.param)
        except RecursionError:
            raise RequestError("The schema or pattern is nested too deeply.", spec.param) from None
        compiled = self._compile(structure, spec.param)
        _check_rules(str(compiled.grammar), spec.param)
        text = serialized.dump(serialized.Compiled(compiled, self._named_tokens(lowering.markers)))
        if len(text) > MAX_SERIALIZED_BYTES:
            raise RequestError(f"The compiled grammar takes more than {MAX_SERIALIZED_BYTES >> 20} MiB.", spec.param)
        return Grammar(spec.key, text)

    def _compile(self, structure: Structure, param: str | None) -> xgrammar.CompiledGrammar:
        tag = json.dumps({"type": "structural_tag", "format": structure}, ensure_ascii=False)
        try:
            if (shrunk := shrink(tag)) is None:
                return self._compiler.compile_structural_tag(tag)
            return self._compiler.compile_grammar(shrunk)
        except (RuntimeError, ValueError) as error:
            if "bad_alloc" in str(error):
                raise MemoryError from None
            reason = _SOURCE_LOCATION.sub("", str(error)).strip()[:500]
            raise RequestError(f"The grammar is not valid: {reason}", param) from None

    def _named_tokens(self, markers: set[str | int]) -> list[int]:
        texts = "\0".join(marker for marker in markers if isinstance(marker, str))
        return [token for token, text in self._special_texts.items() if token in markers or text in texts]


def _check_rules(ebnf: str, param: str | None) -> None:
    """A matcher must always have a way on, and an end to what is forced."""
    if _TOKEN_BUDGET.search(ebnf):
        raise RequestError("`max_tokens` on a grammar's rule is not supported.", param)
    productions = list(read_productions(ebnf))
    lengths = shortest_lengths(productions)
    if dead_ends := [production.rule for production in productions if production.rule not in lengths]:
        names = ", ".join(f"`{rule}`" for rule in list(dict.fromkeys(dead_ends))[:5])
        raise RequestError(f"The grammar has rules that can never end: {names}.", param)
    if max(lengths.values()) > MAX_FORCED_CHARACTERS:
        raise RequestError(f"The schema or grammar demands more than {MAX_FORCED_CHARACTERS} characters.", param)
