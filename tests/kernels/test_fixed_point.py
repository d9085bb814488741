"""Without a bfloat16 product, bfloat16 weights and their inputs are multiplied as 16-bit integers."""

import pytest
import torch

from test_support.backends import CPU_NAMES, back_end
from test_support.kernels import FIXED_POINT, linear, unpacked

GROUP = 128


@pytest.fixture(params=[name for name in CPU_NAMES if name in FIXED_POINT])
def fixed(request):
    return back_end(request.param)


@pytest.mark.parametrize("size", [1e-20, 0.02, 1e30])
def test_only_weights_far_below_their_groups_length_are_rounded(fixed, size):
    weight = (torch.randn(77, 333) * size).bfloat16()
    weight[0] = 0
    held = unpacked(fixed, fixed.pack(weight)).double()
    for exact, near in zip(weight.double().split(GROUP, 1), held.split(GROUP, 1), strict=True):
        length = exact.norm(dim=1, keepdim=True)
        assert ((near - exact).abs() <= length / 32_000).all()
        assert ((near == exact) | (exact.abs() < length / 127)).all()
    assert (held == weight).double().mean() > 0.95


@pytest.mark.parametrize("outlier", [1, 30, 3000])
def test_products_are_far_closer_than_with_inputs_rounded_to_bfloat16(fixed, outlier):
    weight, x = (torch.randn(100, 700) * 0.02).bfloat16(), torch.randn(50, 700)
    x[:, ::150] *= outlier
    exact = x.double() @ weight.double().T
    error = linear(fixed, x, fixed.pack(weight)) - exact
    assert error.norm() < (x.bfloat16().double() @ weight.double().T - exact).norm() / 10


@pytest.mark.parametrize("used", [1, 2, 3, 4, 5, 33, GROUP])
@pytest.mark.parametrize("flat", [False, True])
def test_inputs_parallel_to_the_weights_do_not_overflow(fixed, used, flat):
    """The lengths pass a power of two in small steps, so some weights use their whole range."""
    direction = torch.ones(used) if flat else torch.randn(used)
    weight = torch.zeros(512, GROUP).bfloat16()
    weight[:, :used] = torch.linspace(1, 2, 512)[:, None] * direction
    x = torch.cat([weight[::64], -weight[::64]]).float()
    exact = x.double() @ weight.double().T
    torch.testing.assert_close(linear(fixed, x, fixed.pack(weight)).double(), exact, rtol=1e-3, atol=0)


@pytest.mark.parametrize("size", [0, 1e-25, 1e37])
def test_inputs_may_have_any_size(fixed, size):
    weight, x = (torch.rand(9, 200) * 0.01).bfloat16(), torch.rand(2, 200) * size
    exact = x.double() @ weight.double().T
    torch.testing.assert_close(linear(fixed, x, fixed.pack(weight)).double(), exact, rtol=1e-3, atol=0)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_what_is_not_finite_shows_in_its_own_output_or_row(fixed, bad):
    weight, x = torch.randn(30, 300).bfloat16(), torch.randn(5, 300)
    weight[7, 140] = x[2, 299] = bad
    spoilt = torch.zeros(5, 30, dtype=torch.bool)
    spoilt[:, 7] = spoilt[2] = True
    assert torch.equal(~linear(fixed, x, fixed.pack(weight)).isfinite(), spoilt)
