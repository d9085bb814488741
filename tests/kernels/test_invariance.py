"""A row's bits depend on that row alone."""

import pytest
import torch

from test_support.backends import NAMES, back_end
from test_support.kernels import (
    CACHES,
    FORMATS,
    MINIFLOATS,
    Paged,
    blank,
    linear,
    ordered_weight,
    random_weight,
    same_bits,
)

pytestmark = pytest.mark.parametrize("name", NAMES)


@pytest.mark.parametrize("form", FORMATS + MINIFLOATS[1::2], ids=str)
def test_linear_ignores_the_batch_and_the_threads(name, form):
    matrix = back_end(name).pack(random_weight(70, 1100, form)[0], torch.randn(70))
    x = torch.randn(200, 1100)
    whole = linear(back_end(name), x, matrix)
    for size in [*range(1, 15), 25, 97]:
        chosen = torch.randperm(200)[:size]
        assert same_bits(linear(back_end(name, threads=1 + size % 3), x[chosen], matrix), whole[chosen])


def test_linear_with_an_order_ignores_the_batch_and_the_threads(name):
    matrix, x = back_end(name).pack(ordered_weight(40, 300, (4, 64))[0]), torch.randn(100, 300)
    whole = linear(back_end(name), x, matrix)
    for size in 1, 2, 7:
        chosen = torch.randperm(100)[:size]
        assert same_bits(linear(back_end(name, threads=1 + size % 3), x[chosen], matrix), whole[chosen])


@pytest.mark.parametrize("form", FORMATS + MINIFLOATS, ids=str)
def test_a_nan_in_linear_stays_in_its_row(name, form):
    kernels = back_end(name)
    matrix, x = kernels.pack(random_weight(20, 50, form)[0]), torch.randn(3, 50)
    clean = linear(kernels, x, matrix)
    x[1, 0] = torch.nan
    out = linear(kernels, x, matrix)
    assert same_bits(out[::2], clean[::2])
    assert out[1].isnan().all()


@pytest.mark.parametrize("dtype", CACHES, ids=str)
@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(2, 2, 64), (6, 2, 22)])
def test_attend_ignores_the_batch_the_block_size_and_the_threads(name, dtype, heads, kv_heads, head_dim):
    queries = torch.randn(2, 140, heads * head_dim)
    keys, values = torch.randn(2, 2, 140, kv_heads * head_dim)
    whole = Paged(back_end(name), keys, values, 16, kv_heads, dtype).attend(queries, [(0, 0, 140)])
    for threads, block_size in (1, 1), (2, 5), (3, 16), (2, 40), (1, 256):
        paged = Paged(back_end(name, threads), keys, values, block_size, kv_heads, dtype)
        for start, end in (0, 1), (15, 17), (63, 64), (64, 65), (60, 67), (77, 131), (139, 140):
            out = paged.attend(queries, [(1, 30, 33), (0, start, end)])
            assert same_bits(out[3:], whole[start:end])


@pytest.mark.parametrize("window", [2, 37, 70])
@pytest.mark.parametrize(("heads", "head_dim"), [(1, 96), (3, 80)])
def test_a_window_ignores_the_batch_the_block_size_and_the_threads(name, window, heads, head_dim):
    queries, (keys, values) = torch.randn(2, 210, heads * head_dim), torch.randn(2, 2, 210, head_dim)
    whole = Paged(back_end(name), keys, values, 16, 1, torch.bfloat16).attend(queries, [(0, 0, 210)], window)
    for threads, block_size in (1, 5), (3, 32):
        paged = Paged(back_end(name, threads), keys, values, block_size, 1, torch.bfloat16)
        for start, end in (0, 1), (63 + window, 64 + window), (60 + window, 67 + window), (127, 171), (209, 210):
            out = paged.attend(queries, [(1, 130, 133), (0, start, end)], window)
            assert same_bits(out[3:], whole[start:end])


def test_rowwise_kernels_ignore_the_batch_and_the_threads(name):
    x, weight = torch.randn(300, 202), torch.randn(202)

    def run(kernels, rows):
        normed, gated = blank(len(rows), 202), blank(len(rows), 101)
        kernels.rms_norm(rows, weight, 1e-5, normed)
        kernels.norm_heads(normed, weight[:101], 1e-5)
        kernels.glu(*normed.chunk(2, dim=1), gated)
        kernels.scale(rows[:, :101], 0.7, gated, add=True)
        kernels.soft_cap(gated, 3)
        return gated

    whole = run(back_end(name, threads=3), x)
    for start, end in (0, 1), (7, 10), (299, 300):
        assert same_bits(run(back_end(name, threads=1), x[start:end]), whole[start:end])


def test_denormals_fare_the_same_on_every_thread(name):
    matrix = back_end(name).pack(torch.full((4000, 256), 1e-20))
    out = linear(back_end(name, threads=3), torch.full((20, 256), 1e-20), matrix)
    assert len(out.unique()) == 1
    assert torch.tensor(1e-20) * 1e-20 > 0, "the caller's own mode is restored"
