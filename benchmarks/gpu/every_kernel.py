"""Calls that reach every entry of the table of tiles."""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from forerun_kernels.gpu import activations, attention, cache, experts, matrix, products, recurrent, rowwise, sampler
from forerun_kernels.gpu.likeliest import likeliest
from forerun_kernels.gpu.resident import Resident
from forerun_kernels.gpu.tiles import ATTENTION, CONVOLUTIONS, DELTA_RULES, EXPERT_ROWS, PRODUCTS
from forerun_kernels.protocol import SILU, DeltaInputs, Routing, Rows, Runs
from forerun_kernels.sampling import SampleRow, SampleRule
from test_support.kernels import ints, ordered_weight, random_weight

Form = torch.dtype | tuple[int | str, int]
FORMS: Sequence[Form] = (
    *(form if isinstance(form, torch.dtype) else (form, 16 if form == "e2m1" else 128) for form in PRODUCTS),
    (4, 32),
)
_HOST = torch.device("cpu")

New = Callable[[int, int], Tensor]
"""Makes float32 activations [rows, width]."""


def call_everything(rows: int, width: int, new: New) -> None:
    """`rows` is at most 16."""
    call_products(FORMS, rows, width, new)
    call_attention(list(ATTENTION), rows, new)
    call_the_rest(rows, width, new)


def call_products(forms: Sequence[Form], rows: int, width: int, new: New) -> None:
    for form, inputs in itertools.product(forms, (width, 1024)):
        packed = matrix.pack(random_weight(width, inputs, form)[0], None, _HOST)
        gate_up = matrix.pack(random_weight(2 * inputs, width, form)[0], None, _HOST)
        group = experts.group_experts([gate_up] * rows, [packed] * rows)
        routing = Routing(rows, renormalize=rows == 1, scales=torch.ones(rows) if inputs == width else None)
        for tile in PRODUCTS[packed.format]:
            count = tile.rows - 16 + rows
            products.linear(new(count, inputs), packed, new(count, width), add=rows == 1)
            if tile.rows <= EXPERT_ROWS:
                experts.mix_experts(new(count, width), new(count, rows), routing, group, SILU, new(count, width))
        if packed.row_scales is None:
            products.embed(packed, _index(rows), new(rows, inputs))


def call_attention(tiles: Sequence[tuple[torch.dtype, int]], rows: int, new: New) -> None:
    index = _index(rows)
    places = Rows(index, index, ints([[0] * rows]))
    for dtype, head_dim in tiles:
        paged = cache.new_cache((rows, 16, 4, head_dim), dtype, _HOST)
        x, keys = new(rows, 28 * head_dim), new(rows, 4 * head_dim)
        cache.store(keys, keys, paged, places)
        cache.rotate_and_store(x, keys, torch.ones(1, 2), paged, places)
        cache.move(paged, index, index)
        attention.attend(x, paged, places, x, window=rows % 16, sinks=torch.ones(28) if head_dim == 64 else None)


def call_the_rest(rows: int, width: int, new: New) -> None:
    index, x = _index(rows), new(rows, width)
    products.as_operand(x, matrix.pack(ordered_weight(width, width, (4, 32))[0], None, _HOST))
    runs = Runs(ints([[0, 1, -1]] * (rows + 1))[1:], ints([[-1, -1]] * (rows + 1))[1:])
    for tile in DELTA_RULES:
        heads, gates = new(rows, tile.depth), new(rows, 1)
        inputs = DeltaInputs(heads, heads, heads, gates, gates, torch.ones(1), torch.ones(1))
        recurrent.delta_rule(inputs, torch.ones(1, 1, tile.depth, tile.depth), runs, None if rows == 1 else heads)
    for tile in CONVOLUTIONS:
        recurrent.convolve(x, torch.ones(tile.depth, width), torch.ones(1, tile.depth - 1, width), runs, x)
    rowwise.rms_norm(x, torch.ones(width), 1e-5, x)
    rowwise.norm_heads(x, torch.ones(width), 1e-5)
    rowwise.rotate(x, index, torch.ones(1, 2))
    activations.glu(x, x, x)
    activations.soft_cap(x, 30)
    rowwise.scale(x, rows, x, add=rows == 1)
    rowwise.put_rows(x, index, x)
    rowwise.take_rows(x, index, x)
    rule = SampleRule(width, temperature=1.0, top_p=0.5)
    sampler.draw(x, [SampleRow(rule, 0)] * rows, Resident(_HOST))
    likeliest(x, 1)


def _index(rows: int) -> Tensor:
    """Not aligned."""
    index: Tensor = ints(range(rows + 1))[1:]
    return index
