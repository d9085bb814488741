"""The passes of an EAGLE-3 head: one layer, whose row p joins a state for position p with the token at p + 1.

A state is the target's tapped hidden states, fused, or past what the target has computed, the head's own output.
So the spans here carry, for each position, the token after it.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from engine.drafting.proposers.eagle.spec import EagleSpec
from engine.drafting.proposers.eagle.weights import EagleWeights
from engine.drafting.proposers.passes import RESULTS, STATES, Passes, take_rows, wanted_rows
from engine.model.cache import KVCache
from engine.model.inputs import Span
from engine.model.layers.context import Context, Stage, Workspace
from forerun_kernels.protocol import Activation, Kernels, Matrix


class EagleHead:
    """`engine.drafting.proposers.head.Head`."""

    def __init__(
        self, spec: EagleSpec, weights: EagleWeights, cache: KVCache, kernels: Kernels[Any, Any], max_len: int
    ) -> None:
        self._spec, self._weights, self._kernels, self._hidden = spec, weights, kernels, spec.layer.hidden
        workspace, hidden = Workspace(kernels, cache.layers, None, spec.layer.rms_eps, max_len), self._hidden
        assert spec.attention.rope
        self._cos_sin = workspace.cos_sin(spec.attention.rope)
        self._filling = Passes(self._fill_stages, workspace, cache, (weights.fuse.inputs, hidden, hidden))
        self._advancing = Passes(self._advance_stages, workspace, cache, (hidden, hidden, hidden))
        self._logits = self._cos_sin.new_empty(0, spec.layer.vocab)

    def fill(self, spans: Sequence[Span], tapped: Tensor, sources: Sequence[int]) -> Tensor:
        """It needs neither attention nor the MLP."""
        if not sources:
            return tapped[:0, : self._hidden]
        states = self._filling.run(spans, take_rows(self._kernels, tapped, sources))
        return take_rows(self._kernels, states, wanted_rows(spans))

    def advance(self, spans: Sequence[Span], states: Tensor, drawn: Tensor | None = None) -> Tensor:
        return self._advancing.run(spans, states, drawn)

    def logits(self, states: Tensor) -> Tensor:
        count, head, normed = len(states), self._weights.head, states
        if not self._spec.norm_output:
            normed = states.new_empty(states.shape)
            self._kernels.rms_norm(states, self._weights.norm, self._spec.layer.rms_eps, normed)
        own = states.new_empty(count, self._spec.draft_vocab)
        self._kernels.linear(normed, head.matrix, own)
        if len(self._logits) < count:
            self._logits = head.new_logits(count, self._spec.layer.vocab, own.device)
        return head.spread(own, self._logits)

    def _fill_stages(self, context: Context) -> Iterator[Stage]:
        weights, fused = self._weights, context.buffer(RESULTS, self._hidden)
        tapped = normed = context.buffer(STATES, weights.fuse.inputs)
        if norms := weights.tap_norms:
            normed = context.buffer("normed taps", weights.fuse.inputs)
            for norm, part, out in zip(norms, tapped.chunk(len(norms), 1), normed.chunk(len(norms), 1), strict=True):
                yield Stage(partial(context.norm, part, norm, out))
        yield Stage(partial(context.kernels.linear, normed, weights.fuse, fused))
        yield Stage(partial(self._store, context, fused))

    def _advance_stages(self, context: Context) -> Iterator[Stage]:
        yield Stage(partial(self._store, context, context.buffer(STATES, self._hidden)))
        yield Stage(partial(self._attend, context))
        yield Stage(partial(self._feed_forward, context))

    def _store(self, context: Context, states: Tensor) -> None:
        """Leaves attention's input in the buffer `joined`: the embeddings beside the states."""
        kernels, weights, hidden = self._kernels, self._weights, self._hidden
        embedded, joined = context.buffer("normed", hidden), context.buffer("joined", 2 * hidden)
        keys, values = context.buffer("kv", 2 * weights.key.outputs).chunk(2, 1)
        kernels.embed(weights.embedding, context.batch.tokens, embedded)
        context.norm(embedded, weights.token_norm, joined[:, :hidden])
        context.norm(states, weights.state_norm, joined[:, hidden:])
        self._project(context, weights.key, weights.key_norm, keys)
        kernels.linear(joined, weights.value, values)
        kernels.store(keys, values, context.cache, context.batch.rows)

    def _attend(self, context: Context) -> None:
        kernels, weights, hidden = self._kernels, self._weights, self._hidden
        queries = context.buffer("queries", weights.query.outputs)
        attended = context.input_buffer("attended", weights.output)
        self._project(context, weights.query, weights.query_norm, queries)
        kernels.attend(queries, context.cache, context.batch.rows, attended, self._spec.attention.window)
        normed_states, states = context.buffer("joined", 2 * hidden)[:, hidden:], context.buffer(STATES, hidden)
        kernels.scale(normed_states if self._spec.norm_before_residual else states, 1.0, context.stream)
        kernels.linear(attended, weights.output, context.stream, add=True)

    def _feed_forward(self, context: Context) -> None:
        kernels, weights, stream = self._kernels, self._weights, context.stream
        normed, gated = context.input_buffer("normed", weights.gate_up), context.input_buffer("gated", weights.down)
        gate_up, results = context.buffer("gate_up", weights.gate_up.outputs), context.buffer(RESULTS, self._hidden)
        context.norm(stream, weights.mlp_norm, normed)
        kernels.linear(normed, weights.gate_up, gate_up)
        gate, up = gate_up.chunk(2, dim=1)
        kernels.glu(gate, up, gated, Activation(*self._spec.feed_forward.activation))
        kernels.linear(gated, weights.down, stream, add=True)
        if self._spec.norm_output:
            context.norm(stream, weights.norm, results)
        else:
            kernels.scale(stream, 1.0, results)

    def _project(self, context: Context, matrix: Matrix, norm: Tensor | None, out: Tensor) -> None:
        self._kernels.linear(context.buffer("joined", matrix.inputs), matrix, out)
        context.norm_heads(out, norm)
        self._kernels.rotate(out, context.batch.rows.positions, self._cos_sin, self._spec.attention.head_dim)
