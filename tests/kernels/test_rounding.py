"""`quantize`, where it is told which columns matter, and where its source has 8 bits."""

import pytest
import torch

from forerun_kernels.cpu import CpuKernels
from forerun_kernels.protocol import Columns
from forerun_kernels.reference import ReferenceKernels
from test_support.kernels import linear, random_weight, same_bits, unpacked


def values(kernels, matrix):
    """Of a matrix with an order too."""
    return linear(kernels, torch.eye(matrix.inputs), matrix).T


def refining(inputs, refined):
    order = torch.cat([torch.randperm(inputs), refined]).int()
    return Columns(torch.rand(len(order)) + 0.5, order)


@pytest.mark.parametrize(("group_size", "count"), [(128, 32), (64, 96), (32, 5)])
def test_a_second_column_gives_its_input_twice_the_bits(kernels, group_size, count):
    weight, (refined, others) = torch.randn(50, 256), torch.randperm(256).split([count, 256 - count])
    rounded = kernels.quantize(kernels.pack(weight), 4, group_size, refining(256, refined))
    error = (values(kernels, rounded) - weight).square()
    assert 50 * error[:, refined].mean() < error[:, others].mean() < 0.012


def test_important_columns_are_rounded_more_closely(kernels):
    weight, importance = torch.randn(200, 100), torch.ones(100)
    importance[::16] = 50
    plain, weighed = (kernels.quantize(kernels.pack(weight), 4, 32, each) for each in (None, Columns(importance)))
    costs = [((unpacked(kernels, each) - weight).square() * importance).sum() for each in (plain, weighed)]
    assert costs[1] < 0.7 * costs[0]


@pytest.mark.parametrize("bits", [8, 4])
def test_the_codes_are_the_references_but_for_ties(cpu, bits):
    weight, columns, reference = torch.randn(70, 256), refining(256, torch.arange(40)), ReferenceKernels()
    ours, expected = (values(each, each.quantize(each.pack(weight), bits, 64, columns)) for each in (cpu, reference))
    assert torch.isclose(ours, expected, atol=1e-5).float().mean() > 0.99


def test_the_threads_change_no_bit(cpu):
    weight, columns = torch.randn(300, 128), refining(128, torch.arange(32))
    teams = CpuKernels(1, cpu.isa), CpuKernels(3, cpu.isa)
    assert same_bits(*(values(each, each.quantize(each.pack(weight), 4, 128, columns)) for each in teams))


def test_eight_bit_codes_are_rounded_further_as_their_values_would_be(kernels):
    weight, exact = random_weight(53, 200, (8, 128))
    ours, expected = (
        unpacked(kernels, kernels.quantize(kernels.pack(each), 4, 32)) for each in (weight, exact.float())
    )
    assert same_bits(ours, expected)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("damage", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite_spoils_its_own_output_as_it_would_unrounded(cpu, bits, damage):
    weight = torch.randn(5, 256)
    weight[3, 130] = damage
    out = linear(cpu, torch.ones(1, 256), cpu.quantize(cpu.pack(weight), bits, 128))
    assert out[0].isfinite().tolist() == [True, True, True, False, True]
