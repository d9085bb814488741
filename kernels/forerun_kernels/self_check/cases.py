"""Small work for each kernel. The shapes are odd, and just large enough to reach whole tiles and partial ones."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from forerun_kernels.protocol import MAX_DETOUR, SILU, DeltaInputs, Kernels, Minifloats, Quantized, Routing, Rows, Runs
from forerun_kernels.sampling import SampleRow, SampleRule

ROWS = 35
_OUTPUTS, _INPUTS = 34, 280
_CONTEXT, _HEAD_DIM, _BLOCK_SIZE = 272, 32, 16
_RUN, _VOCAB = 3, 1100

Run = Callable[[slice], Tensor]
"""A kernel's results for some of the rows, on the CPU."""
Case = tuple[str, Callable[[Kernels[Any, Any]], Run]]


class Cases:
    """Numbers come from numpy, so that torch's generator and its threads are left alone."""

    def __init__(self) -> None:
        self._rng = np.random.default_rng(0)
        self._x = self._floats(ROWS, _INPUTS)

    def product(self, dtype: torch.dtype) -> Iterator[Case]:
        yield f"the product with {dtype} weights", partial(_linear, self._x, self._floats(_OUTPUTS, _INPUTS).to(dtype))

    def quantized_products(self) -> Iterator[Case]:
        for bits, size in (8, 128), (8, 32), (4, 128), (4, 64), (4, 32):
            groups = -(-_INPUTS // size)
            scales, zeros = self._floats(_OUTPUTS, groups).half(), self._codes(2**bits, groups)
            weight = Quantized(self._codes(2**bits, _INPUTS), scales, zeros, bits, size)
            yield f"the product with {bits}-bit weights in groups of {size}", partial(_linear, self._x, weight)
        for bits, limit, dtype in (8, 127, torch.float32), (4, 16, torch.bfloat16):
            scales = self._floats(_OUTPUTS, -(-_INPUTS // 32)).to(dtype)
            minifloats = Minifloats(self._codes(limit, _INPUTS), scales, self._floats(_OUTPUTS), bits, 32)
            yield f"the product with FP{bits} weights", partial(_linear, self._x, minifloats)

    def experts(self, dtype: torch.dtype) -> Iterator[Case]:
        gate_ups, downs = self._floats(2, 64, 40).to(dtype), self._floats(2, 40, 32).to(dtype)
        yield "the mixture of experts", partial(_experts, self._x[:, :40], self._x[:, 40:42], gate_ups, downs)

    def attention(self, dtype: torch.dtype, head_dim: int = _HEAD_DIM, heads: int = 1) -> Iterator[Case]:
        """The heads share their keys. The tree has two paths, whose nodes alternate."""
        attend = partial(_attend, 30 * self._floats(ROWS, heads * head_dim), self._floats(3, _CONTEXT, head_dim), dtype)
        start, steps = _CONTEXT - ROWS, torch.arange(ROWS, dtype=torch.int32)
        detours = np.zeros((ROWS, 1 + MAX_DETOUR), np.int32)
        yield "attention", partial(attend, start + steps, torch.tensor(detours))
        for row in range(1, ROWS):
            places = range(start + 2 - row % 2, start + row + 1, 2)
            detours[row, : 1 + len(places)] = len(places), *places
        yield "a tree's attention", partial(attend, start + steps // 2, torch.tensor(detours))

    def recurrence(self) -> Iterator[Case]:
        """Each row stands for a run, and all runs start from one state."""
        x = self._floats(ROWS * _RUN, 3 * _HEAD_DIM + 2)
        taps, window, state = self._floats(4, _HEAD_DIM), self._floats(1, 3, _HEAD_DIM), self._floats(1, 1, 32, 32)
        yield "the convolution", partial(_recur, _convolve, x, (taps, window))
        yield "the delta rule", partial(_recur, _delta_rule, x, (state,))

    def rowwise(self, dtype: torch.dtype) -> Iterator[Case]:
        table, other = self._floats(ROWS, 64).to(dtype), self._floats(ROWS, 64)
        calls: dict[str, Callable[[Kernels[Any, Any], Tensor, Tensor, Tensor], None]] = {
            "the embedding": lambda k, x, index, y: k.embed(k.pack(table), index, x),
            "the norm": lambda k, x, index, y: k.rms_norm(x.clone(), y[0], 1e-5, x),
            "the heads' norm": lambda k, x, index, y: k.norm_heads(x, y[0, :_HEAD_DIM], 1e-5),
            "the rotary embedding": lambda k, x, index, y: k.rotate(x, index, y[:, :_HEAD_DIM].contiguous()),
            "the activation": lambda k, x, index, y: k.glu(8 * x, x, x),
            "scaling": lambda k, x, index, y: k.scale(x, 3, x),
            "the soft cap": lambda k, x, index, y: k.soft_cap(x, 0.25),
            "taking rows": lambda k, x, index, y: k.take_rows(y, index, x),
        }
        for name, call in calls.items():
            yield name, partial(_in_place, call, self._x[:, :64], other)

    def sampler(self) -> Iterator[Case]:
        history = self._rng.integers(4, size=_VOCAB, dtype=np.int32)
        greedy = SampleRule(_VOCAB, bias=self._floats(_VOCAB).numpy())
        filtered = SampleRule(_VOCAB, 1, 0.7, top_k=20, top_p=0.8, repetition_penalty=1.5, history=history)
        rows = [SampleRow((greedy, filtered)[row % 2], row, logprobs=1) for row in range(ROWS)]
        yield "the sampler", partial(_sample, 8 * self._floats(ROWS, _VOCAB), rows)

    def _floats(self, *shape: int) -> Tensor:
        return torch.from_numpy(self._rng.random(shape, np.float32) - 0.5)

    def _codes(self, limit: int, width: int) -> Tensor:
        return torch.from_numpy(self._rng.integers(limit, size=(_OUTPUTS, width), dtype=np.uint8))


def _linear(x: Tensor, weight: Tensor | Quantized | Minifloats, kernels: Kernels[Any, Any]) -> Run:
    x, matrix = x.to(kernels.device), kernels.pack(weight)
    return partial(_results, kernels, _OUTPUTS, lambda part, out: kernels.linear(x[part], matrix, out))


def _experts(x: Tensor, logits: Tensor, gate_ups: Tensor, downs: Tensor, kernels: Kernels[Any, Any]) -> Run:
    x, logits = x.to(kernels.device), logits.to(kernels.device)
    experts = kernels.group_experts([*map(kernels.pack, gate_ups)], [*map(kernels.pack, downs)])

    def launch(part: slice, out: Tensor) -> None:
        kernels.mix_experts(x[part], logits[part], Routing(1), experts, SILU, out)

    return partial(_results, kernels, x.shape[1], launch)


def _attend(
    queries: Tensor, context: Tensor, dtype: torch.dtype, positions: Tensor, detours: Tensor, kernels: Kernels[Any, Any]
) -> Run:
    blocks, device = _CONTEXT // _BLOCK_SIZE, kernels.device
    queries, positions, detours = (each.to(device) for each in (queries, positions, detours))
    keys, values, cos_sin = context.to(device, copy=True)
    cache = kernels.new_cache(blocks, _BLOCK_SIZE, 1, keys.shape[1], dtype)
    places = torch.arange(_CONTEXT, dtype=torch.int32, device=device)
    table = places[None, :blocks]
    kernels.rotate_and_store(keys, values, 2 * cos_sin, cache, Rows(places, torch.zeros_like(places), table))

    def launch(part: slice, out: Tensor) -> None:
        rows = Rows(positions[part], torch.zeros_like(positions[part]), table, detours[part])
        kernels.attend(queries[part], cache, rows, out)

    return partial(_results, kernels, queries.shape[1], launch)


def _recur(call: Callable[..., None], x: Tensor, constants: tuple[Tensor, ...], kernels: Kernels[Any, Any]) -> Run:
    x, *others = (each.to(kernels.device) for each in (x, *constants))

    def launch(part: slice, out: Tensor) -> None:
        own = x.unflatten(0, (ROWS, _RUN))[part].flatten(0, 1)
        table = torch.tensor([[first, _RUN, 0] for first in range(0, len(own), _RUN)], dtype=torch.int32).to(x.device)
        call(kernels, own, *others, Runs(table, table.new_full((len(own), 2), -1)), out.view(-1, _HEAD_DIM))

    return partial(_results, kernels, _RUN * _HEAD_DIM, launch)


def _convolve(kernels: Kernels[Any, Any], x: Tensor, taps: Tensor, window: Tensor, runs: Runs, out: Tensor) -> None:
    kernels.convolve(x[:, :_HEAD_DIM], taps, window, runs, out)


def _delta_rule(kernels: Kernels[Any, Any], x: Tensor, state: Tensor, runs: Runs, out: Tensor) -> None:
    queries, keys, values, gates = x.tensor_split([_HEAD_DIM, 2 * _HEAD_DIM, 3 * _HEAD_DIM], dim=1)
    inputs = DeltaInputs(queries, keys, values, gates[:, :1], gates[:, 1:], x.new_ones(1), x.new_zeros(1))
    kernels.delta_rule(inputs, state, runs, out)


def _in_place(call: Callable[..., None], x: Tensor, other: Tensor, kernels: Kernels[Any, Any]) -> Run:
    index, other = torch.arange(ROWS, dtype=torch.int32, device=kernels.device), other.to(kernels.device)
    return partial(
        _results, kernels, x.shape[1], lambda part, out: call(kernels, out.copy_(x[part]), index[part], other)
    )


def _sample(logits: Tensor, rows: list[SampleRow], kernels: Kernels[Any, Any]) -> Run:
    """A result has its logprob at its token's place, and the likeliest token's at that one's."""
    logits = logits.to(kernels.device)

    def run(part: slice) -> Tensor:
        out = torch.zeros(len(rows[part]), _VOCAB)
        for own, sampled in zip(out, kernels.sample(logits[part], rows[part]), strict=True):
            for token, logprob in (sampled.token, sampled.logprob), *sampled.top:
                own[token] += logprob
        return out

    return run


def _results(kernels: Kernels[Any, Any], width: int, launch: Callable[[slice, Tensor], None], part: slice) -> Tensor:
    out = torch.full((len(range(ROWS)[part]), width), torch.nan, dtype=torch.float32, device=kernels.device)
    launch(part, out)
    return out.cpu()
