"""The inputs of a platform that has buckets, as a GPU does: they are uploaded, and small passes are padded."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.model.inputs import Inputs, Replay, Span
from forerun_kernels.protocol import Kernels
from forerun_kernels.transfer import upload

_STATELESS_COLUMNS = 4
_UNKNOWN = -1  # no token, so that the next one is sent whatever it is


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
    """Mirrors the host's buffers on the device, without waiting for it. Only what has changed travels.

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
        self._arrays = self._columns, self._tables, self._detours
        self._sent = [np.zeros(array.shape, np.int32) for array in self._arrays]
        self._starts = list(accumulate((array.size for array in self._arrays), initial=0))
        self._flat = torch.zeros(self._starts[-1], dtype=torch.int32, device=kernels.device)
        parts = self._flat.split([array.size for array in self._arrays])
        columns, tables, detours = (part.view(array.shape) for part, array in zip(parts, self._arrays, strict=True))
        self._views = columns, tables, detours

    def stage(self, spans: Sequence[Span], drawn: Tensor | None = None) -> tuple[int, int]:
        rows, detoured = sum([len(span.tokens) for span in spans]), self._detoured
        size = self.bucket(rows) or rows
        padded = [*spans, *[self._padding] * (size - rows)]
        _, wanted = super().stage(padded)
        self._wanted[wanted:size] = 0  # a graph takes logits for a whole bucket of rows
        used = -(-max([span.start + len(span.tokens) for span in padded]) // self._block_size)
        columns = self._columns.shape if self._recurrent else (_STATELESS_COLUMNS, size)
        self._send(columns, (len(padded), used), (max(detoured, self._detoured), self._detours.shape[1]))
        if drawn is not None:
            self._views[0][0, :rows] = drawn
            self._sent[0][0, :rows] = _UNKNOWN
        return rows, wanted

    def stage_replays(self, replays: Sequence[Replay]) -> None:
        super().stage_replays(replays)
        self._send(self._columns.shape)

    def _send(self, *corners: tuple[int, ...]) -> None:
        """For each array in turn, the rows and the columns that may have changed."""
        places, values = [], []
        for (rows, columns), array, sent, start in zip(corners, self._arrays, self._sent, self._starts, strict=False):
            if rows and len(changed := (array[:rows, :columns] != sent[:rows, :columns]).ravel().nonzero()[0]):
                changed += changed // columns * (array.shape[1] - columns)
                sent.put(changed, new := array.take(changed))
                places.append(start + changed)
                values.append(new)
        if places:
            both = upload(np.concatenate(places + values, dtype=np.int32).reshape(2, -1), self._flat.device)
            self._flat.index_put_((both[0],), both[1])

    def _buffers(self) -> tuple[Tensor, Tensor, Tensor]:
        return self._views
