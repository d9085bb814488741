"""Random weights in every format that the Triton kernels pack."""

import torch

from forerun_kernels.protocol import Minifloats
from test_support.kernels import random_weight

MINIFLOAT_BITS = {"e4m3": 8, "e2m1": 4}


def any_weight(outputs, inputs, form):
    """form: a dtype, (bits, group size), or (the name of a minifloat, group size)."""
    if isinstance(form, torch.dtype) or form[0] not in MINIFLOAT_BITS:
        return random_weight(outputs, inputs, form)[0]
    bits, group_size = MINIFLOAT_BITS[form[0]], form[1]
    codes = torch.randint(2**bits, (outputs, inputs), dtype=torch.uint8)
    codes[codes & 127 == 127] = 0  # E4M3's NaNs
    scales = (torch.rand(outputs, -(-inputs // group_size)) + 0.5).to(torch.float32 if bits == 8 else torch.bfloat16)
    row_scales = (torch.rand(outputs) + 0.5) * inputs**-0.5 / (100 if bits == 8 else 3)
    return Minifloats(codes, scales, row_scales, bits, group_size)
