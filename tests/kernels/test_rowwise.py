import pytest
import torch

from test_support.kernels import ACTIVATIONS, blank, gated, ints, same_bits, stayed_inside, strided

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


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda activation: activation.kind)
@pytest.mark.parametrize(("rows", "width", "gates"), [(1, 1, 1), (3, 37, 37), (3, 37, 1), (30, 576, 576)])
def test_glu(kernels, activation, rows, width, gates):
    for size in 1, 50, 1e4:
        gate, up, out = strided(torch.randn(rows, gates) * size), strided(torch.randn(rows, width)), blank(rows, width)
        expected = gated(gate.double(), up.double(), activation)
        kernels.glu(gate, up, out, activation)
        kernels.glu(gate, up, up, activation)
        assert_is(out, expected)
        assert same_bits(up, out)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda activation: activation.kind)
def test_glu_keeps_a_nan(kernels, activation):
    out = torch.zeros(1, 2)
    kernels.glu(torch.tensor([[torch.nan, 1]]), torch.tensor([[1, torch.nan]]), out, activation)
    assert out.isnan().all()


@pytest.mark.parametrize(("rows", "width"), SHAPES)
def test_scale(kernels, rows, width):
    before, out = torch.randn(rows, width), blank(rows, width)
    x = strided(before)
    kernels.scale(x, 0.3, out)
    assert_is(out, before * 0.3)
    kernels.scale(x, -2, out, add=True)
    assert_is(out, before.double() * -1.7)
    kernels.scale(x, 4, x)
    assert_is(x, before * 4)


@pytest.mark.parametrize(("rows", "width"), [(1, 1), (3, 37), (2, 20001)])
def test_soft_cap_is_accurate_at_every_size(kernels, rows, width):
    before = torch.randn(rows, width) * torch.logspace(-6, 5, width)
    x = strided(before)
    kernels.soft_cap(x, 30)
    torch.testing.assert_close(x.double(), 30 * (before.double() / 30).tanh(), rtol=1e-6, atol=0)
    assert stayed_inside(x)


@pytest.mark.parametrize(("turned", "head_dim"), [(2, 3), (38, 50), (64, 256)])
def test_rotate_may_turn_only_the_start_of_each_head(kernels, turned, head_dim):
    before, cos_sin, positions = torch.randn(4, 3, head_dim), torch.randn(9, turned), ints([8, 0, 3, 3])
    x, starts = strided(before.flatten(1)), strided(before[..., :turned].flatten(1))
    kernels.rotate(x, positions, cos_sin, head_dim)
    kernels.rotate(starts, positions, cos_sin)
    assert same_bits(x, torch.cat([starts.unflatten(1, (3, -1)), before[..., turned:]], dim=2).flatten(1))
    assert stayed_inside(x)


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


@pytest.mark.parametrize(("rows", "width"), SHAPES)
def test_put_rows_skips_the_rows_with_no_index(kernels, rows, width):
    x, index, expected = torch.randn(rows, width), ints(torch.randperm(rows + 2)[:rows]), torch.randn(rows + 2, width)
    index[1::3] = -1
    out = strided(expected)
    kernels.put_rows(strided(x), index, out)
    for row, target in zip(x, index.tolist(), strict=True):
        if target >= 0:
            expected[target] = row
    assert_is(out, expected)
