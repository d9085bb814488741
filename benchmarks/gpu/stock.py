"""The same step in stock torch: cuBLAS and SDPA over an unpaged cache, replayed as a CUDA graph."""

import torch
from torch import Tensor
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu

from benchmarks.gpu.workload import Case, Shape, Workload
from engine.model.rotary import rotary_table
from forerun_kernels.gpu.graphs import Graphs


def time_steps(workload: Workload, device: torch.device) -> list[float]:
    model = _Model(workload.shape, device)
    return [_time_step(workload, model, case) for case in workload.cases]


class _Model:
    def __init__(self, shape: Shape, device: torch.device) -> None:
        self.shape, self.device = shape, device
        queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        sizes = (
            (queries + 2 * keys, shape.hidden),
            (shape.hidden, queries),
            (2 * shape.intermediate, shape.hidden),
            (shape.hidden, shape.intermediate),
        )
        self._layers = [[self.random(*size) for size in sizes] for _ in range(shape.layers)]
        self._embedding, self._head = (self.random(shape.vocab, shape.hidden) for _ in range(2))
        self._bias = self.random(queries + 2 * keys)
        self._gain = torch.ones_like(self._head[0])
        frequencies = [1e4 ** (-column / shape.head_dim) for column in range(0, shape.head_dim, 2)]
        self._cos_sin = rotary_table(frequencies, shape.max_positions).to(self._head)

    def random(self, *size: int) -> Tensor:
        return torch.empty(size, dtype=getattr(torch, self.shape.dtype), device=self.device).normal_(
            std=size[-1] ** -0.5
        )

    def choose(self, tokens: Tensor, caches: Tensor) -> Tensor:
        """tokens: [sequences, rows]. caches: [layers, 2, sequences, kv_heads, length, head_dim], new tokens last."""
        x = self._embedding[tokens]
        for (qkv, output, gate_up, down), cache in zip(self._layers, caches, strict=True):
            x = x + linear(self._attend(linear(self._norm(x), qkv, self._bias), cache), output)
            gate, up = linear(self._norm(x), gate_up).chunk(2, dim=-1)
            x = x + linear(silu(gate) * up, down)
        return linear(self._norm(x[:, -1]), self._head).argmax(-1)

    def _norm(self, x: Tensor) -> Tensor:
        return rms_norm(x, [self.shape.hidden], self._gain, 1e-6)

    def _attend(self, qkv: Tensor, cache: Tensor) -> Tensor:
        shape, rows, length = self.shape, qkv.shape[1], cache.shape[-2]
        heads = qkv.unflatten(2, (-1, shape.head_dim)).transpose(1, 2)
        cos, sin = self._cos_sin[length - rows : length].chunk(2, dim=-1)
        first, second = heads[:, : -shape.kv_heads].chunk(2, dim=-1)
        turned = torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
        keys, values = cache
        keys[:, :, -rows:], values[:, :, -rows:] = turned[:, shape.heads :], heads[:, -shape.kv_heads :]
        out = scaled_dot_product_attention(turned[:, : shape.heads], keys, values, is_causal=rows > 1, enable_gqa=True)
        return out.transpose(1, 2).flatten(2)


def _time_step(workload: Workload, model: _Model, case: Case) -> float:
    shape, device = model.shape, model.device
    tokens = torch.randint(shape.vocab, (case.sequences, case.rows), device=device)
    caches = model.random(shape.layers, 2, case.sequences, shape.kv_heads, case.length, shape.head_dim)
    chosen = tokens.new_empty(case.sequences)

    def launch() -> None:
        chosen.copy_(model.choose(tokens, caches))

    replay = Graphs().record(launch) if device.type == "cuda" else launch

    def step() -> list[int]:
        replay()
        return chosen.tolist()

    return workload.seconds(step)
