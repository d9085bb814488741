"""The parts of `Kernels` that only spare a GPU launches and waits, for back ends that have neither."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from forerun_kernels.protocol import Kernels, Matrix, Rows
from forerun_kernels.sampling import Draw, SampleRow


class HostKernels:
    """Its caches have a `head_dim`."""

    def input_dtype(self, matrix: Matrix) -> torch.dtype:
        return torch.float32

    def rotate_and_store(
        self: Kernels[Any, Any], heads: Tensor, values: Tensor, cos_sin: Tensor, cache: Any, rows: Rows
    ) -> None:
        self.rotate(heads, rows.positions, cos_sin, cache.head_dim)
        self.store(heads[:, -values.shape[1] :], values, cache, rows)

    def draw(self: Kernels[Any, Any], logits: Tensor, rows: Sequence[SampleRow]) -> Draw:
        sampled = self.sample(logits, rows)
        return Draw(torch.tensor([each.token for each in sampled]), sampled.copy)
