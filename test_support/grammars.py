"""Grammars for tests: compiled in this process, and drawn at random."""

import json
import random
from concurrent.futures import Executor, Future
from types import SimpleNamespace

import numpy as np

from engine.grammar.build import GrammarBuilder
from engine.grammar.matcher import Matchers
from engine.vocabulary import Vocabulary
from forerun_kernels.sampling import mask_allows
from test_support.models import tiny_tokenizer

_WORDS = ("name", "age", "id", "tags", "kind", "é", 'a"b', "x y", "日本")
_PATTERNS = ("^[a-c]{2,4}$", r"^\d{3}-\d$", "^(yes|no)!?$", "^.{1,3}$", '^["\\\\]x$', r"^[^a]\s\w$")
_FORMATS = ("date", "date-time", "uuid", "ipv4")


class Inline(Executor):
    """In place of a matcher's thread, so that no test depends on how long a mask takes."""

    def submit(self, work, *arguments):
        future = Future()
        try:
            future.set_result(work(*arguments))
        except Exception as error:
            future.set_exception(error)
        return future


def compile_grammar(spec, vocabulary):
    return GrammarBuilder(vocabulary.token_bytes, vocabulary.special_ids).build(spec).grammar


def accepts(matchers, grammar, text):
    """Whether the masks let a finished document through, byte by byte."""
    matcher = ready(matchers.new(grammar))
    singles = {data[0]: token for token, data in enumerate(matchers.vocabulary.token_bytes) if len(data) == 1}
    for byte in text:
        if not mask_allows(matcher.mask(), singles[byte]):
            return False
        matcher.commit(singles[byte])
    return matcher.complete


def ready(matcher):
    assert matcher.ready(600)
    return matcher


def allowed_tokens(mask):
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()


class Playground:
    """Compiles and matches grammars over the tiny tokenizer, with two end-of-sequence ids and no model."""

    eos_ids = (0, 2)

    def __init__(self):
        tokenizer = SimpleNamespace(backend_tokenizer=tiny_tokenizer(), all_special_ids=[])
        self.vocabulary = Vocabulary.from_tokenizer(tokenizer)
        self.matchers = Matchers(self.vocabulary, self.eos_ids, new_thread=Inline)
        self.builder = GrammarBuilder(self.vocabulary.token_bytes, self.vocabulary.special_ids)
        self._closers = {token for token, data in enumerate(self.vocabulary.token_bytes) if data in b'"]},'}

    def compile(self, spec):
        return self.builder.build(spec).grammar

    def matcher(self, spec):
        return ready(self.matchers.new(self.compile(spec)))

    def accepts(self, spec, value):
        """Whether the grammar has this text, or this value as `json.dumps` writes it."""
        text = value if isinstance(value, bytes) else json.dumps(value, ensure_ascii=False).encode()
        return accepts(self.matchers, self.compile(spec), text)

    def walks(self, spec, count=20, haste=0.3, limit=600, may_all_stray=False):
        """The texts of those seeded random walks through the masks that end. `haste` favours closing and ending."""
        grammar, rng = self.compile(spec), random.Random(spec.key)
        texts = [self._walk(ready(self.matchers.new(grammar)), rng, haste, limit) for _ in range(count)]
        assert may_all_stray or any(text is not None for text in texts)
        return [text for text in texts if text is not None]

    def _walk(self, matcher, rng, haste, limit):
        text = b""
        for _ in range(limit):
            allowed = allowed_tokens(matcher.mask())
            assert allowed, text
            closing = [token for token in allowed if token in self._closers or token in self.eos_ids]
            token = rng.choice(closing if closing and rng.random() < haste else allowed)
            if token in self.eos_ids:
                return text.decode()
            matcher.commit(token)
            text += self.vocabulary.token_bytes[token]
        return None


def random_schema(rng, depth=2):
    """The schema of an object. Every value in it is bounded, so even a random model soon ends its document."""
    names = rng.sample(_WORDS, rng.randint(1, 3))
    return {
        "type": "object",
        "properties": {name: _random_value(rng, depth) for name in names},
        "required": [name for name in names if rng.random() < 0.7],
        "additionalProperties": False,
    }


def _random_value(rng, depth):
    low = rng.randint(-120, 120)
    kinds = [
        lambda: {"type": rng.choice(["boolean", "null", ["boolean", "null"]])},
        lambda: {"type": "integer", "minimum": low, "maximum": low + rng.randint(0, 300)},
        lambda: {"type": "number", "exclusiveMinimum": low / 8, "maximum": low / 8 + rng.randint(1, 9)},
        lambda: {"type": "string", "minLength": rng.randint(0, 2), "maxLength": rng.randint(2, 6)},
        lambda: {"type": "string", "pattern": rng.choice(_PATTERNS)},
        lambda: {"type": "string", "format": rng.choice(_FORMATS)},
        lambda: {"enum": rng.sample([*_WORDS, 1, 2.5, None, True, [1, "a"]], rng.randint(1, 4))},
    ]
    if depth:
        kinds += [
            lambda: random_schema(rng, depth - 1),
            lambda: {"anyOf": [_random_value(rng, depth - 1), {"type": "null"}]},
            lambda: {"type": "array", "items": _random_value(rng, depth - 1), "minItems": low % 2, "maxItems": 3},
        ]
    return rng.choice(kinds)()
