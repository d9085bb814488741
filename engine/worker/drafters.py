"""Which sources of drafts a configuration turns on, and the start-up line that says so."""

import logging
from typing import NamedTuple

from engine.model import device
from engine.model.cache import KVCache
from engine.model.decoder import Decoder
from engine.model.weights import Weights, draft_bits, load_weights
from engine.plan import Plan
from engine.proposers.eagle import load_eagle
from engine.proposers.grammar import GrammarProposer
from engine.proposers.interface import DraftModel, Proposer
from engine.proposers.lookup import LookupProposer
from engine.proposers.model import ModelProposer, SelfProposer
from engine.proposers.prediction import PredictionProposer
from engine.ranks.rank import Rank
from engine.text.vocabulary import Vocabulary

logger = logging.getLogger("forerun")

_ROUNDING_OVERHEAD = 1.2  # scales and zero points


class DraftWeights(NamedTuple):
    weights: Weights | None
    summary: str


def free_proposers(plan: Plan, vocabulary: Vocabulary) -> list[Proposer]:
    """In the order in which they are credited with a token that they agree on."""
    config = plan.config.speculative_config
    if config.method == "none" or config.num_speculative_tokens == 0:
        return []
    proposers: list[Proposer] = [PredictionProposer(vocabulary, plan.max_model_len), GrammarProposer(vocabulary)]
    if config.method in ("auto", "ngram", "suffix"):
        proposers.append(LookupProposer(config.prompt_lookup_min, config.prompt_lookup_max, config.method != "ngram"))
    return proposers


def load_draft_weights(plan: Plan, rank: Rank, target: Weights, spare_bytes: int) -> DraftWeights:
    """This rank's shard of them, if it has one. An EAGLE-3 head is loaded with its decoder."""
    config = plan.config.speculative_config
    if config.method in ("none", "ngram", "suffix") or config.num_speculative_tokens == 0:
        return DraftWeights(None, f"no draft model, as the method is {config.method}")
    if plan.eagle:
        return DraftWeights(None, f"the EAGLE-3 head {config.model}")
    if not plan.draft:
        return _self_draft(plan, rank, target, draft_bits(config, auto=4), spare_bytes)
    if rank.shard.rank >= plan.draft_ranks:
        return DraftWeights(None, "the draft model runs on rank 0")
    bits = draft_bits(config)
    weights = load_weights(plan.draft, plan.config, rank.kernels, bits, _draft_rank(plan, rank).shard)
    stored = plan.draft.quantization
    form = f"{stored.method} int{stored.bits}" if stored else f"int{bits}" if bits else "unrounded"
    where = "" if rank.group is None else " on every rank" if plan.draft_ranks > 1 else " on rank 0"
    return DraftWeights(weights, f"the draft model {config.model}{where} ({form}, {_cost(weights, target)})")


def _self_draft(plan: Plan, rank: Rank, target: Weights, bits: int | None, spare_bytes: int) -> DraftWeights:
    asked = plan.config.speculative_config.method == "self"
    if not asked and plan.target.quantization:
        return DraftWeights(None, "no self draft, as the target is quantized already")
    if not asked and device.is_gpu(rank.kernels):
        return DraftWeights(
            None, "no self draft, as on a GPU its memory goes to the KV cache unless the method is self"
        )
    if bits is None or plan.target.quantization:
        return DraftWeights(target, "the target itself, as it is (a draft token costs a whole step)")
    needed = target.nbytes * bits / (32 if plan.target.dtype == "float32" else 16) * _ROUNDING_OVERHEAD
    needed, spare_bytes = max(rank.peers.exchange((needed, spare_bytes)), key=lambda each: each[0] - each[1])
    if not asked and needed > spare_bytes:
        sizes = f"it needs {megabytes(needed)} and {megabytes(max(0, spare_bytes))} are to spare"
        return DraftWeights(None, f"no self draft, as {sizes}")
    weights = target.quantized(rank.kernels, bits)
    return DraftWeights(weights, f"the self draft (int{bits}, {_cost(weights, target)})")


def taps(plan: Plan, rank: Rank) -> tuple[int, ...]:
    """The target's layers whose inputs a head on this rank reads."""
    drafts_here = rank.shard.rank == 0 and plan.config.speculative_config.num_speculative_tokens > 0
    return plan.eagle.taps if plan.eagle and drafts_here else ()


def start_model(plan: Plan, rank: Rank, draft: DraftWeights, target: Decoder) -> DraftModel | None:
    if taps(plan, rank):
        return load_eagle(plan, rank.kernels, target, target.cache.blocks, target.cache.block_size)
    return draft_model(plan, _draft_rank(plan, rank), draft.weights, target.cache) if draft.weights else None


def draft_model(plan: Plan, rank: Rank, weights: Weights, target_cache: KVCache) -> DraftModel:
    spec, kernels = plan.draft or plan.target, rank.kernels
    blocks, block_size = target_cache.blocks, target_cache.block_size
    limits = plan.max_model_len, plan.config.speculative_config.max_model_len, plan.draft and plan.draft.max_positions
    max_len = min(limit for limit in limits if limit)
    cache = KVCache(spec, kernels, blocks, block_size, rank.shard) if plan.draft else target_cache
    kind = ModelProposer if plan.draft else SelfProposer
    return kind(rank.decoder(spec, weights, cache, max_len), kernels, max_len, blocks, block_size)


def _draft_rank(plan: Plan, rank: Rank) -> Rank:
    """For a draft model that is not sharded, rank 0 stands alone."""
    return Rank(rank.kernels) if plan.draft and plan.draft_ranks == 1 else rank


def log_proposers(plan: Plan, proposers: list[Proposer], draft: DraftWeights) -> None:
    config = plan.config.speculative_config
    if not proposers:
        cause = "the method is none" if config.method == "none" else "num_speculative_tokens is 0"
        logger.info("Speculation is off, as %s.", cause)
        return
    names = ", ".join(proposer.name for proposer in proposers)
    length = "adaptive, up to" if config.adaptive else "always up to"
    logger.info("Drafts (%s %d tokens) come from %s; %s.", length, config.num_speculative_tokens, names, draft.summary)


def _cost(draft: Weights, target: Weights) -> str:
    return f"{megabytes(draft.nbytes)}; a draft token costs about {draft.nbytes / target.nbytes:.0%} of a step"


def megabytes(size: float) -> str:
    return f"{size / 1e6:,.0f} MB"
