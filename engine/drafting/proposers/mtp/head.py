"""The passes of a checkpoint's own MTP head: one of the model's layers, with a KV cache of its own."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import cast

from torch import Tensor

from engine.checkpoint.layers import Attention as AttentionSpec
from engine.checkpoint.spec import ModelSpec
from engine.drafting.proposers.mtp.weights import MtpWeights
from engine.drafting.proposers.passes import RESULTS, STATES, Passes, final_states, take_rows, wanted_rows
from engine.model.cache import KVCache
from engine.model.decoder import Decoder, Span
from engine.model.layers.attention import Attention
from engine.model.layers.context import Context, Stage, Workspace


class LayerHead:
    """A state is the target's last hidden state or the head's own, each after its final norm."""

    def __init__(self, spec: ModelSpec, weights: MtpWeights, target: Decoder, max_len: int) -> None:
        kernels, hidden = target.kernels, spec.hidden
        cache = KVCache(spec, kernels, target.cache.blocks, target.cache.block_size)
        workspace = Workspace(kernels, cache.layers, None, spec.rms_eps, max_len)
        rope = cast(AttentionSpec, spec.mixers[0]).rope
        assert rope
        self._weights, self._target, self._hidden, self._cos_sin = weights, target, hidden, workspace.cos_sin(rope)
        self._filling = Passes(self._fill_stages, workspace, cache, (hidden, hidden, 0))
        self._advancing = Passes(self._advance_stages, workspace, cache, (hidden, hidden, hidden))
        self._logits = self._cos_sin.new_empty(0, spec.vocab)

    def fill(self, spans: Sequence[Span], tapped: Tensor, sources: Sequence[int]) -> Tensor:
        if not sources:
            return tapped[:0]
        target = self._target
        states = final_states(target.kernels, tapped, sources, target.weights.norm, target.spec.rms_eps)
        self._filling.run(spans, states)
        return take_rows(target.kernels, states, wanted_rows(spans))

    def advance(self, spans: Sequence[Span], states: Tensor, drawn: Tensor | None = None) -> Tensor:
        return self._advancing.run(spans, states, drawn)

    def logits(self, states: Tensor) -> Tensor:
        if len(self._logits) < len(states):
            self._logits = states.new_empty(len(states), self._logits.shape[1])
        logits = self._logits[: len(states)]
        self._target.kernels.linear(states, self._weights.ends.head, logits)
        return logits

    def _fill_stages(self, context: Context) -> Iterator[Stage]:
        yield Stage(partial(self._join, context))
        yield Stage(partial(self._store, context))

    def _advance_stages(self, context: Context) -> Iterator[Stage]:
        weights, stream = self._weights, context.stream
        yield Stage(partial(self._join, context))
        yield from weights.layer.mixer.stages(context, stream)
        yield from weights.layer.row_stages(context)
        yield Stage(partial(context.norm, stream, weights.norm, context.buffer(RESULTS, self._hidden)))

    def _join(self, context: Context) -> None:
        weights, hidden = self._weights, self._hidden
        embedded, joined = context.buffer("normed", hidden), context.buffer("joined", 2 * hidden)
        context.kernels.embed(weights.ends.embedding, context.batch.tokens, embedded)
        context.norm(embedded, weights.token_norm, joined[:, :hidden])
        context.norm(context.buffer(STATES, hidden), weights.state_norm, joined[:, hidden:])
        context.kernels.linear(joined, weights.join, context.stream)

    def _store(self, context: Context) -> None:
        """This follows every pass of the target, so it leaves out the queries, attention and the feed-forward."""
        kernels, rows, mixer = context.kernels, context.batch.rows, self._weights.layer.mixer
        attention, matrix = cast(Attention, mixer.body), self._weights.keys_and_values
        normed, projected = context.buffer("normed", self._hidden), context.buffer("kv", matrix.outputs)
        keys, values = projected.chunk(2, dim=1)
        assert mixer.norm is not None
        context.norm(context.stream, mixer.norm, normed)
        kernels.linear(normed, matrix, projected)
        context.norm_heads(keys, attention.key_norm)
        kernels.rotate(keys, rows.positions, self._cos_sin, attention.spec.head_dim)
        kernels.store(keys, values, context.cache, rows)
