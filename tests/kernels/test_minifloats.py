import pytest
import torch

from forerun_kernels.protocol import Minifloats
from test_support.kernels import MINIFLOATS, linear, minifloat_values, random_weight, stayed_inside, strided


def unscaled(codes, bits, group_size):
    scales = torch.ones(len(codes), codes.shape[1] // group_size, dtype=torch.float32 if bits == 8 else torch.bfloat16)
    return Minifloats(codes.byte(), scales, torch.ones(len(codes)), bits, group_size)


@pytest.mark.parametrize(("kind", "bits", "group_size"), [("e4m3", 8, 32), ("e2m1", 4, 16), ("e2m1", 4, 32)])
def test_every_finite_code_is_decoded_exactly_at_every_place(kernels, kind, bits, group_size):
    values = minifloat_values(kind)
    finite = (values.abs() <= 448).nonzero()[:, 0]
    codes = finite[(torch.arange(len(finite))[:, None] + torch.arange(32)) % len(finite)]
    out = linear(kernels, torch.eye(32) * 127, kernels.pack(unscaled(codes, bits, group_size)))
    assert torch.equal(out.T.double(), values[codes] * 127)


@pytest.mark.parametrize("group_size", [16, 32])
def test_the_largest_products_do_not_overflow(kernels, group_size):
    matrix = kernels.pack(unscaled(torch.tensor([[7], [15]]).expand(2, 64), 4, group_size))
    out = linear(kernels, torch.tensor([[127.0], [-127]]).repeat(1, 64), matrix)
    assert torch.equal(out, torch.tensor([[1.0, -1], [-1, 1]]) * 64 * 6 * 127)


@pytest.mark.parametrize("form", MINIFLOATS, ids=str)
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 1, 1), (3, 7, 33), (23, 50, 1103)])
def test_linear_is_the_scaled_product_plus_the_bias(kernels, form, rows, outputs, inputs):
    (weight, values), bias = random_weight(outputs, inputs, form), torch.randn(outputs)
    x = torch.randint(-127, 128, (rows, inputs)).float()
    x[:, ::32] = 127  # so that no back end rounds x
    out = linear(kernels, strided(x), kernels.pack(weight, bias))
    torch.testing.assert_close(out.double(), x.double() @ values.T + bias, rtol=0, atol=1e-3)
    assert stayed_inside(out)


@pytest.mark.parametrize(("form", "bits"), [(("e4m3", 128), 8.25), (("e2m1", 16), 5), (("e2m1", 32), 4.5)], ids=str)
def test_weights_stay_narrow_in_memory(cpu, form, bits):
    assert cpu.pack(random_weight(96, 1024, form)[0]).nbytes <= 96 * (1024 * bits / 8 + 8)
