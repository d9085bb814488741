import pytest
import torch

from forerun_kernels.gpu import matrix as tiled
from forerun_kernels.gpu import products
from forerun_kernels.protocol import Columns, Minifloats, Quantized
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
from tests.kernels.gpu.weights import any_weight, as_multiplied

TABLE_FORMATS = [*FLOATS, (8, 64), (4, 32), (4, 96), (4, 128)]
each_format = pytest.mark.parametrize("form", [*TABLE_FORMATS, ("e4m3", 96), ("e2m1", 16), ("e2m1", 32)], ids=str)


def embedded(kernels, matrix, tokens):
    out = blank(len(tokens), matrix.inputs)
    kernels.embed(matrix, ints(tokens), out)
    assert stayed_inside(out)
    return out


@each_format
def test_linear_equals_the_reference_on_the_rounded_input(kernels, reference, on_gpu, form):
    for rows, outputs, inputs in [
        (1, 1, 1),
        (3, 131, 270),
        *[(40, 300, 1103), (200, 300, 1103), (5, 4608, 3584)] * on_gpu,
    ]:
        weight, bias = any_weight(outputs, inputs, form), torch.randn(outputs)
        x, before = torch.randn(rows, inputs), torch.randn(rows, outputs)
        rounded = x.to(form if form in FLOATS else torch.bfloat16).float()
        expected, out = linear(reference, rounded, reference.pack(as_multiplied(weight), bias)), strided(before)
        kernels.linear(strided(x), kernels.pack(weight, bias), out, add=True)
        torch.testing.assert_close(out, before + expected, rtol=0, atol=1e-4)
        assert stayed_inside(out)


@each_format
def test_linear_ignores_the_batch_and_who_joins_its_parts(kernels, on_gpu, monkeypatch, form):
    matrix = kernels.pack(any_weight(20, 2100 if on_gpu else 530, form), torch.randn(20))
    assert matrix.values.shape[1] > 2 * matrix.part_steps
    x = torch.randn(131 if on_gpu else matrix.tile.rows + 3, matrix.inputs)
    x[1, 0] = torch.nan
    with monkeypatch.context() as patch:
        patch.setattr(products, "PRODUCT_PROGRAMS", 0)  # as in a batch that fills the device by itself
        whole = linear(kernels, x, matrix)
    assert whole.isnan().any(dim=1).nonzero().tolist() == [[1]]
    for size in range(1, len(x) - 1) if on_gpu else (2,):
        chosen = len(x) - 1 - torch.arange(size)
        assert same_bits(linear(kernels, x[chosen], matrix), whole[chosen])


@pytest.mark.parametrize("form", [torch.bfloat16, (4, 128)], ids=str)
def test_every_tile_gives_the_same_bits_from_inputs_that_are_rounded_already(kernels, form):
    matrix, x = kernels.pack(any_weight(20, 384, form)), torch.randn(70, 384)
    whole, rounded = linear(kernels, x, matrix), x.to(kernels.input_dtype(matrix))
    assert rounded.dtype == torch.bfloat16
    for rows in 1, 40:
        assert same_bits(linear(kernels, rounded[-rows:], matrix), whole[-rows:])
    with pytest.raises(ValueError, match="input_dtype"):
        linear(kernels, x.half(), matrix)


@pytest.mark.parametrize("bits", [8, 4])
def test_every_code_less_every_zero_point_is_exact(kernels, bits):
    levels = torch.arange(2**bits, dtype=torch.uint8)
    weight = Quantized(levels.repeat(2**bits, 1), torch.ones(2**bits, 1).half(), levels[:, None], bits, 256)
    assert torch.equal(linear(kernels, torch.eye(2**bits), kernels.pack(weight)), levels[:, None].float() - levels)


@pytest.mark.parametrize("form", [(8, 128), (4, 32)], ids=str)
def test_linear_follows_the_order_and_ignores_the_batch(kernels, form):
    weight, _ = ordered_weight(20, 150, form)
    matrix, x = kernels.pack(weight), torch.randn(3, 150).bfloat16().float()
    whole = linear(kernels, strided(x), matrix)
    torch.testing.assert_close(whole, x @ as_multiplied(weight).T, rtol=0, atol=1e-4)
    assert same_bits(linear(kernels, x[2:], matrix), whole[2:])


@pytest.mark.parametrize("bits", [8, 4])
def test_every_minifloat_is_decoded_exactly(kernels, reference, bits):
    codes = torch.arange(256, dtype=torch.uint8)[:, None].repeat(1, 64) & (2**bits - 1)
    codes[codes & 127 == 127] = 0  # E4M3's NaNs
    codes = torch.cat([strip.roll(3 * index, 0) for index, strip in enumerate(codes.chunk(4, 1))], 1)
    scales = torch.ones(256, 2, dtype=torch.float32 if bits == 8 else torch.bfloat16)
    weight, x = Minifloats(codes, scales, torch.ones(256), bits, 32), torch.eye(64)[[2, 29, 35, 60]]
    assert torch.equal(*(linear(each, x, each.pack(weight)) for each in (kernels, reference)))


@pytest.mark.parametrize(("form", "bits"), [(("e4m3", 128), 8.25), (("e2m1", 32), 4.5)], ids=str)
def test_minifloats_stay_small_and_make_no_table(kernels, form, bits):
    matrix = kernels.pack(any_weight(128, 256, form))
    assert matrix.nbytes == 128 * (256 * bits / 8 + 8)  # a row also has a scale and a bias
    with pytest.raises(ValueError, match="minifloats"):
        embedded(kernels, matrix, [0])


@pytest.mark.parametrize("form", TABLE_FORMATS, ids=str)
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


def test_eight_bit_codes_are_rounded_further_as_their_values_would_be(kernels, monkeypatch):
    monkeypatch.setattr(tiled, "_SLAB", 128)
    weight, values = random_weight(150, 100, (8, 64))
    ours, expected = (kernels.quantize(kernels.pack(each), 4, 32) for each in (weight, values.float()))
    assert torch.equal(embedded(kernels, ours, [0, 128, 149]), embedded(kernels, expected, [0, 128, 149]))


def test_a_second_column_refines_an_input(kernels):
    weight, order = torch.randn(20, 128), torch.cat([torch.randperm(128), torch.arange(32)]).int()
    small = kernels.quantize(kernels.pack(weight), 4, 128, Columns(torch.ones(160), order))
    error = (linear(kernels, torch.eye(128)[24:40], small).T - weight[:, 24:40]).square()
    assert 30 * error[:, :8].mean() < error[:, 8:].mean() < 0.02
