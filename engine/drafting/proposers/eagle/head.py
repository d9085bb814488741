"""The passes of an EAGLE-3 head: one layer, whose row p joins a state for position p with the token at p + 1.

A state is the target's tapped hidden states, fused, or past what the target has computed, the head's own output.
So the spans here carry, for each position, the token after it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine.drafting.proposers.eagle.spec import EagleSpec
from engine.drafting.proposers.eagle.weights import EagleWeights
from engine.model.cache import KVCache
from engine.model.inputs import Span, cut_into_passes
from engine.model.padding import new_inputs
from engine.model.rotary import rotary_table
from forerun_kernels.protocol import Activation, Kernels, Matrix, Rows


class Activations(NamedTuple):
    """float32 [rows, width] each."""

    hidden: Tensor
    normed: Tensor
    qkv: Tensor
    attended: Tensor
    gate_up: Tensor
    gated: Tensor

    def first(self, rows: int) -> "Activations":
        return Activations(*(buffer[:rows] for buffer in self))


class EagleHead:
    def __init__(
        self,
        spec: EagleSpec,
        weights: EagleWeights,
        cache: KVCache,
        kernels: Kernels[Any, Any],
        max_len: int,
        max_rows: int,
    ) -> None:
        layer = self._layer = spec.layer
        self._spec, self._weights, self._kernels, self._max_rows = spec, weights, kernels, max_rows
        (self._cache,) = cache.layers
        rope = spec.attention.rope
        assert rope
        self._cos_sin = rotary_table(rope.frequencies, max_len, rope.scale).to(kernels.device)
        self._inputs = new_inputs(kernels, max_rows, max_len, cache.block_size, cache.blocks)
        queries, keys, inner = weights.query.outputs, weights.key.outputs, spec.feed_forward.width
        widths = layer.hidden, layer.hidden, queries + 2 * keys, queries, 2 * inner, inner
        self._activations = Activations(*(self._cos_sin.new_empty(max_rows, width) for width in widths))
        self._tapped = self._cos_sin.new_empty(max_rows, weights.fuse.inputs)
        self._joined = self._cos_sin.new_empty(max_rows, 2 * layer.hidden)
        self._logits = self._cos_sin.new_empty(0, layer.vocab)

    def fill(self, spans: Sequence[Span], tapped: Tensor, sources: Sequence[int]) -> Tensor:
        """Store the spans' KV, which needs neither attention nor the MLP. Row i reads `tapped[sources[i]]`.

        Returns [sum of `Span.logits`, hidden]: the states that those rows read.
        """
        index = torch.tensor(sources, dtype=torch.int32, device=tapped.device)
        states = tapped.new_empty(sum(span.logits for span in spans), self._layer.hidden)
        row = done = 0
        for part in cut_into_passes(spans, self._max_rows):
            count, kept = self._inputs.stage(part)
            (tokens, rows, *_), wanted = self._inputs.views(count, kept)
            x = self._activations.first(count)
            self._kernels.take_rows(tapped, index[row : row + count], self._tapped[:count])
            self._kernels.linear(self._normed(self._tapped[:count]), self._weights.fuse, x.hidden)
            self._store(tokens, rows, x)
            if kept:
                self._kernels.take_rows(x.hidden, wanted, states[done : done + kept])
            row, done = row + count, done + kept
        return states

    def advance(self, spans: Sequence[Span], states: Sequence[Tensor]) -> Tensor:
        """The spans' rows, each from its state [hidden]. Returns [rows, hidden]: the states for their children."""
        results, row = [], 0
        for part in cut_into_passes(spans, self._max_rows):
            count = sum(len(span.tokens) for span in part)
            results.append(self._advance(part, states[row : row + count]))
            row += count
        return results[0] if len(results) == 1 else torch.cat(results)

    def _advance(self, spans: Sequence[Span], states: Sequence[Tensor]) -> Tensor:
        kernels, weights, layer = self._kernels, self._weights, self._layer
        (tokens, rows, *_), _ = self._inputs.views(*self._inputs.stage(spans))
        x = self._activations.first(len(states))
        torch.stack(list(states), out=x.hidden)
        joined = self._store(tokens, rows, x)
        queries = x.qkv[:, : weights.query.outputs]
        self._project(joined, weights.query, weights.query_norm, rows, queries)
        kernels.attend(queries, self._cache, rows, x.attended, self._spec.attention.window)
        stream = joined[:, layer.hidden :] if self._spec.norm_before_residual else x.hidden
        kernels.linear(x.attended, weights.output, stream, add=True)
        kernels.rms_norm(stream, weights.mlp_norm, layer.rms_eps, x.normed)
        kernels.linear(x.normed, weights.gate_up, x.gate_up)
        gate, up = x.gate_up.chunk(2, dim=1)
        kernels.glu(gate, up, x.gated, Activation(*self._spec.feed_forward.activation))
        kernels.linear(x.gated, weights.down, stream, add=True)
        return self._final_norm(stream) if self._spec.norm_output else stream.clone()

    def logits(self, states: Tensor) -> Tensor:
        """[rows, the target's vocab], by the target's token ids, for what `advance` gave. Valid until the next call."""
        count, head = len(states), self._weights.head
        own = states.new_empty(count, self._spec.draft_vocab)
        self._kernels.linear(states if self._spec.norm_output else self._final_norm(states), head.matrix, own)
        if len(self._logits) < count:
            self._logits = head.new_logits(count, self._layer.vocab, own.device)
        return head.spread(own, self._logits)

    def _normed(self, tapped: Tensor) -> Tensor:
        if not (norms := self._weights.tap_norms):
            return tapped
        normed = torch.empty_like(tapped)
        for norm, part, out in zip(norms, tapped.chunk(len(norms), 1), normed.chunk(len(norms), 1), strict=True):
            self._kernels.rms_norm(part, norm, self._layer.rms_eps, out)
        return normed

    def _store(self, tokens: Tensor, rows: Rows, x: Activations) -> Tensor:
        """Store the KV of the states in `x.hidden`. Returns attention's input: the embeddings beside the states."""
        kernels, weights, layer = self._kernels, self._weights, self._layer
        joined = self._joined[: len(tokens)]
        keys, values = x.qkv[:, weights.query.outputs :].chunk(2, 1)
        kernels.embed(weights.embedding, tokens, x.normed)
        kernels.rms_norm(x.normed, weights.token_norm, layer.rms_eps, joined[:, : layer.hidden])
        kernels.rms_norm(x.hidden, weights.state_norm, layer.rms_eps, joined[:, layer.hidden :])
        self._project(joined, weights.key, weights.key_norm, rows, keys)
        kernels.linear(joined, weights.value, values)
        kernels.store(keys, values, self._cache, rows)
        return joined

    def _project(self, joined: Tensor, matrix: Matrix, norm: Tensor | None, rows: Rows, out: Tensor) -> None:
        self._kernels.linear(joined, matrix, out)
        if norm is not None:
            self._kernels.norm_heads(out, norm, self._layer.rms_eps)
        self._kernels.rotate(out, rows.positions, self._cos_sin, self._spec.attention.head_dim)

    def _final_norm(self, states: Tensor) -> Tensor:
        normed = states.new_empty(states.shape)
        self._kernels.rms_norm(states, self._weights.norm, self._layer.rms_eps, normed)
        return normed
