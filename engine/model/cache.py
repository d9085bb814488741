"""The memory of the KV cache and of recurrent states, and how large the KV cache should be."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from engine.checkpoint.layers import Attention, GatedDeltaNet
from engine.checkpoint.spec import ModelSpec
from engine.errors import StartupError
from engine.model.layers.attention import cached_heads
from engine.model.layers.delta_net import RecurrentCache, state_bytes
from engine.model.shard import WHOLE, Shard
from engine.plan import Plan
from forerun_kernels.protocol import Kernels

DEFAULT_CAP_BYTES = 4 << 30
_ROUND_TOKENS = 1024
_SNAPSHOTS_A_SEAT = 4
_FEWEST_SNAPSHOTS = 4


class Slots(NamedTuple):
    """Where a recurrent model's states lie. Each running request has a seat."""

    seats: int = 1
    snapshots: int = 0  # of the prefix cache, which take the first slots
    guessing: bool = False  # each seat also has a slot for a draft model's state, which is past what is known

    @property
    def total(self) -> int:
        return self.snapshots + self.seats * (1 + self.guessing)

    def known(self, seat: int) -> int:
        return self.snapshots + seat

    def guessed(self, seat: int) -> int:
        return self.snapshots + self.seats + seat


class KVCache:
    """For every layer, the keys and values of a shard's heads, or its recurrent states.

    A block id means the same positions in each layer. Where passes are padded, a spare block with the id `blocks` takes
    what padding rows write.
    """

    def __init__(
        self,
        spec: ModelSpec,
        kernels: Kernels[Any, Any],
        blocks: int,
        block_size: int,
        shard: Shard = WHOLE,
        slots: Slots | None = None,
    ) -> None:
        self.blocks = blocks
        self.block_size = block_size
        self.slots = slots or Slots()
        self.layers: list[Any] = []
        dtype, allocated = getattr(torch, spec.cache_dtype), blocks + kernels.platform.spare_blocks
        for mixer in spec.mixers:
            if isinstance(mixer, GatedDeltaNet):
                layer = RecurrentCache.allocate(mixer, shard, self.slots.total, kernels.device)
            elif mixer.kv_layer is None:
                layer = kernels.new_cache(allocated, block_size, cached_heads(mixer, shard), mixer.head_dim, dtype)
            else:
                layer = self.layers[mixer.kv_layer]
            self.layers.append(layer)


def block_bytes(spec: ModelSpec, block_size: int, shard: Shard = WHOLE) -> int:
    dtype: torch.dtype = getattr(torch, spec.cache_dtype)
    width = sum(cached_heads(mixer, shard) * mixer.head_dim for mixer in spec.mixers if isinstance(mixer, Attention))
    return 2 * block_size * width * dtype.itemsize


def slot_bytes(spec: ModelSpec, shard: Shard = WHOLE) -> int:
    return sum(state_bytes(mixer, shard) for mixer in spec.mixers if isinstance(mixer, GatedDeltaNet))


def shared_block_bytes(plan: Plan, shard: Shard = WHOLE) -> int:
    """A draft's KV uses the target's block ids, so a block costs the bytes of both on a rank that runs both."""
    size, draft, extra = plan.config.block_size, plan.draft, 0
    if draft and draft.model and shard.rank < draft.ranks:
        extra = block_bytes(draft.model, size, Shard(shard.rank, draft.ranks))
    return block_bytes(plan.target, size, shard) + extra


def context_blocks(plan: Plan) -> int:
    """What the longest request needs. Its last token takes no slot."""
    return -(-(plan.max_model_len - 1) // plan.config.block_size)


def asked_blocks(plan: Plan, shard: Shard = WHOLE) -> tuple[int, str] | None:
    """The cache's size if a flag gives it, and that flag."""
    if (blocks := plan.config.num_gpu_blocks_override) is not None:
        return blocks, f"--num-gpu-blocks-override {blocks}"
    if (size := plan.config.kv_cache_memory_bytes) is not None:
        return size // shared_block_bytes(plan, shard), f"--kv-cache-memory-bytes {size}"
    return None


def within(plan: Plan, blocks: int) -> Plan:
    """The plan with the longest context that fits these blocks, unless --max-model-len asked for its own."""
    length = blocks * plan.config.block_size
    if plan.config.max_model_len or not 0 < blocks < context_blocks(plan):
        return plan
    # A round number, so that replicas agree although their free memory differs a little.
    return replace(plan, max_model_len=length - length % _ROUND_TOKENS if length > _ROUND_TOKENS else length + 1)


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

    if asked := asked_blocks(plan, shard):
        return require_context(*asked, "raise it")
    blocks = min(config.max_num_seqs * context, DEFAULT_CAP_BYTES // each)
    if free_bytes is not None:
        free = require_context(max(free_bytes, 0) // each, f"The free memory ({free_bytes} bytes)", "free some more")
        blocks = min(blocks, free // 2)
    return max(blocks, context)


def count_slots(plan: Plan, free_bytes: int, guessing: bool, shard: Shard = WHOLE) -> tuple[Slots, int]:
    """The target's slots, and the bytes of all recurrent states, a draft model's too.

    Running requests get up to a quarter of the free memory, and snapshots up to an eighth.
    """
    config, draft, each = plan.config, plan.draft, slot_bytes(plan.target, shard)
    seat = each * (1 + guessing)
    if draft and draft.model and shard.rank < draft.ranks:
        seat += 2 * slot_bytes(draft.model, Shard(shard.rank, draft.ranks))
    seats = min(config.max_num_seqs, max(1, free_bytes // 4 // seat)) if seat else config.max_num_seqs
    snapshots = 0
    if each and config.enable_prefix_caching:
        snapshots = max(_FEWEST_SNAPSHOTS, min(free_bytes // 8 // each, _SNAPSHOTS_A_SEAT * seats))
    return Slots(seats, snapshots, guessing), seats * seat + snapshots * each
