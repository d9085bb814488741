"""The kernels on AMX's tiles, which run on the twin anywhere."""

import itertools

import pytest
import torch

from test_support.backends import CPU_NAMES, back_end
from test_support.kernels import TILED, Paged, linear, random_weight, same_bits

on_the_twin = pytest.mark.skipif("amx_twin" not in CPU_NAMES, reason="on x86 the twin needs AVX2")


@pytest.fixture(params=[name for name in CPU_NAMES if name in TILED])
def tiled(request):
    return back_end(request.param)


def flushed(x):
    return torch.where(x.abs() < torch.finfo(torch.float32).tiny, 0, x)


def as_the_manual_defines(x, weight):
    """TDPBF16PS for every 32 inputs. A float64 holds each product exactly, so this rounds as a fused product does."""
    products = flushed(x.double())[:, None] * flushed(weight.double())
    total = torch.zeros(len(x), len(weight))
    for strip in products.unflatten(2, (-1, 16, 2)).unbind(2):
        chains = torch.zeros(*total.shape, 2)
        for pair in strip.unbind(2):
            chains = flushed((chains + pair).float())
        total = flushed(total + flushed(chains[..., 0] + chains[..., 1]))
    return total


@on_the_twin
@pytest.mark.parametrize(("input_size", "weight_size"), [(1, 1), (2e-19, 2e-19), (3e-38, 1e30), (1e30, 3e-38)])
def test_the_twin_has_the_instructions_arithmetic(input_size, weight_size):
    x, weight = torch.randn(37, 320) * input_size, (torch.randn(40, 320) * weight_size).bfloat16()
    twin = back_end("amx_twin")
    assert torch.equal(linear(twin, x, twin.pack(weight)), as_the_manual_defines(flushed(x).bfloat16(), weight))


@pytest.mark.parametrize("form", [torch.bfloat16, (8, 32), (8, 128), (4, 32), (4, 64)], ids=str)
def test_every_height_of_tiles_gives_a_row_the_bits_that_it_has_alone(tiled, form):
    matrix, x = tiled.pack(random_weight(33, 280, form)[0]), torch.randn(97, 280)
    alone = torch.cat([linear(tiled, row[None], matrix) for row in x])
    for rows in range(2, 98):
        assert same_bits(linear(tiled, x[-rows:], matrix), alone[-rows:])


@pytest.mark.parametrize(("outlier", "ratio"), [(1, 0.6), (30, 0.75), (3000, 1.5)])
@pytest.mark.parametrize("form", [(8, 128), (4, 64)], ids=str)
def test_a_scale_for_64_inputs_of_9_bits_against_one_for_32_of_8(tiled, form, outlier, ratio):
    """It is closer, until an outlier is so large that its neighbours round to zero: 63 of them, in place of 31."""
    (weight, values), x = random_weight(64, 1024, form), torch.randn(40, 1024)
    x[:, ::150] *= outlier
    exact = x.double() @ values.T
    ours, usual = ((linear(each, x, each.pack(weight)) - exact).norm() for each in (tiled, back_end("portable")))
    assert ours < ratio * usual


@pytest.mark.parametrize(
    ("heads", "head_dim", "block_size", "window"), [(1, 32, 16, 0), (3, 64, 7, 300), (70, 32, 48, 20), (2, 512, 16, 0)]
)
def test_attention_errs_by_no_more_than_the_rounding_of_its_weights(tiled, heads, head_dim, block_size, window):
    queries, (keys, values) = torch.randn(530, heads * head_dim), torch.randn(2, 530, head_dim)
    keys *= torch.linspace(0.5, 1.5, 530)[:, None]  # so that later sections raise the maximum
    sinks = torch.tensor([3, -torch.inf, 30]).repeat(heads)[:heads]
    paged = Paged(tiled, [keys], [values], block_size, 1, torch.bfloat16)
    out = paged.attend([queries], [(0, 505, 530)], window, scale=0.11, sinks=sinks)
    q, k, v = (each.bfloat16().double() for each in (queries[505:] * 0.11, keys, values))
    seen = torch.ones(530, 530, dtype=torch.bool).tril().triu(1 - (window or 530))[505:, None]
    scores = (q.view(25, heads, head_dim) @ k.T).where(seen, -torch.inf)
    weights = torch.cat([scores, sinks[:, None].expand(25, -1, 1)], dim=2).softmax(2)[..., :-1]
    assert ((out - (weights @ v).flatten(1)).abs() <= (weights @ v.abs()).flatten(1) / 256).all()


@pytest.mark.parametrize(("heads", "window"), [(1, 0), (3, 0), (1, 37), (5, 270)])
def test_a_prompts_row_has_the_bits_of_a_decoded_one_across_sections(tiled, heads, window):
    queries, (keys, values) = torch.randn(560, heads * 32) * 2, torch.randn(2, 560, 32)
    prompt = Paged(tiled, [keys], [values], 16, 1, torch.bfloat16).attend([queries], [(0, 230, 560)], window)
    paged = Paged(tiled, [keys], [values], 5, 1, torch.bfloat16)
    decoded = paged.attend([queries], [(0, row, row + 1) for row in reversed(range(230, 560))], window)
    assert same_bits(decoded.flip(0), prompt)
    cuts = [230, 255, 257, 274, 307, 511, 513, 560]
    chunks = [paged.attend([queries], [(0, *span)], window) for span in itertools.pairwise(cuts)]
    assert same_bits(torch.cat(chunks), prompt)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_changes_no_bit_of_a_row_that_does_not_see_it(tiled, bad):
    queries, keys, values = torch.randn(3, 90, 32)
    clean = Paged(tiled, [keys], [values], 16, 1, torch.bfloat16).attend([queries], [(0, 0, 90)], 5)
    values[40, 3] = bad
    out = Paged(tiled, [keys], [values], 16, 1, torch.bfloat16).attend([queries], [(0, 0, 90)], 5)
    assert (~out.isfinite()).nonzero().tolist() == [[row, 3] for row in range(40, 45)]
    assert same_bits(out.where(out.isfinite(), clean), clean)
