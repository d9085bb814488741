"""Random weights in every format that the Triton kernels pack."""

import torch

from forerun_kernels.protocol import Minifloats
from test_support.kernels import minifloat_values, random_weight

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


def as_multiplied(weight):
    """float32 [outputs, inputs]. A product rounds each group's scale to bfloat16, and then each scaled weight."""
    if isinstance(weight, torch.Tensor):
        return weight.float()
    columns = torch.arange(weight.codes.shape[1])
    scales = weight.scales.bfloat16()[:, columns // weight.group_size]
    if isinstance(weight, Minifloats):
        levels = minifloat_values("e4m3" if weight.bits == 8 else "e2m1")[weight.codes.long()]
        return (levels.bfloat16() * scales).float() * weight.row_scales[:, None]
    values = ((weight.codes.float() - weight.zeros[:, columns // weight.group_size]).bfloat16() * scales).float()
    inputs = columns if weight.order is None else weight.order
    return torch.zeros(len(values), weight.inputs).index_add_(1, inputs, values)
