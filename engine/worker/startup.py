"""From a plan to a worker that is ready for its first step, and to the ranks that follow it."""

import contextlib
import logging
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING, NoReturn

import torch

from engine.drafting.interface import Labelled
from engine.drafting.loading import free_proposers, log_proposers
from engine.errors import StartupError
from engine.plan import Plan
from engine.protocol import Capacity
from engine.ranks.fingerprint import replica_fingerprint
from engine.ranks.peers import Peers
from engine.ranks.rank import Rank
from engine.vocabulary import Vocabulary
from engine.worker import gpu_memory, self_test
from engine.worker.generation import Language
from engine.worker.loading import load
from engine.worker.speculation import Speculation
from engine.worker.worker import Worker
from forerun_kernels.protocol import KernelsUnavailable

if TYPE_CHECKING:
    from engine.grammar.matcher import Matcher

logger = logging.getLogger("forerun")


def start_worker(
    plan: Plan,
    threads: int | None = None,
    peers: Peers | None = None,
    grammars: bool = True,
    proposers: Sequence[Labelled] | None = None,
) -> Worker:
    """With several ranks this is rank 0, and each of its `peers` calls `start_follower`.

    Without `grammars` it needs none of their libraries, as on a machine that only checks the kernels.
    `proposers` are the plan's free ones, if they exist already.
    """
    with _started(plan, peers or Peers(), threads) as rank:
        vocabulary = Vocabulary.from_tokenizer(plan.tokenizer)
        loaded = load(plan, rank)
        plan = loaded.plan
        target, model = loaded.start(rank)
        fingerprint = replica_fingerprint(plan, rank)

    config = plan.config
    proposers = proposers or free_proposers(plan, vocabulary)
    log_proposers(plan, proposers, loaded.draft)
    wait = rank.kernels.platform.synchronize
    speculation = Speculation(config.speculative_config, proposers, model, time.perf_counter, plan.has_experts, wait)
    capacity = Capacity(
        blocks=loaded.blocks,
        block_size=config.block_size,
        max_model_len=plan.max_model_len,
        max_sequences=loaded.slots.seats,
        token_budget=loaded.token_budget,
        first_lookahead=speculation.first_lookahead,
        prefix_caching=config.enable_prefix_caching,
        fingerprint=fingerprint,
        snapshots=loaded.slots.snapshots if plan.target.recurrent else None,
    )
    vocab = min(len(vocabulary.token_bytes), plan.target.vocab)
    language = Language(vocabulary, vocab, frozenset(plan.eos_ids), plan.max_model_len)
    matchers = _matchers(vocabulary, plan.eos_ids) if grammars else _no_matcher
    return Worker(capacity, language, rank.kernels, target, speculation, matchers, time.perf_counter)


def start_follower(plan: Plan, peers: Peers, threads: int | None = None) -> Rank:
    """A rank other than 0, ready to `follow`."""
    with _started(plan, peers, threads) as rank:
        load(plan, rank).start(rank)
        replica_fingerprint(plan, rank)
    return rank


@contextlib.contextmanager
def _started(plan: Plan, peers: Peers, threads: int | None) -> Iterator[Rank]:
    """Whatever the device refuses, here or in the block, becomes a `StartupError`."""
    try:
        rank = Rank.start(plan, peers, threads)
        try:
            if rank.kernels.platform.needs_self_test:
                self_test.check_device(plan, rank)
            yield rank
        except torch.OutOfMemoryError as error:
            if profiler := rank.kernels.platform.memory_profiler:
                raise gpu_memory.exhausted(profiler.current_usage()) from error
            raise
    except KernelsUnavailable as error:
        raise StartupError(str(error)) from error


def _no_matcher(*_: object) -> NoReturn:
    raise RuntimeError("this worker was started without structured output")


def _matchers(vocabulary: Vocabulary, eos_ids: Collection[int]) -> Callable[..., "Matcher"]:
    from engine.grammar.matcher import Matchers

    return Matchers(vocabulary, eos_ids).new
