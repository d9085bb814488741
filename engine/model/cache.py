"""The KV cache's memory, and how large it should be."""

from typing import Any

import torch

from engine.checkpoint.spec import ModelSpec
from engine.errors import StartupError
from engine.model.shard import WHOLE, Shard
from engine.plan import Plan
from forerun_kernels.protocol import Kernels

DEFAULT_CAP_BYTES = 4 << 30


class KVCache:
    """Keys and values of a shard's heads, for every layer. A block id means the same positions in each.

    Where passes are padded, a spare block with the id `blocks` takes what padding rows write.
    """

    def __init__(
        self, spec: ModelSpec, kernels: Kernels[Any, Any], blocks: int, block_size: int, shard: Shard = WHOLE
    ) -> None:
        self.blocks = blocks
        self.block_size = block_size
        dtype, heads = getattr(torch, spec.dtype), len(shard.kv_heads(spec))
        allocated = blocks + kernels.platform.spare_blocks
        self.layers = [
            kernels.new_cache(allocated, block_size, heads, spec.head_dim, dtype) for _ in range(spec.layers)
        ]


def block_bytes(spec: ModelSpec, block_size: int, shard: Shard = WHOLE) -> int:
    dtype: torch.dtype = getattr(torch, spec.dtype)
    return 2 * spec.layers * block_size * len(shard.kv_heads(spec)) * spec.head_dim * dtype.itemsize


def shared_block_bytes(plan: Plan, shard: Shard = WHOLE) -> int:
    """A draft's KV uses the target's block ids, so a block costs the bytes of both on a rank that runs both."""
    size, draft, extra = plan.config.block_size, plan.draft, 0
    if draft and draft.model and shard.rank < draft.ranks:
        extra = block_bytes(draft.model, size, Shard(shard.rank, draft.ranks))
    return block_bytes(plan.target, size, shard) + extra


def context_blocks(plan: Plan) -> int:
    """What the longest request needs. Its last token takes no slot."""
    return -(-(plan.max_model_len - 1) // plan.config.block_size)


def count_blocks(plan: Plan, free_bytes: int | None, shard: Shard = WHOLE) -> int:
    """The cache's size in blocks: what a flag says, or a default that suits the free memory, if that is known."""
    config, each, context = plan.config, shared_block_bytes(plan, shard), context_blocks(plan)

    def require_context(blocks: int, cause: str, remedy: str) -> int:
        if blocks < context:
            raise StartupError(
                f"{cause} holds {blocks} blocks of KV cache, but one request of {plan.max_model_len} tokens needs "
                f"{context} ({context * each} bytes); {remedy} or lower --max-model-len."
            )
        return blocks

    if (blocks := config.num_gpu_blocks_override) is not None:
        return require_context(blocks, f"--num-gpu-blocks-override {blocks}", "raise it")
    if (size := config.kv_cache_memory_bytes) is not None:
        return require_context(size // each, f"--kv-cache-memory-bytes {size}", "raise it")
    blocks = min(config.max_num_seqs * context, DEFAULT_CAP_BYTES // each)
    if free_bytes is not None:
        free = require_context(max(free_bytes, 0) // each, f"The free memory ({free_bytes} bytes)", "free some more")
        blocks = min(blocks, free // 2)
    return max(blocks, context)
