"""GPTQ: integers that are packed along the inputs, in groups that may follow the order of the activations' sizes."""

import torch
from torch import Tensor

from engine.checkpoint.formats import settings
from engine.checkpoint.formats.settings import Settings, choice
from engine.checkpoint.formats.stored import StoredMatrix, fields, integers
from engine.checkpoint.spec import Quantization, Scheme
from engine.checkpoint.tensors import FLOATS
from engine.errors import StartupError
from forerun_kernels.protocol import Quantized


def parse(stored: Settings) -> Quantization:
    group_size, ignore = shared_settings(stored)
    choice(stored, ["is_marlin_format"], [False])
    bits = choice(stored, ["bits"], [4, 8], optional=False)
    first_version = choice(stored, ["checkpoint_format", "format"], ["gptq", "gptq_v2"]) == "gptq"
    scheme = Scheme("int", bits, group_size, act_order=bool(stored.get("desc_act")))
    return Quantization("gptq", (scheme,), ignore, zero_offset=int(first_version))


def read(matrix: StoredMatrix, quantization: Quantization) -> Quantized | None:
    checkpoint, name, (scheme,) = matrix.checkpoint, matrix.name, quantization.schemes
    if f"{name}.qweight" not in checkpoint:
        return None
    scales, zeros = scales_and_zeros(matrix, scheme)
    # Symmetric codes have theirs in the middle, which Qwen3.5's checkpoints store as it is, whatever their version.
    if (zeros != 2 ** (scheme.bits - 1)).any():
        # The offset was taken off modulo the field's size, so a zero point of 0 is stored as all ones.
        zeros = (zeros + quantization.zero_offset) & (2**scheme.bits - 1)
    words = checkpoint.read_as(
        f"{name}.qweight", (word_count(matrix, scheme, matrix.inputs), matrix.outputs), torch.int32
    )
    ordered = scheme.act_order or f"{name}.g_idx" in checkpoint
    g_idx = checkpoint.read_as(f"{name}.g_idx", (matrix.inputs,), torch.int32) if ordered else None
    return integers(matrix, scheme, fields(words.T, scheme.bits), scales.T, zeros.T, g_idx)


def shared_settings(stored: Settings) -> tuple[int, tuple[str, ...]]:
    """The group size and what stays unquantized, which AWQ gives in the same way."""
    # `dynamic` maps patterns of names to settings of their own, or with "-:" leaves them unquantized.
    dynamic = settings.section(stored, "dynamic")
    if any(own and not pattern.startswith("-:") for pattern, own in dynamic.items()):
        raise settings.unsupported("dynamic", dynamic, "the same settings for every quantized projection")
    choice(stored, ["pack_dtype"], ["int32"])
    skipped = settings.targets("dynamic", [f"re:{pattern[2:]}" for pattern in dynamic if pattern.startswith("-:")])
    return settings.group_size(stored.get("group_size", 128)), (*settings.left_unquantized(stored), *skipped)


def scales_and_zeros(matrix: StoredMatrix, scheme: Scheme) -> tuple[Tensor, Tensor]:
    """Both are [groups, outputs], with the zero points in the order of their fields."""
    checkpoint, groups = matrix.checkpoint, matrix.grid(scheme)[1]
    shape = groups, word_count(matrix, scheme, matrix.outputs)
    scales = checkpoint.read_as(f"{matrix.name}.scales", (groups, matrix.outputs), *FLOATS)
    return scales, fields(checkpoint.read_as(f"{matrix.name}.qzeros", shape, torch.int32), scheme.bits)


def word_count(matrix: StoredMatrix, scheme: Scheme, codes: int) -> int:
    if codes * scheme.bits % 32:
        raise StartupError(
            f"By config.json, {matrix.name} is {matrix.outputs} by {matrix.inputs}, which fills no whole words."
        )
    return codes * scheme.bits // 32
