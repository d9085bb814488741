"""The kernels, one row at a time wherever a sum is involved."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from forerun_kernels.host import HostPlatform
from forerun_kernels.host_kernels import HostKernels
from forerun_kernels.protocol import SILU, Activation, Columns, Minifloats, Quantized, Routing, Rows
from forerun_kernels.reference import recurrent
from forerun_kernels.reference.arithmetic import sigmoid, softmax, tanh, total
from forerun_kernels.reference.matrix import PlainMatrix
from forerun_kernels.reference.rounding import quantize
from forerun_kernels.reference.sampler import sample_row
from forerun_kernels.sampling import Sampled, SampleRow

_FP8_LIMIT = torch.finfo(torch.float8_e4m3fn).max


class PlainCache(NamedTuple):
    """keys, values: [blocks, block_size, kv_heads, head_dim]."""

    keys: Tensor
    values: Tensor

    @property
    def head_dim(self) -> int:
        return self.keys.shape[-1]


class ReferenceKernels(HostKernels):
    """`forerun_kernels.protocol.Kernels` in float32, with no rounding of activations."""

    device = torch.device("cpu")
    platform = HostPlatform()
    description = "reference (slow, for tests)"
    arithmetic = f"torch's {torch.backends.cpu.get_cpu_capability()}"
    convolve = staticmethod(recurrent.convolve)
    delta_rule = staticmethod(recurrent.delta_rule)

    def pack(self, weight: Tensor | Quantized | Minifloats, bias: Tensor | None = None) -> PlainMatrix:
        weight = weight.clone() if isinstance(weight, Tensor) else copy.deepcopy(weight)
        return PlainMatrix(weight, None if bias is None else bias.to(torch.float32, copy=True))

    def quantize(self, matrix: PlainMatrix, bits: int, group_size: int, columns: Columns | None = None) -> PlainMatrix:
        return PlainMatrix(quantize(matrix.widened(), bits, group_size, columns), matrix.bias)

    def group_experts(self, gate_ups: Sequence[PlainMatrix], downs: Sequence[PlainMatrix]) -> object:
        return tuple(zip(gate_ups, downs, strict=True))

    def new_cache(self, blocks: int, block_size: int, kv_heads: int, head_dim: int, dtype: torch.dtype) -> PlainCache:
        # NaN, so that reading a slot that was never written cannot pass unnoticed.
        keys = torch.full((blocks, block_size, kv_heads, head_dim), torch.nan, dtype=dtype)
        return PlainCache(keys, keys.clone())

    def embed(self, table: PlainMatrix, tokens: Tensor, out: Tensor) -> None:
        out.copy_(table.widened()[tokens])

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
        values = x.numpy()
        mean_square = total((values * values).T) / values.shape[1]
        out.numpy()[:] = values / np.sqrt(mean_square + eps)[:, None] * weight.numpy()

    def norm_heads(self, x: Tensor, weight: Tensor, eps: float) -> None:
        for head in x.split(len(weight), dim=1):
            self.rms_norm(head, weight, eps, head)

    def linear(self, x: Tensor, matrix: PlainMatrix, out: Tensor, add: bool = False) -> None:
        weight = np.ascontiguousarray(matrix.widened().numpy().T)
        for row, result in zip(x.numpy(), out.numpy(), strict=True):
            product = total(row[:, None] * weight)
            if matrix.bias is not None:
                product += matrix.bias.numpy()
            result[:] = result + product if add else product

    def rotate(self, x: Tensor, positions: Tensor, cos_sin: Tensor, head_dim: int = 0) -> None:
        half = cos_sin.shape[1] // 2
        angles = cos_sin.numpy()[positions.numpy(), None]
        cos, sin = angles[..., :half], angles[..., half:]
        heads = x.unflatten(1, (-1, head_dim or 2 * half)).numpy()
        first, second = heads[..., :half], heads[..., half : 2 * half]
        first[:], second[:] = first * cos - second * sin, second * cos + first * sin

    def store(self, keys: Tensor, values: Tensor, cache: PlainCache, rows: Rows) -> None:
        block_size = cache.keys.shape[1]
        places = rows.positions.clone()
        for row in range(len(places)):
            if detour := _detour(rows, row):
                places[row] = detour[-1]
        slots = rows.block_tables[rows.sequences, places // block_size], places % block_size
        for new, stored in zip((keys, values), cache, strict=True):
            if stored.dtype == torch.float8_e4m3fn:
                new = new.clamp(-_FP8_LIMIT, _FP8_LIMIT).where(new.isfinite(), torch.nan)
            stored[slots] = new.unflatten(1, stored.shape[2:]).to(stored.dtype)

    def move(self, cache: PlainCache, sources: Tensor, targets: Tensor) -> None:
        for stored in cache:
            slots = stored.flatten(0, 1)
            slots[targets[sources >= 0]] = slots[sources[sources >= 0]]

    def attend(
        self,
        queries: Tensor,
        cache: PlainCache,
        rows: Rows,
        out: Tensor,
        window: int = 0,
        scale: float | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        _, block_size, kv_heads, head_dim = cache.keys.shape
        grouped = queries.unflatten(1, (kv_heads, -1, head_dim)).numpy()
        for row, (position, sequence) in enumerate(zip(rows.positions.tolist(), rows.sequences.tolist(), strict=True)):
            detour = _detour(rows, row)
            seen = np.concatenate([np.arange(position + 1 - len(detour)), np.array(detour, int)])[-window:]
            blocks = rows.block_tables.numpy()[sequence, seen // block_size]
            slots = torch.from_numpy(blocks * block_size + seen % block_size)
            # [context, kv_heads, 1, head_dim], against a query of [kv_heads, heads a group, head_dim].
            keys, values = (stored.flatten(0, 1).index_select(0, slots).float().numpy()[:, :, None] for stored in cache)
            scores = total((keys * grouped[row]).transpose(3, 0, 1, 2)) * (head_dim**-0.5 if scale is None else scale)
            if sinks is not None:
                scores = np.concatenate([scores, sinks.numpy().reshape(1, kv_heads, -1)])
            out.numpy()[row] = total(softmax(scores)[: len(values), ..., None] * values).ravel()

    def glu(self, gate: Tensor, up: Tensor, out: Tensor, activation: Activation = SILU) -> None:
        g, u = gate.numpy(), up.numpy()
        match activation:
            case "silu", _, _:
                factor = g * sigmoid(g)
            case "gelu", _, _:
                factor = g * sigmoid(math.sqrt(8 / math.pi) * (g + 0.044715 * g * g * g))
            case "sigmoid", _, _:
                factor = sigmoid(g)
            case "clamped", alpha, limit:
                g, u = np.minimum(g, limit), np.clip(u, -limit, limit) + 1
                factor = g * sigmoid(alpha * g)
        out.numpy()[:] = factor * u

    def mix_experts(
        self, x: Tensor, logits: Tensor, routing: Routing, experts: Any, activation: Activation, out: Tensor
    ) -> None:
        for row, scores, result in zip(x[:, None], logits.numpy(), out[:, None], strict=True):
            chosen = np.argsort(-scores, kind="stable")[: routing.top_k]
            weights = softmax(scores[chosen]) if routing.renormalize else softmax(scores)[chosen]
            if routing.scales is not None:
                weights = weights * routing.scales.numpy()[chosen]
            result.zero_()
            for (gate_up, down), weight in zip(map(experts.__getitem__, chosen), weights, strict=True):
                inner, part = row.new_empty(1, gate_up.outputs), torch.empty_like(row)
                gate, up = inner.chunk(2, dim=1)
                self.linear(row, gate_up, inner)
                self.glu(gate, up, up, activation)
                self.linear(up, down, part)
                self.scale(part, weight, result, add=True)

    def scale(self, x: Tensor, factor: float, out: Tensor, add: bool = False) -> None:
        product = x.numpy() * factor
        out.numpy()[:] = out.numpy() + product if add else product

    def soft_cap(self, x: Tensor, cap: float) -> None:
        x.numpy()[:] = cap * tanh(x.numpy() / cap)

    def take_rows(self, x: Tensor, index: Tensor, out: Tensor) -> None:
        out.copy_(x[index])

    def put_rows(self, x: Tensor, index: Tensor, out: Tensor) -> None:
        out[index[index >= 0]] = x[index >= 0]

    def capture(self, launch: Callable[[], None]) -> Callable[[], None]:
        return launch

    def sample(self, logits: Tensor, rows: Sequence[SampleRow]) -> list[Sampled]:
        return [sample_row(raw, row) for raw, row in zip(logits.numpy(), rows, strict=True)]


def _detour(rows: Rows, row: int) -> list[int]:
    length, *places = [0] if rows.detours is None else rows.detours[row].tolist()
    return places[:length]
