"""Attention in which every row of a block sees the whole block, from a kernel that is only causal.

A block becomes one row at its last position, whose query heads are those of all its rows. Each KV head then serves
`block` times as many, and the context is read once for them all.
"""

from typing import Any

import torch
from torch import Tensor

from engine.checkpoint.layers import Attention
from forerun_kernels.protocol import Kernels, Rows


class BlockAttention:
    def __init__(self, sizes: Attention, block: int, most_blocks: int, kernels: Kernels[Any, Any]) -> None:
        self._kernels, self._block, device = kernels, block, kernels.device
        groups = torch.arange(most_blocks * block * sizes.kv_heads, dtype=torch.int32, device=device)
        self._by_head = groups.view(most_blocks, block, -1).transpose(1, 2).flatten()
        self._by_row = groups.view(most_blocks, -1, block).transpose(1, 2).flatten()
        width = sizes.heads // sizes.kv_heads * sizes.head_dim
        self._queries, self._attended = torch.empty(2, len(groups), width, device=device)
        self._sequences = torch.arange(most_blocks, dtype=torch.int32, device=device)
        self._last_positions = torch.zeros_like(self._sequences)

    def stage(self, rows: Rows) -> None:
        """Each sequence of `rows` is one block."""
        last = rows.positions[self._block - 1 :: self._block]
        self._last_positions[: len(last)] = last

    def attend(self, queries: Tensor, cache: Any, rows: Rows, out: Tensor, window: int) -> None:
        """queries, out: contiguous [rows, heads * head_dim]. All of a block's rows share the window of its first."""
        kernels, blocks = self._kernels, len(queries) // self._block
        groups = queries.view(-1, self._queries.shape[1])
        folded, attended = self._queries[: len(groups)], self._attended[: len(groups)]
        ends = Rows(self._last_positions[:blocks], self._sequences[:blocks], rows.block_tables)
        reach = window and window + self._block - 1
        kernels.take_rows(groups, self._by_head[: len(groups)], folded)
        kernels.attend(folded.view(blocks, -1), cache, ends, attended.view(blocks, -1), reach)
        kernels.take_rows(attended, self._by_row[: len(groups)], out.view_as(groups))
