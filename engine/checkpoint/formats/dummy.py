"""Random codes for --load-format dummy, with the size and the kernels of the checkpoint's own."""

import zlib

import torch

from engine.checkpoint.formats.stored import StoredMatrix, whole_group_size
from engine.checkpoint.formats.targets import is_ignored, scheme_for
from engine.checkpoint.quantized import Codes
from engine.checkpoint.spec import Quantization
from forerun_kernels.protocol import Minifloats, Quantized

_POOL = 10_007  # a prime, so that rows do not repeat with it
_E2M1_SPREAD = 2.9  # the standard deviation of its values


def read(matrix: StoredMatrix, quantization: Quantization) -> Codes | None:
    if is_ignored(matrix.name, quantization) or (scheme := scheme_for(matrix.name, quantization)) is None:
        return None
    outputs, inputs, bits = matrix.outputs, matrix.inputs, scheme.bits
    generator = torch.Generator().manual_seed(zlib.crc32(f"{matrix.name} {matrix.expert}".encode()))
    if scheme.kind != "int" and bits == 8:
        pool, spread = torch.randn(_POOL, generator=generator).to(torch.float8_e4m3fn).view(torch.uint8), 1.0
    else:
        integer = scheme.kind == "int"  # whose lowest code has no opposite
        pool = torch.randint(int(integer), 2**bits, (_POOL,), generator=generator, dtype=torch.uint8)
        spread = 2**bits / 12**0.5 if integer else _E2M1_SPREAD
    codes = pool.repeat(-(-outputs * inputs // _POOL))[: outputs * inputs].view(outputs, inputs)
    scales = torch.full((outputs, matrix.grid(scheme)[1]), inputs**-0.5 / spread)
    size = whole_group_size(matrix, scheme)
    if scheme.kind == "int":
        return Quantized(codes, scales.half(), torch.full_like(scales, 2 ** (bits - 1), dtype=torch.uint8), bits, size)
    return Minifloats(codes, scales if bits == 8 else scales.bfloat16(), torch.ones(outputs), bits, size)
