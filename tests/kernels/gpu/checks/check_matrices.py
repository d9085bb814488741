import pytest
import torch

from forerun_kernels.gpu import matrix as tiled
from forerun_kernels.gpu import products
from test_support.kernels import (
    FLOATS,
    blank,
    ints,
    linear,
    ordered_weight,
    random_weight,
    same_bits,
    stayed_inside,
    strided,
)

each_format = pytest.mark.parametrize("form", [*FLOATS, (8, 64), (4, 32), (4, 96)], ids=str)


def embedded(kernels, matrix, tokens):
    out = blank(len(tokens), matrix.inputs)
    kernels.embed(matrix, ints(tokens), out)
    assert stayed_inside(out)
    return out


@each_format
def test_linear_equals_the_reference_on_the_rounded_input(kernels, reference, on_gpu, form):
    for rows, outputs, inputs in [(1, 1, 1), (3, 131, 270), *[(70, 300, 1103), (5, 4608, 3584)] * on_gpu]:
        weight, bias = random_weight(outputs, inputs, form)[0], torch.randn(outputs)
        x, before = torch.randn(rows, inputs), torch.randn(rows, outputs)
        rounded = x.to(form if form in FLOATS else torch.bfloat16).float()
        expected, out = linear(reference, rounded, reference.pack(weight, bias)), strided(before)
        kernels.linear(strided(x), kernels.pack(weight, bias), out, add=True)
        torch.testing.assert_close(out, before + expected, rtol=0, atol=1e-4)
        assert stayed_inside(out)


@each_format
def test_linear_ignores_the_batch_and_who_joins_its_parts(kernels, on_gpu, monkeypatch, form):
    matrix = kernels.pack(random_weight(20, 2100 if on_gpu else 530, form)[0], torch.randn(20))
    assert matrix.values.shape[1] > 2 * matrix.part_steps
    x = torch.randn(matrix.tile.rows + 3, matrix.inputs)
    x[1, 0] = torch.nan
    with monkeypatch.context() as patch:
        patch.setattr(products, "PRODUCT_PROGRAMS", 0)  # as in a batch that fills the device by itself
        whole = linear(kernels, x, matrix)
    assert whole.isnan().any(dim=1).nonzero().tolist() == [[1]]
    for size in range(1, len(x) - 1) if on_gpu else (2,):
        chosen = len(x) - 1 - torch.arange(size)
        assert same_bits(linear(kernels, x[chosen], matrix), whole[chosen])


@pytest.mark.parametrize("form", [(8, 128), (4, 32)], ids=str)
def test_linear_follows_the_order_and_ignores_the_batch(kernels, form):
    weight, values = ordered_weight(20, 150, form)
    matrix, x = kernels.pack(weight), torch.randn(3, 150).bfloat16().float()
    whole = linear(kernels, strided(x), matrix)
    torch.testing.assert_close(whole.double(), x.double() @ values.T, rtol=0, atol=1e-4)
    assert same_bits(linear(kernels, x[2:], matrix), whole[2:])


@each_format
def test_embed_returns_the_packed_rows(kernels, form):
    weight, values = random_weight(140, 1030, form)
    tokens = [139, 0, 128, 77]
    assert torch.equal(embedded(kernels, kernels.pack(weight), tokens), values.float()[tokens])


@pytest.mark.parametrize(("bits", "group_size"), [(8, 64), (4, 32)])
def test_quantize_is_within_a_step_and_keeps_the_bias(kernels, monkeypatch, bits, group_size):
    monkeypatch.setattr(tiled, "_SLAB", 128)
    weight, bias, tokens = torch.randn(300, 100).bfloat16(), torch.randn(300), [0, 127, 128, 299]
    small = kernels.quantize(kernels.pack(weight, bias), bits, group_size)
    step = 2 * weight.abs().max().item() / (2**bits - 1)
    assert 0 < (embedded(kernels, small, tokens) - weight[tokens]).abs().max() < step
    assert torch.equal(linear(kernels, torch.zeros(1, 100), small)[0], bias)
