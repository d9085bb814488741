import pytest
import torch

from test_support.kernels import blank, ints, same_bits, stayed_inside, strided

ROWS = 3


def rms_norm(kernels, x, chosen):
    out = blank(len(chosen), x.shape[1])
    kernels.rms_norm(strided(x[chosen]), x[0].flip(0), 1e-3, out)
    return out


def norm_heads(kernels, x, chosen):
    out = strided(x[chosen, :380])
    kernels.norm_heads(out, x[0, : out.shape[1] // 2].flip(0), 1e-3)
    return out


def swiglu(kernels, x, chosen):
    out = blank(len(chosen), x.shape[1] // 2)
    kernels.swiglu(strided(x[chosen] * torch.logspace(-1, 3, x.shape[1]).flip(0)), out)
    return out


def rotate(kernels, x, chosen):
    out, angles = strided(x[chosen]), x[:, :19] * 3
    kernels.rotate(out, ROWS - 1 - ints(chosen), torch.cat([angles.cos(), angles.sin()], dim=1))
    return out


def take_rows(kernels, x, chosen):
    out = blank(len(chosen), x.shape[1])
    kernels.take_rows(strided(x), ROWS - 1 - ints(chosen), out)
    return out


@pytest.mark.parametrize("run", [rms_norm, norm_heads, swiglu, rotate, take_rows])
@pytest.mark.parametrize("width", [38, 38 * 120])
def test_a_row_equals_the_reference_and_ignores_the_batch(kernels, reference, run, width):
    x, every = torch.randn(ROWS, width), list(range(ROWS))
    whole = run(kernels, x, every)
    torch.testing.assert_close(whole, run(reference, x, every), rtol=2e-5, atol=1e-6)
    assert stayed_inside(whole)
    assert same_bits(run(kernels, x, [1]), whole[1:2])
