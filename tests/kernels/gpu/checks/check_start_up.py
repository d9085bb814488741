"""The cases that a worker runs at start-up on a GPU. Under the interpreter it runs none."""

import pytest
import torch

from forerun_kernels.select import load_kernels
from forerun_kernels.self_check import check_kernels
from forerun_kernels.self_check.cases import Cases

GROUPS = {
    "product": lambda cases: cases.product(torch.bfloat16),
    "quantized products": Cases.quantized_products,
    "experts": lambda cases: cases.experts(torch.bfloat16),
    "attention": lambda cases: cases.attention(torch.bfloat16),
    "recurrence": Cases.recurrence,
    "rowwise": lambda cases: cases.rowwise(torch.bfloat16),
    "sampler": Cases.sampler,
}


@pytest.mark.parametrize("group", GROUPS)
def test_the_kernels_pass(reference, group):
    check_kernels(load_kernels("triton"), reference, GROUPS[group](Cases()))
