"""MXFP4 as gpt-oss has it: stacked experts of E2M1, with a power of two for every 32 inputs."""

from dataclasses import replace

import torch

from engine.checkpoint.formats.settings import Settings, left_unquantized
from engine.checkpoint.formats.stored import EXPONENTS, StoredMatrix, fields
from engine.checkpoint.spec import Quantization, Scheme
from forerun_kernels.protocol import Minifloats

_SCHEME = Scheme("mxfp", 4, 32, symmetric=True, targets=(r"re:.*\.experts\.",))


def parse(stored: Settings) -> Quantization:
    return Quantization("mxfp4", (_SCHEME,), left_unquantized(stored))


def read(matrix: StoredMatrix, quantization: Quantization) -> Minifloats | None:
    if not matrix.has("_blocks"):
        return None
    matrix, size = replace(matrix, transposed=False), _SCHEME.group_size  # only the unquantized tensors are transposed
    codes = fields(matrix.read("_blocks", (*matrix.grid(_SCHEME), size // 2), torch.uint8), 4)[:, : matrix.inputs]
    scales = matrix.read_scales("_scales", _SCHEME, *EXPONENTS).bfloat16()
    return Minifloats(codes, scales, torch.ones(matrix.outputs), 4, size)
