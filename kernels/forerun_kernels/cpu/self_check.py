"""A quick check that an instruction set works on this processor, before it serves.

The shapes are odd and just large enough to reach each kernel's paths: one row and many, whole tiles and partial ones.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from forerun_kernels.protocol import MAX_DETOUR, SILU, Kernels, Minifloats, Quantized, Routing, Rows

_ROWS, _OUTPUTS, _INPUTS = 35, 34, 280
_CONTEXT, _HEAD_DIM, _BLOCK_SIZE = 272, 32, 16
_PARTS = slice(_ROWS - 1, _ROWS), slice(1, 4), slice(4, 11)
# Of a row's length. Rounding inputs to 8 bits costs a sixth of this, and a misplaced lane or strip many times as much.
_TOLERANCE = 0.05

Run = Callable[[slice], Tensor]
"""A kernel's results for some of the rows."""


class CheckFailed(Exception):
    pass


def check_kernels(kernels: Kernels[Any, Any], portable: Kernels[Any, Any]) -> None:
    """Raises CheckFailed if the kernels' results are far from the portable ones, or depend on the batch."""
    for name, prepare in _cases(np.random.default_rng(0)):
        run = prepare(kernels)
        whole, expected = run(slice(_ROWS)).numpy(), prepare(portable)(slice(_ROWS)).numpy()
        if not np.isfinite(whole).all():
            raise CheckFailed(f"{name} gives results that are not finite")
        error = (np.linalg.norm(whole - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()
        if error > _TOLERANCE:
            raise CheckFailed(f"{name} differs from the portable kernels' by {error:.0%}")
        if any(run(part).numpy().tobytes() != whole[part].tobytes() for part in _PARTS):
            raise CheckFailed(f"{name} gives a row other bits in another batch")


def _cases(rng: np.random.Generator) -> Iterator[tuple[str, Callable[[Kernels[Any, Any]], Run]]]:
    # Numbers come from numpy, so that torch's generator and its threads are left alone.
    def floats(*shape: int) -> Tensor:
        return torch.from_numpy(rng.random(shape, np.float32) - 0.5)

    def codes(limit: int, width: int) -> Tensor:
        return torch.from_numpy(rng.integers(limit, size=(_OUTPUTS, width), dtype=np.uint8))

    x = floats(_ROWS, _INPUTS)
    for dtype in torch.bfloat16, torch.float16:
        yield f"the product with {dtype} weights", partial(_linear, x, floats(_OUTPUTS, _INPUTS).to(dtype))
    for bits, size in (8, 128), (8, 32), (4, 128), (4, 64), (4, 32):
        groups = -(-_INPUTS // size)
        weight = Quantized(codes(2**bits, _INPUTS), floats(_OUTPUTS, groups).half(), codes(2**bits, groups), bits, size)
        yield f"the product with {bits}-bit weights in groups of {size}", partial(_linear, x, weight)
    for bits, limit, dtype in (8, 127, torch.float32), (4, 16, torch.bfloat16):
        scales = floats(_OUTPUTS, -(-_INPUTS // 32)).to(dtype)
        minifloats = Minifloats(codes(limit, _INPUTS), scales, floats(_OUTPUTS), bits, 32)
        yield f"the product with FP{bits} weights", partial(_linear, x, minifloats)
    gate_ups, downs = floats(2, 64, 40).bfloat16(), floats(2, 40, 32).bfloat16()
    yield "the mixture of experts", partial(_experts, x[:, :40], x[:, 40:42], gate_ups, downs)
    queries, (keys, values) = 30 * x[:, :_HEAD_DIM], floats(2, _CONTEXT, _HEAD_DIM)
    yield "attention", partial(_attention, queries, keys, values)
    yield "a tree's attention", partial(_tree_attention, queries, keys, values)


def _linear(x: Tensor, weight: Tensor | Quantized | Minifloats, kernels: Kernels[Any, Any]) -> Run:
    matrix = kernels.pack(weight)
    return partial(_results, _OUTPUTS, lambda part, out: kernels.linear(x[part], matrix, out))


def _experts(x: Tensor, logits: Tensor, gate_ups: Tensor, downs: Tensor, kernels: Kernels[Any, Any]) -> Run:
    experts = kernels.group_experts([*map(kernels.pack, gate_ups)], [*map(kernels.pack, downs)])
    return partial(
        _results,
        x.shape[1],
        lambda part, out: kernels.mix_experts(x[part], logits[part], Routing(1), experts, SILU, out),
    )


def _attention(queries: Tensor, keys: Tensor, values: Tensor, kernels: Kernels[Any, Any]) -> Run:
    positions = torch.arange(_CONTEXT - _ROWS, _CONTEXT, dtype=torch.int32)
    return _attend(queries, keys, values, kernels, positions, torch.zeros(_ROWS, 1 + MAX_DETOUR, dtype=torch.int32))


def _tree_attention(queries: Tensor, keys: Tensor, values: Tensor, kernels: Kernels[Any, Any]) -> Run:
    """Two paths, whose nodes alternate."""
    start, detours = _CONTEXT - _ROWS, np.zeros((_ROWS, 1 + MAX_DETOUR), np.int32)
    for row in range(1, _ROWS):
        places = range(start + 2 - row % 2, start + row + 1, 2)
        detours[row, : 1 + len(places)] = len(places), *places
    positions = start + torch.arange(_ROWS, dtype=torch.int32) // 2
    return _attend(queries, keys, values, kernels, positions, torch.from_numpy(detours))


def _attend(
    queries: Tensor, keys: Tensor, values: Tensor, kernels: Kernels[Any, Any], positions: Tensor, detours: Tensor
) -> Run:
    blocks = _CONTEXT // _BLOCK_SIZE
    cache = kernels.new_cache(blocks, _BLOCK_SIZE, 1, _HEAD_DIM, torch.bfloat16)
    places, table = torch.arange(_CONTEXT, dtype=torch.int32), torch.arange(blocks, dtype=torch.int32)[None]
    kernels.store(keys, values, cache, Rows(places, torch.zeros_like(places), table))

    def launch(part: slice, out: Tensor) -> None:
        rows = Rows(positions[part], torch.zeros_like(positions[part]), table, detours[part])
        kernels.attend(queries[part], cache, rows, out)

    return partial(_results, _HEAD_DIM, launch)


def _results(width: int, launch: Callable[[slice, Tensor], None], part: slice) -> Tensor:
    out = torch.full((len(range(_ROWS)[part]), width), torch.nan, dtype=torch.float32)
    launch(part, out)
    return out
