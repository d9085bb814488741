import pytest
import torch

from forerun_kernels.protocol import Quantized
from test_support.kernels import (
    FIXED_POINT,
    FLOATS,
    FORMATS,
    blank,
    is_among,
    linear,
    ordered_weight,
    random_weight,
    stayed_inside,
    strided,
    unpacked,
)


def rounding_of(x, form):
    """The most by which a back end may round each input."""
    if isinstance(form, torch.dtype):
        return x.abs() * max(torch.finfo(form).eps / 2, 1e-6)
    return x.abs().amax(dim=1, keepdim=True).expand_as(x) / 254


def skip_fixed_point(kernels, form):
    if form == torch.bfloat16 and is_among(kernels, FIXED_POINT):
        pytest.skip("these weights are held in fixed point, which test_fixed_point.py covers")


@pytest.mark.parametrize("form", FORMATS, ids=str)
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 1, 1), (3, 7, 33), (13, 65, 576), (101, 50, 1103)])
def test_linear_is_the_product_plus_the_bias(kernels, form, rows, outputs, inputs):
    weight, values = random_weight(outputs, inputs, form)
    x, bias, out = strided(torch.randn(rows, inputs)), torch.randn(outputs), blank(rows, outputs)
    kernels.linear(x, kernels.pack(weight, bias), out)
    error = out - (x.double() @ values.T + bias)
    # Rounding errors are independent, so they add in squares.
    allowed = 4 * (rounding_of(x, form).double().square() @ values.square().T).sqrt() + 5e-6
    assert (error.abs() <= allowed).all()
    assert stayed_inside(out)


@pytest.mark.parametrize("form", FORMATS, ids=str)
def test_linear_is_exact_for_inputs_that_need_no_rounding(kernels, form):
    skip_fixed_point(kernels, form)
    weight, values = random_weight(37, 700, form)
    x = torch.randint(-64, 65, (15, 700)).float()
    x[:, ::16] = 127
    torch.testing.assert_close(
        linear(kernels, x, kernels.pack(weight)).double(), x.double() @ values.T, rtol=0, atol=1e-3
    )


@pytest.mark.parametrize("form", [(8, 128), (8, 384), (4, 32), (4, 256)], ids=str)
@pytest.mark.parametrize("inputs", [2, 55, 700])
def test_each_column_multiplies_the_input_that_the_order_names(kernels, form, inputs):
    weight, values = ordered_weight(37, inputs, form)
    x = torch.randint(2, (15, inputs)) * 254.0 - 127  # needs no rounding, whichever inputs share a scale
    out = linear(kernels, strided(x), kernels.pack(weight))
    torch.testing.assert_close(out.double(), x.double() @ values.T, rtol=0, atol=1e-3)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("largest_code", [False, True])
@pytest.mark.parametrize("pattern", [(1, 1, 1, 1), (1, 1, 0, 0), (0, 0, 1, 1), (1, 1, -1, -1), (1, 0, 0, 1)], ids=str)
def test_extreme_codes_and_inputs_do_not_saturate(kernels, bits, largest_code, pattern):
    code, zero = (2**bits - 1, 0) if largest_code else (0, 2**bits - 1)
    codes, zeros = torch.full((3, 128), code, dtype=torch.uint8), torch.full((3, 1), zero, dtype=torch.uint8)
    matrix = kernels.pack(Quantized(codes, torch.ones(3, 1).half(), zeros, bits, 128))
    x = torch.tensor([[127.0], [-127.0]]) * torch.tensor(pattern).repeat(32)
    torch.testing.assert_close(linear(kernels, x, matrix), x.sum(1, keepdim=True).expand(2, 3) * (code - zero))


def test_an_outlier_coarsens_only_the_inputs_near_it(kernels):
    weight, values = random_weight(16, 512, (8, 128))
    weight.scales[:, 0], values[:, :128] = 0, 0
    x = torch.randn(1, 512)
    x[0, 0] = 1e4
    torch.testing.assert_close(
        linear(kernels, x, kernels.pack(weight)).double(), x.double() @ values.T, rtol=0, atol=0.02
    )


@pytest.mark.parametrize("form", [torch.bfloat16, (4, 32)], ids=str)
def test_linear_can_add_to_its_output(kernels, form):
    matrix = kernels.pack(random_weight(45, 70, form)[0], torch.randn(45))
    x, before = torch.randn(5, 70), torch.randn(5, 45)
    out = strided(before)
    kernels.linear(x, matrix, out, add=True)
    torch.testing.assert_close(out, before + linear(kernels, x, matrix))


@pytest.mark.parametrize("form", FORMATS, ids=str)
def test_embed_returns_the_packed_rows(kernels, form):
    skip_fixed_point(kernels, form)
    weight, values = random_weight(77, 205, form)
    assert torch.equal(unpacked(kernels, kernels.pack(weight)), values.float())


def test_every_finite_float16_survives_packing(kernels):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16)
    weight = every[every.isfinite()].view(-1, 128)
    assert torch.equal(unpacked(kernels, kernels.pack(weight)), weight.float())


def test_pack_takes_a_transposed_weight(kernels):
    weight = torch.randn(40, 9).T
    assert torch.equal(unpacked(kernels, kernels.pack(weight)), weight)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("bits", "group_size"), [(8, 64), (8, 128), (4, 32), (4, 64)])
@pytest.mark.parametrize("size", [1e-3, 1.0])
def test_quantize_is_as_close_as_rounding_between_each_groups_extremes(kernels, dtype, bits, group_size, size):
    weight = (torch.randn(53, 570) * size).to(dtype)
    weight[0], weight[1] = 0, weight[1].abs()
    rounded = unpacked(kernels, kernels.quantize(kernels.pack(weight), bits, group_size))
    for exact, near in zip(weight.float().split(group_size, 1), rounded.split(group_size, 1), strict=True):
        step = (exact.amax(1).clamp(min=0) - exact.amin(1).clamp(max=0)) / (2**bits - 1)
        assert (near - exact).square().mean() <= 1.1 * step.square().mean() / 12
        assert all(len(row.unique()) <= 2**bits for row in near)
    assert not rounded[0].any()


def test_four_bit_rounding_beats_rounding_between_the_extremes(cpu):
    weight = torch.randn(2000, 32)
    low, high = weight.aminmax(dim=1, keepdim=True)
    step = (high - low) / 15
    zero = (-low / step).round()
    plain = (((weight / step).round() + zero).clamp(0, 15) - zero) * step
    ours = unpacked(cpu, cpu.quantize(cpu.pack(weight), 4, 32))
    assert (ours - weight).square().sum() < 0.93 * (plain - weight).square().sum()


def test_quantize_keeps_the_bias_and_shrinks_the_matrix(kernels):
    bias = torch.randn(96)
    matrix = kernels.pack(torch.randn(96, 256).bfloat16(), bias)
    small = kernels.quantize(matrix, 8, 64)
    assert torch.equal(linear(kernels, torch.zeros(1, 256), small)[0], bias)
    assert 96 * 256 <= small.nbytes < 0.6 * matrix.nbytes
