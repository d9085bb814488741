"""Drafts from an EAGLE-3 head, which reads the target's hidden states and so fills its KV with every target pass.

The head's slot p holds the token at p + 1, and is filled only once that token is committed, before the scheduler
can share the block. The last slot of a shared block thus holds the next token of the request that computed it.
A request that goes on with another token reads that one slot stale, rather than spoil it for the others.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor

from engine.checkpoint.files import ModelFiles
from engine.drafting.interface import Context, Guess, LoadedDraft
from engine.drafting.proposers.eagle.head import EagleHead
from engine.drafting.proposers.eagle.spec import EagleSpec, is_head, read_eagle
from engine.drafting.proposers.eagle.weights import load_eagle_weights
from engine.drafting.proposers.model import choose
from engine.errors import StartupError
from engine.model.cache import KVCache
from engine.model.decoder import PASS_ROWS, Decoder, Span
from engine.model.weights import Weights
from engine.plan import DraftSpec, Plan
from engine.ranks.rank import Rank
from forerun_kernels.protocol import Kernels


class _Row(NamedTuple):
    """The next one that the head will run for a request."""

    position: int
    state: Tensor


class EagleProposer:
    recurrent = True

    def __init__(self, head: EagleHead, target: Decoder, kernels: Kernels[Any, Any], max_len: int) -> None:
        self._head = head
        self._target = target
        self._kernels = kernels
        self._max_len = max_len
        # Weak, since a request's last pass is observed after it has left.
        self._next: WeakKeyDictionary[Context, _Row] = WeakKeyDictionary()

    def backlog(self, context: Context) -> int | None:
        known, row = len(context.tokens) + len(context.draft), self._next.get(context)
        return None if row is None or known >= self._max_len else known - 1 - row.position

    def catch_up(self, context: Context, count: int) -> None:
        for _ in range(count):
            self._advance([context])

    def guess(self, contexts: Sequence[Context]) -> list[Guess | None]:
        return choose(self._kernels, self._head.logits(self._advance(contexts)), contexts)

    def observe(self, contexts: Sequence[Context], spans: Sequence[Span]) -> None:
        filling: dict[Context, Span] = {}
        sources: list[int] = []
        first = 0
        for context, (tokens, start, blocks, *_) in zip(contexts, spans, strict=True):
            self.forget(context)
            if (end := min(context.computed, self._max_len)) > start:
                filling[context] = Span(context.tokens[start + 1 : end + 1], start, blocks, 1)
                sources += range(first, first + end - start)
            first += len(tokens)
        states = self._head.fill(list(filling.values()), self._target.tapped, sources)
        for (context, span), state in zip(filling.items(), states, strict=True):
            self._next[context] = _Row(span.start + len(span.tokens) - 1, state)

    def settle(self, context: Context) -> None:
        pass  # `observe` replaces what was read of the draft

    def forget(self, context: Context) -> None:
        self._next.pop(context, None)

    def blocks_reused(self, blocks: Sequence[int]) -> None:
        pass

    def _advance(self, contexts: Sequence[Context]) -> Tensor:
        rows = [self._next[context] for context in contexts]
        spans = [
            Span([_token_at(context, row.position + 1)], row.position, context.blocks, 0)
            for context, row in zip(contexts, rows, strict=True)
        ]
        states = self._head.advance(spans, [row.state for row in rows])
        for context, row, state in zip(contexts, rows, states, strict=True):
            self._next[context] = _Row(row.position + 1, state)
        return states


class EagleLoader:
    noun = "an EAGLE-3 head"

    def claims(self, files: ModelFiles) -> bool:
        return is_head(files)

    def read(self, plan: Plan, files: ModelFiles) -> DraftSpec:
        options = dict(vars(read_eagle(files, plan.target)))
        if plan.config.speculative_config.draft_tensor_parallel_size not in (None, 1):
            raise StartupError("An EAGLE-3 head runs on one rank; drop draft_tensor_parallel_size.")
        return DraftSpec("eagle3", 1, options.pop("layer"), options.pop("taps"), options)

    def load(self, plan: Plan, draft: DraftSpec, rank: Rank, target: Weights, spare_bytes: int | None) -> LoadedDraft:
        spec, config, kernels, max_len = eagle_spec(draft), plan.config, rank.kernels, plan.draft_max_len
        weights = load_eagle_weights(spec, plan.target, config, kernels, target.embedding)

        def start(rank: Rank, decoder: Decoder) -> EagleProposer:
            cache = KVCache(spec.layer, kernels, decoder.cache.blocks, decoder.cache.block_size)
            head = EagleHead(spec, weights, cache, kernels, max_len, max(PASS_ROWS, config.max_num_seqs))
            return EagleProposer(head, decoder, kernels, max_len)

        return LoadedDraft(f"the EAGLE-3 head {config.speculative_config.model}", start, draft.taps)


def eagle_spec(draft: DraftSpec) -> EagleSpec:
    assert draft.model
    return EagleSpec(draft.model, draft.taps, **draft.options)


def _token_at(context: Context, position: int) -> int:
    beyond = position - len(context.tokens)
    return context.tokens[position] if beyond < 0 else context.draft[beyond]
