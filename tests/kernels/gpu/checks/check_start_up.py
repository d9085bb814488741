"""The cases that a worker runs at start-up on a GPU. Under the interpreter it runs none."""

import pytest
import torch
import triton

from forerun_kernels.gpu import rowwise
from forerun_kernels.protocol import KernelsUnavailable
from forerun_kernels.select import load_kernels
from forerun_kernels.self_check import check_kernels
from forerun_kernels.self_check.cases import Cases

GROUPS = {
    "product": lambda cases: cases.product(torch.bfloat16),
    "quantized products": Cases.quantized_products,
    "experts": lambda cases: cases.experts(torch.bfloat16),
    "attention": lambda cases: cases.attention(torch.bfloat16),
    "FP8 attention with shared keys": lambda cases: cases.attention(torch.float8_e4m3fn, 128, 2),
    "recurrence": Cases.recurrence,
    "rowwise": lambda cases: cases.rowwise(torch.bfloat16),
    "sampler": Cases.sampler,
}


@pytest.mark.parametrize("group", GROUPS)
def test_the_kernels_pass(reference, group):
    check_kernels(load_kernels("triton"), reference, GROUPS[group](Cases()))


@pytest.mark.parametrize("error", [triton.OutOfResources(528, 512, "tensor memory"), RuntimeError("no C compiler")])
def test_a_kernel_that_cannot_be_built_is_named_with_the_cause(kernels, monkeypatch, error):
    def run(*_, **__):
        raise error

    monkeypatch.setattr(rowwise._scale, "run", run)
    with pytest.raises(KernelsUnavailable, match=r"could not build or launch _scale: .*(tensor memory|no C compiler)"):
        kernels.scale(torch.ones(1, 1), 2.0, torch.ones(1, 1))
