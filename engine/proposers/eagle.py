"""Drafts from an EAGLE-3 head, which reads the target's hidden states and so fills its KV with every target pass.

The head's slot p holds the token at p + 1, and is filled only once that token is committed, before the scheduler
can share the block. The last slot of a shared block thus holds the next token of the request that computed it.
A request that goes on with another token reads that one slot stale, rather than spoil it for the others.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor

from engine.model.cache import KVCache
from engine.model.decoder import PASS_ROWS, Decoder, Span
from engine.model.eagle import EagleHead
from engine.model.eagle_weights import load_eagle_weights
from engine.plan import Plan
from engine.proposers.interface import Context, Guess
from engine.proposers.model import choose
from kernels.protocol import Kernels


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
        for context, (tokens, start, blocks, _) in zip(contexts, spans, strict=True):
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


def load_eagle(plan: Plan, kernels: Kernels[Any, Any], target: Decoder, blocks: int, block_size: int) -> EagleProposer:
    """`target` is rank 0's decoder, made with the head's taps."""
    spec, config = plan.eagle, plan.config
    assert spec is not None
    max_len = min(plan.max_model_len, config.speculative_config.max_model_len or plan.max_model_len)
    weights = load_eagle_weights(spec, plan.target, config, kernels, target.weights.embedding)
    cache = KVCache(spec.layer, kernels, blocks, block_size)
    head = EagleHead(spec, weights, cache, kernels, max_len, max(PASS_ROWS, config.max_num_seqs))
    return EagleProposer(head, target, kernels, max_len)


def _token_at(context: Context, position: int) -> int:
    beyond = position - len(context.tokens)
    return context.tokens[position] if beyond < 0 else context.draft[beyond]
