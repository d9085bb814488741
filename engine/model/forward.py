"""One forward pass, written once for every family, back end and number of ranks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine.checkpoint.spec import ModelSpec
from engine.model.cache import KVCache
from engine.model.rotary import rotary_table
from engine.model.shard import WHOLE, Group
from engine.model.weights import Layer, Weights
from forerun_kernels.protocol import Kernels, Matrix, Rows

PASS_ROWS = 512  # bounds the activations' memory


class Stage(NamedTuple):
    run: Callable[[], None]
    capturable: bool = True


class Activations(NamedTuple):
    """float32 [rows, width] each."""

    hidden: Tensor
    normed: Tensor  # between its uses, a rank's share of what is added to `hidden`
    qkv: Tensor
    attended: Tensor
    gate_up: Tensor
    gated: Tensor

    @classmethod
    def allocate(cls, spec: ModelSpec, rows: int, device: torch.device) -> "Activations":
        queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        widths = spec.hidden, spec.hidden, queries + 2 * keys, queries, 2 * spec.intermediate, spec.intermediate
        return cls(*(torch.empty(rows, width, dtype=torch.float32, device=device) for width in widths))

    def first(self, rows: int) -> "Activations":
        return Activations(*(buffer[:rows] for buffer in self))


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
        if not all(0 <= tap < spec.layers for tap in self.taps):
            raise ValueError(f"The taps {self.taps} are not all among {spec.layers} layers.")
        self._own_spec, self._vocab = shard.narrow(spec), shard.part(spec.vocab)
        self._group = self.group if shard.size > 1 else None
        self._cos_sin = rotary_table(spec.rope_frequencies, self.max_model_len, spec.rope_scale).to(device)
        self._activations = Activations.allocate(self._own_spec, PASS_ROWS, device)
        self._own_logits = self._cos_sin.new_empty(PASS_ROWS if self._group else 0, len(self._vocab))
        self._all_rows = torch.arange(PASS_ROWS, dtype=torch.int32, device=device)
        self._pass_tapped = self._cos_sin.new_empty(PASS_ROWS, len(self.taps) * spec.hidden)

    def stages(self, tokens: Tensor, rows: Rows, wanted: Tensor | None, logits: Tensor) -> Iterator[Stage]:
        """`wanted` holds the index of each row that gets logits, or is None if all do."""
        x, layers = self._activations.first(len(tokens)), self.weights.layers
        yield from self._embed(tokens, x)
        for index, layer in enumerate(layers):
            if index in self.taps:
                yield Stage(partial(self._tap, index, x))
            yield Stage(partial(self._attend, index, rows, x))
            yield from self._add(x.attended, layer.output, x)
            if index == len(layers) - 1 and wanted is not None:
                # Once the last KV is stored, only the rows that want logits matter. They move to the idle buffer.
                if len(wanted) == 0:
                    return
                kept = x.first(len(wanted))
                yield Stage(partial(self.kernels.take_rows, x.hidden, wanted, kept.normed))
                x = kept._replace(hidden=kept.normed, normed=kept.hidden)
            yield Stage(partial(self._gate, layer, x))
            yield from self._add(x.gated, layer.down, x)
        yield from self._score(x, logits)

    def _embed(self, tokens: Tensor, x: Activations) -> Iterator[Stage]:
        if self._group is None:
            yield Stage(partial(self.kernels.embed, self.weights.embedding, tokens, x.hidden))
        else:
            yield Stage(partial(self._embed_own, tokens, x), capturable=False)
            yield Stage(partial(self._group.add_up, x.normed, x.hidden), self._group.capturable)

    def _embed_own(self, tokens: Tensor, x: Activations) -> None:
        """Each token has its row on one rank, and zeros on the others."""
        index = tokens - self._vocab.start
        nearest = index.clamp(0, len(self._vocab) - 1)
        self.kernels.embed(self.weights.embedding, nearest, x.normed)
        x.normed.masked_fill_((index != nearest)[:, None], 0)
        x.hidden.zero_()

    def _tap(self, index: int, x: Activations) -> None:
        count = len(x.hidden)
        for tap, out in zip(self.taps, self._pass_tapped[:count].chunk(len(self.taps), dim=1), strict=True):
            if tap == index:
                self.kernels.take_rows(x.hidden, self._all_rows[:count], out)

    def _attend(self, index: int, rows: Rows, x: Activations) -> None:
        kernels, spec, layer, cache = self.kernels, self._own_spec, self.weights.layers[index], self.cache.layers[index]
        keys_at, values_at = spec.heads * spec.head_dim, (spec.heads + spec.kv_heads) * spec.head_dim
        queries, keys, values = x.qkv[:, :keys_at], x.qkv[:, keys_at:values_at], x.qkv[:, values_at:]
        kernels.rms_norm(x.hidden, layer.attention_norm, spec.rms_eps, x.normed)
        kernels.linear(x.normed, layer.qkv, x.qkv)
        if layer.query_norm is not None and layer.key_norm is not None:
            kernels.norm_heads(queries, layer.query_norm, spec.rms_eps)
            kernels.norm_heads(keys, layer.key_norm, spec.rms_eps)
        kernels.rotate(x.qkv[:, :values_at], rows.positions, self._cos_sin)
        kernels.store(keys, values, cache, rows)
        kernels.attend(queries, cache, rows, x.attended, spec.windows[index] if spec.windows else 0)

    def _gate(self, layer: Layer, x: Activations) -> None:
        kernels = self.kernels
        kernels.rms_norm(x.hidden, layer.mlp_norm, self._own_spec.rms_eps, x.normed)
        kernels.linear(x.normed, layer.gate_up, x.gate_up)
        kernels.glu(*x.gate_up.chunk(2, dim=1), x.gated)

    def _add(self, source: Tensor, matrix: Matrix, x: Activations) -> Iterator[Stage]:
        """Project `source` onto the residual stream. Each rank has some of its columns."""
        if self._group is None:
            yield Stage(partial(self.kernels.linear, source, matrix, x.hidden, add=True))
        else:
            yield Stage(partial(self.kernels.linear, source, matrix, x.normed))
            yield Stage(partial(self._group.add_up, x.normed, x.hidden), self._group.capturable)

    def _score(self, x: Activations, logits: Tensor) -> Iterator[Stage]:
        own = logits if self._group is None else self._own_logits[: len(logits)]
        yield Stage(partial(self.kernels.rms_norm, x.hidden, self.weights.norm, self._own_spec.rms_eps, x.normed))
        yield Stage(partial(self.kernels.linear, x.normed, self.weights.head, own))
        if self._group is not None:
            yield Stage(partial(self._group.gather, own, logits), self._group.capturable)
