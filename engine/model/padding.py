"""The inputs of a platform that has buckets, as a GPU does: they are uploaded, and small passes are padded."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from engine.model.inputs import Inputs, Replay, Span
from forerun_kernels.protocol import Kernels
from forerun_kernels.transfer import upload


def new_inputs(
    kernels: Kernels[Any, Any],
    max_rows: int,
    max_model_len: int,
    block_size: int,
    spare_block: int,
    recurrent: bool = False,
) -> Inputs:
    if kernels.platform.buckets:
        return PaddedInputs(kernels, max_rows, max_model_len, block_size, spare_block, recurrent)
    return Inputs(max_rows, max_model_len, block_size, recurrent)


class PaddedInputs(Inputs):
    """Mirrors the host's buffers in persistent ones on the device, without waiting for it.

    A pass is padded to a bucket so that a few CUDA graphs serve every small batch. A padding row is a sequence
    of its own, one token long, in a block that no request holds.
    """

    def __init__(
        self,
        kernels: Kernels[Any, Any],
        max_rows: int,
        max_model_len: int,
        block_size: int,
        spare_block: int,
        recurrent: bool = False,
    ) -> None:
        super().__init__(max_rows, max_model_len, block_size, recurrent)
        self._padding = Span([0], 0, [spare_block], 0)
        self.buckets = kernels.platform.buckets
        self._device = device = kernels.device
        self._device_columns = torch.zeros(self._columns.shape, dtype=torch.int32, device=device)
        self._device_tables = torch.zeros(self._tables.shape, dtype=torch.int32, device=device)
        self._device_detours = torch.zeros(self._detours.shape, dtype=torch.int32, device=device)
        self._device_detoured = 0

    def stage(self, spans: Sequence[Span]) -> tuple[int, int]:
        rows = sum(len(span.tokens) for span in spans)
        padded = [*spans, *[self._padding] * ((self.bucket(rows) or rows) - rows)]
        _, wanted = super().stage(padded)
        self._wanted[wanted:] = 0  # a graph takes logits for a whole bucket of rows
        used = len(padded), -(-max(span.start + len(span.tokens) for span in padded) // self._block_size)
        self._device_columns.copy_(upload(self._columns, self._device))
        self._device_tables[: used[0], : used[1]].copy_(upload(self._tables[: used[0], : used[1]], self._device))
        if changed := max(self._detoured, self._device_detoured):  # so that chains upload no more than they need
            self._device_detours[:changed].copy_(upload(self._detours[:changed], self._device))
        self._device_detoured = self._detoured
        return rows, wanted

    def stage_replays(self, replays: Sequence[Replay]) -> None:
        super().stage_replays(replays)
        self._device_columns.copy_(upload(self._columns, self._device))

    def _buffers(self) -> tuple[Tensor, Tensor, Tensor]:
        return self._device_columns, self._device_tables, self._device_detours
