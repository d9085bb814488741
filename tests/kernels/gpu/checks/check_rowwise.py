import pytest
import torch

from forerun_kernels.protocol import SILU, Activation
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


def norm_wide_heads(kernels, x, chosen):
    out = strided(x[chosen].repeat(1, 27)[:, :1024])
    kernels.norm_heads(out, x[0].repeat(14)[:512], 1e-3)
    return out


def glu(kernels, x, chosen, activation=SILU):
    """Some gates are so large that a plain `exp` would overflow."""
    out, gate = blank(len(chosen), x.shape[1]), x[chosen].flip(1) * torch.logspace(-1, 3, x.shape[1])
    kernels.glu(strided(gate), x[chosen] * 4, out, activation)
    return out


def gelu(kernels, x, chosen):
    return glu(kernels, x, chosen, Activation("gelu"))


def clamped_glu(kernels, x, chosen):
    return glu(kernels, x, chosen, Activation("clamped", 1.702, 7.0))


def one_gate_in_place(kernels, x, chosen):
    out = strided(x[chosen])
    kernels.glu(strided(x[chosen, 5:6]), out, out, Activation("sigmoid"))
    return out


def scale(kernels, x, chosen):
    out = blank(len(chosen), x.shape[1])
    kernels.scale(x[chosen], 0.3, out)
    kernels.scale(out, 2, out, add=True)
    return out


def soft_cap(kernels, x, chosen):
    out = strided(x[chosen] * torch.logspace(-3, 4, x.shape[1]))
    kernels.soft_cap(out, 50.0)
    return out


def rotate(kernels, x, chosen, pairs=19, head_dim=0):
    out, angles = strided(x[chosen]), x[:, :pairs] * 3
    kernels.rotate(out, ROWS - 1 - ints(chosen), torch.cat([angles.cos(), angles.sin()], dim=1), head_dim)
    return out


def rotate_in_part(kernels, x, chosen):
    return rotate(kernels, x, chosen, pairs=5, head_dim=19)


def take_rows(kernels, x, chosen):
    out = blank(len(chosen), x.shape[1])
    kernels.take_rows(strided(x), ROWS - 1 - ints(chosen), out)
    return out


NORMS = rms_norm, norm_heads, norm_wide_heads
GATES = glu, gelu, clamped_glu, one_gate_in_place


@pytest.mark.parametrize("run", [*NORMS, *GATES, scale, soft_cap, rotate, rotate_in_part, take_rows])
@pytest.mark.parametrize("width", [38, 38 * 120])
def test_a_row_equals_the_reference_and_ignores_the_batch(kernels, reference, run, width):
    x, every = torch.randn(ROWS, width), list(range(ROWS))
    whole = run(kernels, x, every)
    torch.testing.assert_close(whole, run(reference, x, every), rtol=2e-5, atol=1e-6)
    assert stayed_inside(whole)
    assert same_bits(run(kernels, x, [1]), whole[1:2])


def test_put_rows_skips_an_index_of_minus_one(kernels):
    x, buffer = torch.randn(3, 1030), blank(5, 1030)
    kernels.put_rows(strided(x), ints([2, -1, 0]), buffer[1:])
    assert torch.equal(buffer[[3, 1]], x[[0, 2]])
    assert buffer[[0, 2, 4]].isnan().all()
    assert stayed_inside(buffer)


def test_the_clamps_keep_a_nan(kernels):
    gate, out = torch.tensor([[torch.nan, 1.0]]), torch.zeros(1, 2)
    kernels.glu(gate, gate.flip(1), out, Activation("clamped", 1.702, 7.0))
    assert out.isnan().all()
