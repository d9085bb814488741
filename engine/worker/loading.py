"""Loads a rank's weights, and shares out the memory that is left among the caches."""

import logging
from dataclasses import replace
from typing import NamedTuple

from engine.drafting.interface import DraftModel, LoadedDraft
from engine.drafting.loading import load_draft
from engine.drafting.proposers.chains import without_waits
from engine.model.cache import (
    KVCache,
    Slots,
    asked_blocks,
    block_bytes,
    count_blocks,
    count_slots,
    shared_block_bytes,
    within,
)
from engine.model.decoder import Decoder
from engine.model.rounding.target import load_target
from engine.model.weights import Weights, megabytes
from engine.plan import Plan
from engine.ranks.rank import Rank
from engine.worker import gpu_memory, self_test
from forerun_kernels.protocol import MemoryProfiler

logger = logging.getLogger("forerun")

_HEADROOM_BYTES = 1 << 30  # for activations, logits and the other processes


class Loaded(NamedTuple):
    plan: Plan  # with the context that fits
    weights: Weights
    draft: LoadedDraft
    blocks: int
    slots: Slots
    token_budget: int

    def start(self, rank: Rank) -> tuple[Decoder, DraftModel | None]:
        plan = self.plan
        cache = KVCache(plan.target, rank.kernels, self.blocks, plan.config.block_size, rank.shard, self.slots)
        target = rank.decoder(plan.target, self.weights, cache, plan.max_model_len, self.draft.taps)
        return target, without_waits(self.draft.start(rank, target), rank.kernels) if self.draft.start else None


def load(plan: Plan, rank: Rank) -> Loaded:
    """All ranks take the lowest of their limits."""
    config, profiler = plan.config, rank.kernels.platform.memory_profiler
    own = _fill_device(plan, rank, profiler) if profiler else _share_machine(plan, rank)
    limits = own.plan.max_model_len, own.blocks, own.slots.seats, own.slots.snapshots
    *all_limits, sizes = zip(*rank.peers.exchange((*limits, own.weights.nbytes)), strict=True)
    length, blocks, seats, snapshots = map(min, all_limits)
    tokens = blocks * config.block_size
    logger.info("Kernels: %s. The KV cache holds %s tokens.", rank.kernels.description, f"{tokens:,}")
    if rank.group:
        shares = ", ".join(map(megabytes, sizes))
        logger.info("%d ranks, joined by %s, hold %s of the target.", len(sizes), rank.group.link, shares)
    if config.max_model_len is None and length < (whole := plan.target.max_positions):
        logger.warning("Contexts are limited to %s tokens: the model's %s do not fit.", f"{length:,}", f"{whole:,}")
    if seats < config.max_num_seqs:
        logger.warning("At most %d requests run at once, below --max-num-seqs, as no more recurrent states fit.", seats)
    slots = own.slots._replace(seats=seats, snapshots=snapshots)
    return own._replace(plan=replace(plan, max_model_len=length), blocks=blocks, slots=slots)


def _share_machine(plan: Plan, rank: Rank) -> Loaded:
    config, shard = plan.config, rank.shard

    def fit(guessing: bool) -> tuple[Plan, int, Slots, int]:
        """The last is the memory that the target's caches leave."""
        rank.peers.exchange(None)  # only once all have loaded does the machine's figure hold
        free = rank.kernels.platform.free_bytes() // (rank.neighbours * plan.replicas_per_machine)
        slots, states = count_slots(plan, free, guessing, shard)
        free -= states
        fitting = (free - min(_HEADROOM_BYTES, free // 2)) // shared_block_bytes(plan, shard)
        fitted = plan if asked_blocks(plan, shard) else within(plan, fitting)
        blocks = count_blocks(fitted, free, shard)
        return fitted, blocks, slots, free - blocks * block_bytes(plan.target, config.block_size, shard)

    weights = load_target(plan, rank.kernels, rank.group, rank.peers.exchange)
    # The KV cache comes first: the self draft is only worth memory that would otherwise lie idle.
    fitted, blocks, slots, left = fit(_drafts_on_target_cache(plan))
    draft = load_draft(plan, rank, weights, left - _HEADROOM_BYTES)
    if (plan.draft and plan.draft.model) or config.speculative_config.method != "auto":  # for these it gives way
        fitted, blocks, slots, _ = fit(slots.guessing)
    return Loaded(fitted, weights, draft, blocks, slots, config.max_num_batched_tokens)


def _fill_device(plan: Plan, rank: Rank, profiler: MemoryProfiler) -> Loaded:
    available = rank.kernels.platform.free_bytes()
    weights = load_target(plan, rank.kernels, rank.group, rank.peers.exchange)
    draft = load_draft(plan, rank, weights, None)
    guessing = draft.start is not None and _drafts_on_target_cache(plan)
    few_blocks = -(-self_test.PROMPT_TOKENS // plan.config.block_size)
    loaded = Loaded(plan, weights, draft, few_blocks, Slots(guessing=guessing), gpu_memory.step_rows(plan))

    def rehearse() -> object:
        """Nothing is broadcast, since the plan alone says what each rank runs."""
        rank.peers.exchange(None)  # a collective cannot wait for a rank that still loads
        target, model = loaded.start(Rank(rank.kernels, rank.group))
        rank.peers.exchange(None)
        self_test.check_passes(target)
        gpu_memory.run_largest_step(plan, rank.kernels, target)
        if model and draft.taps:  # a head makes its logits on demand, where a draft model has captured its passes
            gpu_memory.run_largest_guess(plan, model)
        return target, model

    logger.info("Compiling the kernels, testing the model's passes and measuring the largest step.")
    if (rows := loaded.token_budget) < plan.config.max_num_batched_tokens:
        logger.info("A step has at most %d rows, below --max-num-batched-tokens, to bound its logits' memory.", rows)
    usage = profiler.measure(available, rehearse)
    slots, states = count_slots(plan, gpu_memory.allowed_bytes(plan, usage) - usage.taken, guessing, rank.shard)
    blocks = gpu_memory.fit_blocks(plan, usage._replace(taken=usage.taken + states), rank.shard)
    return loaded._replace(plan=within(plan, blocks), blocks=blocks, slots=slots)


def _drafts_on_target_cache(plan: Plan) -> bool:
    return plan.draft is not None and plan.draft.model is None
