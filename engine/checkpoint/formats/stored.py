"""One matrix among a checkpoint's tensors, and the layouts that several formats share."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from engine.checkpoint.quantized import GROUP_UNIT, regroup
from engine.checkpoint.spec import Scheme
from engine.checkpoint.tensors import FLOATS, Checkpoint
from engine.errors import StartupError
from forerun_kernels.protocol import Minifloats, Quantized

EXPONENTS = torch.uint8, torch.float8_e8m0fnu  # of scales that are powers of two


class Expert(NamedTuple):
    number: int
    of: int


@dataclass(frozen=True)
class StoredMatrix:
    """Most formats name a matrix's other tensors by a suffix to the name of its weight."""

    checkpoint: Checkpoint
    name: str  # of a module, or with an `expert` of the tensor that holds all experts
    outputs: int
    inputs: int
    expert: Expert | None = None
    transposed: bool = False  # stored as inputs by outputs

    @property
    def weight_name(self) -> str:
        return self.name if self.expert else f"{self.name}.weight"

    def has(self, suffix: str) -> bool:
        return self.weight_name + suffix in self.checkpoint

    def dtype(self, suffix: str = "") -> torch.dtype:
        return self.checkpoint.dtype(self.weight_name + suffix)

    def plain(self) -> Tensor:
        return self._own(self.checkpoint.read(self.weight_name, self._stored((self.outputs, self.inputs))))

    def read(self, suffix: str, shape: tuple[int, ...], *dtypes: torch.dtype) -> Tensor:
        """A view of a mapped file, so the other experts are never read."""
        return self._own(self.checkpoint.read_as(self.weight_name + suffix, self._stored(shape), *dtypes))

    def grid(self, scheme: Scheme) -> tuple[int, int]:
        """The number of blocks along each side."""
        outputs, inputs = scheme.block(self.outputs, self.inputs)
        return -(-self.outputs // outputs), -(-self.inputs // inputs)

    def read_blocks(self, suffix: str, scheme: Scheme, *dtypes: torch.dtype) -> Tensor:
        """[outputs, groups], from a tensor with a number for each block."""
        if self.transposed and scheme.block_outputs != scheme.group_size:  # nothing tells which side is which
            raise StartupError(
                f"{self.name} is stored transposed, which needs square blocks or a scale for each tensor."
            )
        blocks = self.read(suffix, self.grid(scheme), *dtypes)
        height = scheme.block(self.outputs, self.inputs)[0]
        return blocks if height == 1 else blocks[torch.arange(self.outputs) // height]

    def read_scales(self, suffix: str, scheme: Scheme, *dtypes: torch.dtype) -> Tensor:
        """The same as float32, which holds every one of them exactly."""
        scales = self.read_blocks(suffix, scheme, *dtypes)
        scales = (scales.view(torch.float8_e8m0fnu) if scales.dtype in EXPONENTS else scales).float()
        if not scales.isfinite().all():
            raise StartupError(f"{self.weight_name}{suffix} holds a scale that is not finite.")
        return scales

    def _stored(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        shape = shape[::-1] if self.transposed else shape
        return (self.expert.of, *shape) if self.expert else shape

    def _own(self, tensor: Tensor) -> Tensor:
        tensor = tensor[self.expert.number] if self.expert else tensor
        return tensor.t() if self.transposed else tensor


def fields(words: Tensor, bits: int) -> Tensor:
    """Integers [rows, ...] as uint8 [rows, fields of `bits` bits], lowest bits first."""
    octets = words.flatten().view(torch.uint8).view(len(words), -1)
    return octets if bits == 8 else torch.stack([octets & 15, octets >> 4], dim=2).flatten(1)


def integers(
    matrix: StoredMatrix, scheme: Scheme, codes: Tensor, scales: Tensor, zeros: Tensor, g_idx: Tensor | None = None
) -> Quantized:
    """codes: uint8 [outputs, inputs]. scales, zeros: [outputs, groups]. g_idx: [inputs], the group of each."""
    inputs, count = torch.arange(matrix.inputs), scales.shape[1]
    groups = inputs // scheme.block(matrix.outputs, matrix.inputs)[1] if g_idx is None else g_idx.long()
    if groups.min() < 0 or groups.max() >= count:
        raise StartupError(f"The g_idx of {matrix.name} names a group outside the {count} that config.json implies.")
    return regroup(codes, scales, zeros, scheme.bits, groups, inputs)


def read_e4m3(matrix: StoredMatrix, scheme: Scheme, scale_suffix: str) -> Minifloats:
    codes = matrix.read("", (matrix.outputs, matrix.inputs), torch.float8_e4m3fn).view(torch.uint8)
    if codes.max() == 0xFF or codes.view(torch.int8).max() == 0x7F:
        raise StartupError(f"{matrix.weight_name} holds a NaN.")
    scales = matrix.read_scales(scale_suffix, scheme, *FLOATS, *EXPONENTS)
    return Minifloats(codes, scales, torch.ones(matrix.outputs), 8, whole_group_size(matrix, scheme))


def whole_group_size(matrix: StoredMatrix, scheme: Scheme) -> int:
    """As the kernels take it, where one group has all the inputs."""
    return matrix.inputs + -matrix.inputs % GROUP_UNIT if scheme.group_size == -1 else scheme.group_size
