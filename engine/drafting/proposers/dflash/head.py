"""The passes of a DFlash head.

Its keys and values for the context come straight from the target's tapped states, the same for every layer. Only a
*block* runs through the layers: the last committed token and then masks, each of which guesses one position.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.drafting.proposers.dflash.attention import BlockAttention
from engine.drafting.proposers.dflash.spec import DFlashSpec
from engine.drafting.proposers.dflash.weights import DFlashWeights
from engine.model.cache import KVCache
from engine.model.inputs import PASS_ROWS, Span, cut_into_passes
from engine.model.padding import new_inputs
from engine.model.rotary import rotary_table
from forerun_kernels.protocol import Activation, Kernels, Rows
from forerun_kernels.transfer import upload

_MOST_ANCHORS = 16  # in a pass, which bounds the logits' memory


class Anchor(NamedTuple):
    """The last committed token, which the target has yet to compute."""

    token: int
    position: int
    blocks: NDArray[np.int32]  # of the KV cache, up to that position at least


class _Activations(NamedTuple):
    """float32 [rows, width] each."""

    stream: Tensor
    normed: Tensor
    queries: Tensor
    key_value: Tensor
    attended: Tensor
    gate_up: Tensor
    gated: Tensor

    def first(self, rows: int) -> "_Activations":
        return _Activations(*(buffer[:rows] for buffer in self))


class DFlashHead:
    """Its KV cache has the target's block ids, and then some of its own for the masks.

    So a block is always whole, as it was in training, however little lookahead a request has.
    """

    def __init__(
        self,
        spec: DFlashSpec,
        weights: DFlashWeights,
        kernels: Kernels[Any, Any],
        target: KVCache,
        max_len: int,
        max_sequences: int,
        max_depth: int,
    ) -> None:
        self._spec, self._weights, self._kernels = spec, weights, kernels
        model, sizes, block, device = spec.model, spec.attentions[0], spec.block, kernels.device
        self.depth = min(block - spec.first_guess, max_depth)
        self.most_anchors = most = min(_MOST_ANCHORS, max_sequences, PASS_ROWS // block)
        each = -(-(block - 1) // target.block_size)
        self._mask_blocks = np.arange(target.blocks, target.blocks + most * each, dtype=np.int32).reshape(most, each)
        self._cache = cache = KVCache(model, kernels, target.blocks + most * each, target.block_size)
        assert sizes.rope
        self._cos_sin = rotary_table(sizes.rope.frequencies, max_len + block, sizes.rope.scale).to(device)
        self._inputs = new_inputs(kernels, PASS_ROWS, max_len + block, cache.block_size, cache.blocks)
        self._attention = BlockAttention(sizes, block, most, kernels)

        new, layer = self._cos_sin.new_empty, weights.layers[0]
        queries, inner = layer.query.outputs, layer.down.inputs
        widths = model.hidden, model.hidden, queries, layer.key_value.outputs, queries, 2 * inner, inner
        self._activations = _Activations(*(new(PASS_ROWS, width) for width in widths))
        self._tapped = new(PASS_ROWS, weights.fuse.inputs)
        rows = torch.arange(most * block, dtype=torch.int32, device=device).view(most, block)
        self._guessing_rows = rows[:, spec.first_guess : spec.first_guess + self.depth].contiguous().flatten()
        self._own_logits = new(most * self.depth, spec.draft_vocab)
        self._logits = weights.head.new_logits(most * self.depth, model.vocab, device)
        self._programs: dict[int, Callable[[], None]] = {}
        if self._inputs.buckets:  # now, so that no step waits for a capture or runs out of memory in one
            for count in range(1, most + 1):
                self.logits([Anchor(0, 0, np.array([cache.blocks], np.int32))] * count)

    def fill(self, spans: Sequence[Span], tapped: Tensor, sources: Sequence[int]) -> None:
        """Store the KV of the spans' positions. Row i reads `tapped[sources[i]]`, and no token."""
        kernels, weights = self._kernels, self._weights
        index, row = upload(np.array(sources, np.int32), tapped.device), 0
        for part in cut_into_passes(spans, PASS_ROWS):
            count, _ = self._inputs.stage(part)
            batch, _ = self._inputs.views(count, 0)
            x = self._activations.first(count)
            kernels.take_rows(tapped, index[row : row + count], self._tapped[:count])
            kernels.linear(self._tapped[:count], weights.fuse, x.stream)
            kernels.rms_norm(x.stream, weights.context_norm, self._spec.model.rms_eps, x.normed)
            for layer in range(len(weights.layers)):
                self._store(layer, x, batch.rows)
            row += count

    def logits(self, anchors: Sequence[Anchor]) -> Tensor:
        """[anchors * depth, the target's vocab], for up to `most_anchors`. Valid until the next call."""
        spec, size, count = self._spec, self._cache.block_size, len(anchors)
        masks = [spec.mask_token] * (spec.block - 1)
        spans = [
            Span([token, *masks], position, np.concatenate([blocks[: position // size + 1], own]), 0)
            for (token, position, blocks), own in zip(anchors, self._mask_blocks[:count], strict=True)
        ]
        (tokens, rows, *_), _ = self._inputs.views(*self._inputs.stage(spans))
        self._attention.stage(rows)
        own = self._own_logits[: count * self.depth]
        if count not in self._programs:
            self._programs[count] = self._kernels.capture(partial(self._run, tokens, rows, own))
        self._programs[count]()
        return self._weights.head.spread(own, self._logits)

    def _run(self, tokens: Tensor, rows: Rows, logits: Tensor) -> None:
        kernels, weights, model = self._kernels, self._weights, self._spec.model
        x = self._activations.first(len(tokens))
        kernels.embed(weights.embedding, tokens, x.stream)
        if model.embedding_scale != 1:
            kernels.scale(x.stream, model.embedding_scale, x.stream)
        for index in range(len(weights.layers)):
            self._attend(index, x, rows)
            self._feed_forward(index, x)
        kernels.rms_norm(x.stream, weights.norm, model.rms_eps, x.normed)
        guessing = x.stream[: len(logits)]
        kernels.take_rows(x.normed, self._guessing_rows[: len(logits)], guessing)
        if model.logit_scale != 1:
            kernels.scale(guessing, model.logit_scale, guessing)
        kernels.linear(guessing, weights.head.matrix, logits)
        if model.logit_cap:
            kernels.soft_cap(logits, model.logit_cap)

    def _attend(self, index: int, x: _Activations, rows: Rows) -> None:
        kernels, layer, spec = self._kernels, self._weights.layers[index], self._spec
        kernels.rms_norm(x.stream, layer.norm, spec.model.rms_eps, x.normed)
        self._store(index, x, rows)
        kernels.linear(x.normed, layer.query, x.queries)
        self._turn(x.queries, layer.query_norm, rows)
        attend = kernels.attend if spec.causal[index] else self._attention.attend
        attend(x.queries, self._cache.layers[index], rows, x.attended, spec.attentions[index].window)
        kernels.linear(x.attended, layer.output, x.stream, add=True)

    def _feed_forward(self, index: int, x: _Activations) -> None:
        kernels, layer, spec = self._kernels, self._weights.layers[index], self._spec
        kernels.rms_norm(x.stream, layer.mlp_norm, spec.model.rms_eps, x.normed)
        kernels.linear(x.normed, layer.gate_up, x.gate_up)
        gate, up = x.gate_up.chunk(2, dim=1)
        kernels.glu(gate, up, x.gated, Activation(*spec.feed_forward.activation))
        kernels.linear(x.gated, layer.down, x.stream, add=True)

    def _store(self, index: int, x: _Activations, rows: Rows) -> None:
        """The KV of `x.normed`."""
        layer = self._weights.layers[index]
        keys, values = x.key_value.chunk(2, dim=1)
        self._kernels.linear(x.normed, layer.key_value, x.key_value)
        self._turn(keys, layer.key_norm, rows)
        self._kernels.store(keys, values, self._cache.layers[index], rows)

    def _turn(self, heads: Tensor, norm: Tensor, rows: Rows) -> None:
        self._kernels.norm_heads(heads, norm, self._spec.model.rms_eps)
        self._kernels.rotate(heads, rows.positions, self._cos_sin, len(norm))
