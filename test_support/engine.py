"""Engines on one tiny model, built in milliseconds with any capacity and any proposers."""

import dataclasses
import itertools
import random
from typing import NamedTuple

from engine.config import Config, SpeculativeConfig
from engine.drafting.interface import Guess, LoadedDraft
from engine.drafting.loading import free_proposers
from engine.drafting.planning import plan_draft
from engine.drafting.proposers import model as draft_model
from engine.drafting.proposers import self_draft
from engine.drafting.proposers.chains import without_waits
from engine.drafting.proposers.eagle.loader import EagleLoader
from engine.grammar.matcher import Matchers
from engine.local import LocalEngine
from engine.model.cache import KVCache, Slots
from engine.model.decoder import Decoder
from engine.model.rounding.target import load_target
from engine.model.weights import load_weights
from engine.plan import DraftSpec
from engine.protocol import Capacity, Finish, Request, Sampling, Stopping
from engine.ranks.rank import Rank
from engine.resolve import resolve
from engine.text.tokenizer import load_tokenizer
from engine.vocabulary import Vocabulary
from engine.worker.generation import Language
from engine.worker.speculation import Speculation
from engine.worker.worker import Worker
from forerun_kernels.select import load_kernels
from test_support.eagle import TAPS, write_tiny_head
from test_support.grammars import Inline, compile_grammar
from test_support.models import write_tiny_model


class Answer(NamedTuple):
    """Everything that speculation must not change."""

    tokens: tuple
    logprobs: tuple
    prompt_logprobs: tuple
    finish: Finish

    @classmethod
    def of(cls, outputs):
        assert not any(output.finish for output in outputs[:-1])
        joined = (sum((getattr(output, name) for output in outputs), ()) for name in cls._fields[:-1])
        return cls(*joined, outputs[-1].finish)


def drafted(outputs):
    return sum(len(output.drafted_by) for output in outputs)


def accepted(outputs):
    return sum(output.accepted for output in outputs)


def seeded_clock():
    """Each reading is a little later than the last, so that an adaptive engine drafts the same in every run."""
    rng = random.Random(0)
    return itertools.accumulate(iter(lambda: rng.uniform(1e-4, 2e-3), None)).__next__


class Scripted:
    """Proposes from known continuations, and errs at the given rate. Up to so many `rivals` stand beside a guess."""

    name = "lookup"

    def __init__(self, answers, error_rate=0.0, rivals=0):
        self.answers, self.error_rate, self.rivals, self.rng = answers, error_rate, rivals, random.Random(0)

    def begin(self, context):
        return _Script(self, context)

    def end(self, context):
        pass


class _Script(NamedTuple):
    proposer: Scripted
    context: object

    def guess(self):
        proposer, context = self
        offset = len(context.tokens) + len(context.draft) - len(context.request.prompt)
        answer = proposer.answers[context.request.id]
        token = answer[offset] if offset < len(answer) else 7
        if proposer.rng.random() < proposer.error_rate:
            token = next((other for other in range(token + 1, token + 300) if context.allows(other)), -1)
        if not proposer.rivals:
            return [Guess(token, None, 0.5)] if token >= 0 and context.allows(token) else []
        # Each label is new, so no chance is ever corrected, and the right token lies on any branch.
        rng = proposer.rng
        tokens = {token, *rng.sample(range(3, 130), rng.randint(0, proposer.rivals))}
        priors = {token: rng.random() / len(tokens) for token in tokens if token >= 0 and context.allows(token)}
        return [Guess(token, rng.random(), priors[token]) for token in sorted(priors, key=priors.get, reverse=True)]


class Rig:
    """The target's embedding is padded past the tokenizer, and the draft's to another size.

    `write(folder, **keys)` makes the target.
    """

    def __init__(self, folder, kernels=None, dtype="bfloat16", write=write_tiny_model, quantization=None, **flags):
        self.folder = write(folder / "target", dtype=dtype, vocab_size=544, eos_token_id=[2, 0])
        draft = write_tiny_model(folder / "draft", dtype=dtype, vocab_size=512, num_hidden_layers=1)
        speculation = SpeculativeConfig(model=str(draft))
        config = Config(str(self.folder), quantization=quantization, speculative_config=speculation, **flags)
        self.plan = resolve(config)
        self.head = write_tiny_head(folder / "head", self.folder, draft_vocab=400, **{TAPS: [0, 1]})
        headed = dataclasses.replace(config, speculative_config=SpeculativeConfig(model=str(self.head)))
        self._eagle = plan_draft(dataclasses.replace(self.plan, config=headed))
        self.kernels = kernels or load_kernels()
        self.vocabulary = Vocabulary.from_tokenizer(load_tokenizer(config))
        self.matchers = Matchers(self.vocabulary, self.plan.eos_ids, new_thread=Inline)
        self.weights = load_target(self.plan, self.kernels)
        self._small = load_weights(self.plan.draft.model, config, self.kernels, bits=8)
        narrow = self.plan.target.quantization or quantization == "int4"
        self._rounded = self.weights if narrow else self.weights.quantized(self.kernels, 4)

    def _draft(self, model, plan):
        match model:
            case "small":
                return draft_model.with_weights(plan, self.plan.draft, self._small)
            case "twin":
                return draft_model.with_weights(plan, DraftSpec("draft_model", 1, plan.target), self.weights)
            case "self":
                return self_draft.with_weights(plan, self._rounded)
            case "eagle":
                return EagleLoader().load(plan, self._eagle, Rank(self.kernels), self.weights, None)
        return LoadedDraft("")

    def worker(self, proposers=(), model=None, *, method="none", ceiling=8, adaptive=False, speculative=None, **limits):
        """`method` adds the real free proposers. `model`: small, twin (the target on its own cache), self or eagle."""
        spec = SpeculativeConfig(method=method, num_speculative_tokens=ceiling, adaptive=adaptive, **speculative or {})
        limits = {"block_size": 4, "max_model_len": 512, "max_sequences": 16, "token_budget": 128} | limits
        length = limits["max_model_len"]
        limits = {"blocks": 8 * length // limits["block_size"], "prefix_caching": True} | limits
        config = dataclasses.replace(self.plan.config, speculative_config=spec)
        plan = dataclasses.replace(self.plan, config=config, max_model_len=length)
        draft, clock = self._draft(model, plan), seeded_clock()
        snapshots = limits.pop("snapshots", 16)
        slots = Slots(limits["max_sequences"], snapshots, guessing=model == "self")
        limits["snapshots"] = snapshots if plan.target.recurrent else None
        cache = KVCache(plan.target, self.kernels, limits["blocks"], limits["block_size"], slots=slots)
        target = Decoder(plan.target, self.weights, cache, self.kernels, length, taps=draft.taps)
        free = [*free_proposers(plan, self.vocabulary), *((each.name, each) for each in proposers)]
        started = draft.start and without_waits(draft.start(Rank(self.kernels), target), self.kernels)
        speculation = Speculation(spec, free, started, clock, plan.has_experts)
        return Worker(
            Capacity(first_lookahead=speculation.first_lookahead, **limits),
            Language(self.vocabulary, len(self.vocabulary.token_bytes), frozenset(plan.eos_ids), length),
            self.kernels,
            target,
            speculation,
            self.matchers.new,
            clock,
        )

    def engine(self, *args, **kwargs):
        return LocalEngine(self.worker(*args, **kwargs))

    def request(self, prompt="Hello world, the cat is on", id="r", spec=None, **options):
        """Takes the fields of `Request`, `Sampling` and `Stopping` side by side."""
        options = {"max_tokens": 24, "logprobs": 2} | options

        def part(kind):
            return kind(**{f.name: options.pop(f.name) for f in dataclasses.fields(kind) if f.name in options})

        tokens = self.vocabulary.encode(prompt) if isinstance(prompt, str) else prompt
        grammar = spec and compile_grammar(spec, self.vocabulary)
        return Request(id, tuple(tokens), part(Sampling), part(Stopping), grammar=grammar, **options)

    def plain(self, request, max_model_len=512):
        """The oracle: the request alone, with speculation off."""
        engine = self.engine(max_model_len=max_model_len, blocks=max_model_len // 16 + 1, block_size=16)
        return Answer.of(engine.run([request])[request.id])

    def same_with_drafts(self, request, ceilings=(1, 2, 3, 5, 300), **limits):
        """Check right and partly right chains of each length, and a tree, against the oracle, and return its answer."""
        expected = self.plain(request, **limits)
        for ceiling in ceilings:
            for error_rate in (0.0, 0.3):
                proposer = Scripted({request.id: expected.tokens}, error_rate)
                outputs = self.engine([proposer], ceiling=ceiling, **limits).run([request])[request.id]
                assert Answer.of(outputs) == expected
                assert accepted(outputs) < len(expected.tokens)
                assert len(outputs[-1].drafted_by) <= len(outputs[-1].tokens)
                if error_rate == 0:
                    assert accepted(outputs) == drafted(outputs)
                    assert accepted(outputs) > 0 or len(expected.tokens) < 3
        proposer = Scripted({request.id: expected.tokens}, rivals=3)
        engine = self.engine([proposer], speculative={"tree_rows": 15}, **limits)
        assert Answer.of(engine.run([request])[request.id]) == expected
        return expected

    def text(self, answer):
        data = b"".join(self.vocabulary.text_bytes(token, True) for token in answer.tokens)
        return data[: len(data) - answer.finish.cut].decode(errors="replace")
