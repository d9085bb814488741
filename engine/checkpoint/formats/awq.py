"""AWQ: GPTQ's tensors, with the codes packed along the outputs."""

import torch
from torch import Tensor

from engine.checkpoint.formats import gptq
from engine.checkpoint.formats.settings import Settings, choice
from engine.checkpoint.formats.stored import StoredMatrix, fields, integers
from engine.checkpoint.spec import Quantization, Scheme
from forerun_kernels.protocol import Quantized


def parse(stored: Settings) -> Quantization:
    group_size, ignore = gptq.shared_settings(stored)
    choice(stored, ["version", "format"], ["gemm"])
    choice(stored, ["backend"], ["autoawq", "auto"])
    choice(stored, ["zero_point"], [True])
    return Quantization("awq", (Scheme("int", choice(stored, ["bits"], [4]), group_size),), ignore)


def read(matrix: StoredMatrix, quantization: Quantization) -> Quantized | None:
    name, (scheme,) = f"{matrix.name}.qweight", quantization.schemes
    if name not in matrix.checkpoint:
        return None
    scales, zeros = gptq.scales_and_zeros(matrix, scheme)
    shape = matrix.inputs, gptq.word_count(matrix, scheme, matrix.outputs)
    codes = fields(matrix.checkpoint.read_as(name, shape, torch.int32), scheme.bits)
    return integers(matrix, scheme, _interleave(codes).T, scales.T, _interleave(zeros).T)


def _interleave(stored: Tensor) -> Tensor:
    """A word holds the even ones of eight outputs, and then the odd ones."""
    return stored.unflatten(1, (-1, 2, 4)).transpose(2, 3).flatten(1)
