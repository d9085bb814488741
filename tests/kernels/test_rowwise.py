import pytest
import torch

from test_support.kernels import blank, ints, stayed_inside, strided

SHAPES = [(1, 1), (3, 37), (70, 576)]


def assert_is(out, expected):
    torch.testing.assert_close(out.double(), expected.double(), rtol=1e-6, atol=1e-6)
    assert stayed_inside(out)


@pytest.mark.parametrize(("rows", "width"), SHAPES)
def test_rms_norm(kernels, rows, width):
    x, weight, out = strided(torch.randn(rows, width) * 0.1), torch.randn(width), blank(rows, width)
    kernels.rms_norm(x, weight, 1e-3, out)
    assert_is(out, torch.rms_norm(x.double(), [width], weight.double(), 1e-3))


@pytest.mark.parametrize(("rows", "heads", "head_dim"), [(1, 1, 2), (4, 3, 38), (70, 5, 80)])
def test_norm_heads_normalizes_each_head_by_itself(kernels, rows, heads, head_dim):
    before, weight = torch.randn(rows, heads, head_dim) * torch.rand(heads, 1), torch.randn(head_dim)
    x = strided(before.flatten(1))
    kernels.norm_heads(x, weight, 1e-3)
    assert_is(x, torch.rms_norm(before.double(), [head_dim], weight.double(), 1e-3).flatten(1))


@pytest.mark.parametrize(("rows", "width"), SHAPES)
@pytest.mark.parametrize("size", [1, 50, 1e4])
def test_swiglu(kernels, rows, width, size):
    gate, up, out = torch.randn(rows, width) * size, torch.randn(rows, width), blank(rows, width)
    kernels.swiglu(strided(torch.cat([gate, up], dim=1)), out)
    assert_is(out, torch.nn.functional.silu(gate.double()) * up)


@pytest.mark.parametrize(("rows", "heads", "head_dim"), [(1, 1, 2), (4, 3, 38), (70, 6, 64)])
def test_rotate_multiplies_each_pair_by_its_positions_phase(kernels, rows, heads, head_dim):
    before, angles = torch.randn(rows, heads, head_dim), torch.rand(50, head_dim // 2) * 6
    x, positions = strided(before.flatten(1)), ints(torch.randint(50, (rows,)))
    kernels.rotate(x, positions, torch.cat([angles.cos(), angles.sin()], dim=1))
    turned = torch.complex(*before.double().chunk(2, dim=2)) * (1j * angles[positions, None].double()).exp()
    assert_is(x, torch.cat([turned.real, turned.imag], dim=2).flatten(1))


@pytest.mark.parametrize(("rows", "width"), SHAPES)
def test_take_rows(kernels, rows, width):
    x, index, out = strided(torch.randn(9, width)), ints(torch.randint(9, (rows,))), blank(rows, width)
    kernels.take_rows(x, index, out)
    assert_is(out, x[index])
