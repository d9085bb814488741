"""The reference kernels against stock torch in float64, and against themselves one row at a time."""

import math
import sys

import numpy as np
import pytest
import torch
from torch.nn import functional

from forerun_kernels.protocol import KernelsUnavailable, Rows
from forerun_kernels.reference import ReferenceKernels
from forerun_kernels.reference.arithmetic import total
from forerun_kernels.reference.matrix import dequantize
from forerun_kernels.reference.rounding import quantize
from forerun_kernels.select import load_kernels

KERNELS = ReferenceKernels()
ROWS = 37


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def strided(width):
    return torch.randn(ROWS, width + 5)[:, 3 : 3 + width]


def check(kernel, expected):
    """`kernel(rows, out)` computes a slice of the rows: rightly, and to the same bits in any company."""
    together, apart = strided(expected.shape[1]), strided(expected.shape[1])
    kernel(slice(None), together)
    for row in range(ROWS):
        kernel(slice(row, row + 1), apart[row : row + 1])
    torch.testing.assert_close(together.double(), expected, atol=2e-5, rtol=2e-5)
    assert torch.equal(together, apart)


def test_total_adds_every_term_at_any_length():
    for length in range(1, 70):
        terms = np.arange(1.0, length + 1)
        assert total(terms) == math.fsum(terms) == length * (length + 1) / 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("add", [False, True])
def test_linear(dtype, add):
    x, weight, bias, before = strided(77), torch.randn(45, 77).to(dtype), torch.randn(45), torch.randn(ROWS, 45)
    matrix = KERNELS.pack(weight, bias)
    expected = functional.linear(x.double(), weight.double(), bias.double()) + before * add
    check(lambda rows, out: KERNELS.linear(x[rows], matrix, out.copy_(before[rows]), add), expected)


def test_rms_norm():
    x, weight = strided(77), torch.randn(77)
    expected = functional.rms_norm(x.double(), (77,), weight.double(), 0.1)
    check(lambda rows, out: KERNELS.rms_norm(x[rows], weight, 0.1, out), expected)


def test_glu_even_where_exp_would_overflow():
    x = strided(2 * 21)
    x[0, :2] = torch.tensor([1000, -1000])
    check(lambda rows, out: KERNELS.glu(*x[rows].chunk(2, 1), out), functional.silu(x[:, :21].double()) * x[:, 21:])


def test_rotate_multiplies_pairs_as_complex_numbers():
    x, angles, positions = strided(3 * 10), torch.randn(50, 5), torch.randint(50, (ROWS,), dtype=torch.int32)
    cos_sin = torch.cat([angles.cos(), angles.sin()], 1)
    turned = torch.complex(*x.double().unflatten(1, (3, 10)).chunk(2, -1)) * (1j * angles[positions, None]).exp()
    expected = torch.cat([turned.real, turned.imag], -1).flatten(1)
    check(lambda rows, out: KERNELS.rotate(out.copy_(x[rows]), positions[rows], cos_sin), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("block_size", [1, 5])
def test_attention_reads_rounded_kv_through_the_block_table(dtype, block_size):
    queries, keys, values = strided(6 * 8), strided(2 * 8), strided(2 * 8)
    tables = torch.randperm(2 * ROWS, dtype=torch.int32).view(2, ROWS)
    positions, sequences = torch.arange(ROWS, dtype=torch.int32), torch.ones(ROWS, dtype=torch.int32)
    cache = KERNELS.new_cache(2 * ROWS, block_size, 2, 8, dtype)
    KERNELS.store(keys, values, cache, Rows(positions, sequences, tables))
    heads = (x.double().unflatten(1, (-1, 8)).transpose(0, 1) for x in (queries, keys.to(dtype), values.to(dtype)))
    expected = functional.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
    check(
        lambda rows, out: KERNELS.attend(queries[rows], cache, Rows(positions[rows], sequences[rows], tables), out),
        expected.transpose(0, 1).flatten(1),
    )


@pytest.mark.parametrize(("bits", "group_size", "most"), [(8, 64, 0.65), (4, 32, 1.5)])
def test_quantizing_moves_a_weight_by_about_half_a_step_unless_it_clips(bits, group_size, most):
    weight = torch.randn(9, 100)
    weight[0], weight[1], weight[2] = 0, weight[1].abs() + 3, -2
    rounded = quantize(weight, bits, group_size)
    steps = torch.stack([2 * group.abs().amax(1) for group in weight.split(group_size, 1)], 1) / (2**bits - 1)
    assert rounded.codes.max() == 2**bits - 1
    assert ((dequantize(rounded) - weight).abs() <= most * steps.repeat_interleave(group_size, 1)[:, :100]).all()


def test_an_unknown_back_end_is_refused_with_the_choices():
    with pytest.raises(KernelsUnavailable, match=r"'tpu'.*reference"):
        load_kernels("tpu")


def test_auto_never_falls_back_to_the_reference(monkeypatch):
    monkeypatch.setitem(sys.modules, "forerun_kernels.cpu", None)
    with pytest.raises(KernelsUnavailable, match="pip install"):
        load_kernels("auto")
