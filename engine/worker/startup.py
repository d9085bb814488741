"""From a plan to a worker that is ready for its first step, and to the ranks that follow it."""

import contextlib
import logging
import time
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, NamedTuple, NoReturn

import torch

from engine.drafting.interface import DraftModel, LoadedDraft
from engine.drafting.loading import free_proposers, load_draft, log_proposers
from engine.errors import StartupError
from engine.model.cache import KVCache, block_bytes, count_blocks
from engine.model.decoder import Decoder
from engine.model.weights import Weights, load_weights, megabytes
from engine.plan import Plan
from engine.protocol import Capacity, Grammar
from engine.ranks.fingerprint import replica_fingerprint
from engine.ranks.peers import Peers
from engine.ranks.rank import Rank
from engine.vocabulary import Vocabulary
from engine.worker import gpu_memory
from engine.worker.generation import Language
from engine.worker.speculation import Speculation
from engine.worker.worker import Worker
from forerun_kernels.protocol import KernelsUnavailable, MemoryProfiler

if TYPE_CHECKING:
    from engine.grammar.matcher import Matcher

logger = logging.getLogger("forerun")

_HEADROOM_BYTES = 1 << 30  # for activations, logits and the other processes


class _Loaded(NamedTuple):
    """A rank's weights, and the limits that the rest of the memory sets on all ranks."""

    weights: Weights
    draft: LoadedDraft
    blocks: int
    token_budget: int


def start_worker(plan: Plan, threads: int | None = None, peers: Peers | None = None, grammars: bool = True) -> Worker:
    """With several ranks this is rank 0, and each of its `peers` calls `start_follower`.

    Without `grammars` it needs none of their libraries, as on a machine that only checks the kernels.
    """
    with _started(plan, peers or Peers(), threads) as rank:
        vocabulary = Vocabulary.from_tokenizer(plan.tokenizer)
        loaded = _load(plan, rank)
        target, model = _models(plan, rank, loaded)
        fingerprint = replica_fingerprint(plan, rank)

    config = plan.config
    proposers = free_proposers(plan, vocabulary)
    log_proposers(plan, proposers, loaded.draft)
    speculation = Speculation(config.speculative_config, proposers, model, time.perf_counter)
    capacity = Capacity(
        blocks=loaded.blocks,
        block_size=config.block_size,
        max_model_len=plan.max_model_len,
        max_sequences=config.max_num_seqs,
        token_budget=loaded.token_budget,
        first_lookahead=speculation.first_lookahead,
        prefix_caching=config.enable_prefix_caching,
        fingerprint=fingerprint,
    )
    vocab = min(len(vocabulary.token_bytes), plan.target.vocab)
    language = Language(vocabulary, vocab, frozenset(plan.eos_ids), plan.max_model_len)
    matchers = _matchers(vocabulary, plan.eos_ids) if grammars else _no_matcher
    return Worker(capacity, language, rank.kernels, target, speculation, matchers, time.perf_counter)


def start_follower(plan: Plan, peers: Peers, threads: int | None = None) -> Rank:
    """A rank other than 0, ready to `follow`."""
    with _started(plan, peers, threads) as rank:
        _models(plan, rank, _load(plan, rank))
        replica_fingerprint(plan, rank)
    return rank


@contextlib.contextmanager
def _started(plan: Plan, peers: Peers, threads: int | None) -> Iterator[Rank]:
    """Whatever the device refuses, here or in the block, becomes a `StartupError`."""
    try:
        rank = Rank.start(plan, peers, threads)
    except KernelsUnavailable as error:
        raise StartupError(str(error)) from error
    try:
        yield rank
    except torch.OutOfMemoryError as error:
        if profiler := rank.kernels.platform.memory_profiler:
            raise gpu_memory.exhausted(profiler.current_usage()) from error
        raise


def _load(plan: Plan, rank: Rank) -> _Loaded:
    profiler = rank.kernels.platform.memory_profiler
    loaded = _fill_device(plan, rank, profiler) if profiler else _share_machine(plan, rank)
    blocks, sizes = zip(*rank.peers.exchange((loaded.blocks, loaded.weights.nbytes)), strict=True)
    tokens = min(blocks) * plan.config.block_size
    logger.info("Kernels: %s. The KV cache holds %s tokens.", rank.kernels.description, f"{tokens:,}")
    if rank.group:
        shares = ", ".join(map(megabytes, sizes))
        logger.info("%d ranks, joined by %s, hold %s of the target.", len(sizes), rank.group.link, shares)
    return loaded._replace(blocks=min(blocks))


def _models(plan: Plan, rank: Rank, loaded: _Loaded) -> tuple[Decoder, DraftModel | None]:
    cache = KVCache(plan.target, rank.kernels, loaded.blocks, plan.config.block_size, rank.shard)
    target = rank.decoder(plan.target, loaded.weights, cache, plan.max_model_len, loaded.draft.taps)
    return target, loaded.draft.start(rank, target) if loaded.draft.start else None


def _share_machine(plan: Plan, rank: Rank) -> _Loaded:
    def own_free_bytes() -> int:
        rank.peers.exchange(None)  # only once all have loaded does the machine's figure hold
        return rank.kernels.platform.free_bytes() // (rank.neighbours * plan.replicas_per_machine)

    weights = load_weights(plan.target, plan.config, rank.kernels, shard=rank.shard)
    # The KV cache comes first: the self draft is only worth memory that would otherwise lie idle.
    free = own_free_bytes()
    blocks = count_blocks(plan, free, rank.shard)
    spare = free - blocks * block_bytes(plan.target, plan.config.block_size, rank.shard) - _HEADROOM_BYTES
    draft = load_draft(plan, rank, weights, spare)
    speculation = plan.config.speculative_config
    if speculation.model or speculation.method != "auto":  # a draft that was asked for makes the cache give way
        blocks = count_blocks(plan, own_free_bytes(), rank.shard)
    return _Loaded(weights, draft, blocks, plan.config.max_num_batched_tokens)


def _fill_device(plan: Plan, rank: Rank, profiler: MemoryProfiler) -> _Loaded:
    available = rank.kernels.platform.free_bytes()
    weights = load_weights(plan.target, plan.config, rank.kernels, shard=rank.shard)
    loaded = _Loaded(weights, load_draft(plan, rank, weights, None), 1, gpu_memory.step_rows(plan))

    def rehearse() -> object:
        """Nothing is broadcast, since the plan alone says what each rank runs."""
        rank.peers.exchange(None)  # a collective cannot wait for a rank that still loads
        target, model = _models(plan, Rank(rank.kernels, rank.group), loaded)
        rank.peers.exchange(None)
        gpu_memory.run_largest_step(plan, rank.kernels, target)
        return target, model

    logger.info("Compiling the kernels and measuring the largest step.")
    if (rows := loaded.token_budget) < plan.config.max_num_batched_tokens:
        logger.info("A step has at most %d rows, below --max-num-batched-tokens, to bound its logits' memory.", rows)
    return loaded._replace(blocks=gpu_memory.fit_blocks(plan, profiler.measure(available, rehearse), rank.shard))


def _no_matcher(grammar: Grammar) -> NoReturn:
    raise RuntimeError("this worker was started without structured output")


def _matchers(vocabulary: Vocabulary, eos_ids: Collection[int]) -> Callable[[Grammar], "Matcher"]:
    from engine.grammar.matcher import Matchers

    return Matchers(vocabulary, eos_ids).new
