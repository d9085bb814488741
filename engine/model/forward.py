"""One forward pass, written once for every family, back end and number of ranks."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from engine.checkpoint.spec import ModelSpec
from engine.model.cache import KVCache
from engine.model.inputs import Batch
from engine.model.layers.context import Context, Stage, Workspace
from engine.model.layers.delta_net import GatedDeltaNet
from engine.model.layers.layer_embedding import EMBEDDED
from engine.model.shard import WHOLE, Group
from engine.model.weights import Weights
from forerun_kernels.protocol import Kernels


@dataclass(eq=False, repr=False)
class ForwardPass:
    """Lists a pass as stages, so that those between the ranks' exchanges can be captured even if these cannot.

    With a `group`, the weights and the cache are its shard's, and every rank must make the same calls.
    """

    spec: ModelSpec
    weights: Weights
    cache: KVCache
    kernels: Kernels[Any, Any]
    max_model_len: int
    group: Group | None = None
    taps: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        spec, shard, device = self.spec, self.group.shard if self.group else WHOLE, self.kernels.device
        if not all(0 <= tap <= len(spec.layers) for tap in self.taps):
            raise ValueError(f"The taps {self.taps} are not all among {len(spec.layers)} layers.")
        self._vocab, self._scored = shard.part(spec.vocab), shard.part(spec.logits)
        self._group = self.group if shard.size > 1 else None
        self.pass_rows = rows = self.kernels.platform.pass_rows
        self._workspace = Workspace(
            self.kernels, self.cache.layers, self._group, spec.rms_eps, self.max_model_len, rows
        )
        for mixer in spec.mixers:  # now, so that no step waits for a table
            if rope := getattr(mixer, "rope", None):
                self._workspace.cos_sin(rope)
        self._all_rows = torch.arange(rows, dtype=torch.int32, device=device)
        self._pass_tapped = self._workspace.buffer("tapped", len(self.taps) * spec.hidden)

    def stages(self, batch: Batch, wanted: Tensor | None, logits: Tensor) -> Iterator[Stage]:
        """`wanted` holds the index of each row that gets logits, or is None if all do."""
        context, layers = self._context(batch), self.weights.layers
        yield from self._embed(context)
        for index, layer in enumerate(layers):
            context = context._replace(layer=index)
            if index in self.taps:
                yield Stage(partial(self._tap, index, context.stream))
            yield from layer.mixer.stages(context, context.stream)
            if index < len(layers) - 1:
                yield from layer.row_stages(context)
        # Once the last KV is stored, only the rows that want logits matter, unless the last output is tapped.
        last, tapped = layers[-1], len(layers) in self.taps
        if wanted is not None and len(wanted) == 0 and not tapped:
            return
        if every_row := wanted is None or tapped or last.embedding:  # which goes by the pass's tokens
            yield from last.row_stages(context)
        if tapped:
            yield Stage(partial(self._tap, len(layers), context.stream))
        if wanted is not None:
            if len(wanted) == 0:
                return
            kept = context.buffer("wanted", self.spec.hidden)[: len(wanted)]
            yield Stage(partial(self.kernels.take_rows, context.stream, wanted, kept))
            context = context._replace(stream=kept)
        if not every_row:
            yield from last.row_stages(context)
        yield from self._score(context, logits)

    def replay_stages(self, batch: Batch) -> Iterator[Stage]:
        """Advance the recurrent states along the batch's runs, which are of kept rows."""
        context = self._context(batch)
        for index, layer in enumerate(self.weights.layers):
            if isinstance(layer.mixer.body, GatedDeltaNet):
                yield Stage(partial(layer.mixer.body.replay, context._replace(layer=index)))

    def _context(self, batch: Batch) -> Context:
        return Context(self._workspace, batch, self._workspace.buffer("stream", self.spec.hidden)[: len(batch.tokens)])

    def _embed(self, context: Context) -> Iterator[Stage]:
        kernels, spec, stream = self.kernels, self.spec, context.stream
        if self._group is None:
            yield Stage(partial(kernels.embed, self.weights.embedding, context.batch.tokens, stream))
        else:
            share = context.buffer("share", spec.hidden)
            yield Stage(partial(self._embed_own, context.batch.tokens, share, stream), kernels.platform.captures_torch)
            yield Stage(partial(self._group.add_up, share, stream), self._group.capturable)
        if spec.embedding_scale != 1:
            yield Stage(partial(kernels.scale, stream, spec.embedding_scale, stream))
        if any(layer.embedding for layer in spec.layers):
            yield Stage(partial(kernels.scale, stream, 1.0, context.buffer(EMBEDDED, spec.hidden)))

    def _embed_own(self, tokens: Tensor, share: Tensor, stream: Tensor) -> None:
        """Each token has its row on one rank, and zeros on the others."""
        index = tokens - self._vocab.start
        nearest = index.clamp(0, len(self._vocab) - 1)
        self.kernels.embed(self.weights.embedding, nearest, share)
        share.masked_fill_((index != nearest)[:, None], 0)
        stream.zero_()

    def _tap(self, index: int, stream: Tensor) -> None:
        count = len(stream)
        for tap, out in zip(self.taps, self._pass_tapped[:count].chunk(len(self.taps), dim=1), strict=True):
            if tap == index:
                self.kernels.take_rows(stream, self._all_rows[:count], out)

    def _score(self, context: Context, logits: Tensor) -> Iterator[Stage]:
        kernels, spec, normed = self.kernels, self.spec, context.buffer("normed", self.spec.hidden)
        own = logits if self._group is None else context.buffer("logits", len(self._scored))
        yield Stage(partial(context.norm, context.stream, self.weights.norm, normed))
        if spec.logit_scale != 1:
            yield Stage(partial(kernels.scale, normed, spec.logit_scale, normed))
        yield Stage(partial(kernels.linear, normed, self.weights.head, own))
        if spec.logit_cap:
            yield Stage(partial(kernels.soft_cap, own, spec.logit_cap))
        if self._group is not None:
            yield Stage(partial(self._group.gather, own, logits), self._group.capturable)
