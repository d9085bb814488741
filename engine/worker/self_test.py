"""What a device must show at start-up, since no answer from it could be trusted otherwise."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from engine.checkpoint.layers import Attention
from engine.errors import StartupError
from engine.model.decoder import Decoder, Span
from engine.model.shard import Group
from engine.plan import Plan
from engine.ranks.rank import Rank
from forerun_kernels.protocol import Kernels
from forerun_kernels.reference import ReferenceKernels
from forerun_kernels.self_check import CheckFailed, check_kernels
from forerun_kernels.self_check.cases import Case, Cases

PROMPT_TOKENS = 161
_SHORTER = 1, 3, 33, 129  # rows; a graph of its own size, and padded ones that take each of a product's tiles


def check_device(plan: Plan, rank: Rank) -> None:
    """On every rank, before the weights load."""
    with _reported(rank.kernels):
        check_kernels(rank.kernels, ReferenceKernels(), _cases(plan))
        if rank.group:
            rank.peers.exchange(None)  # a collective cannot wait for a rank that still compiles
            _check_sum(rank.kernels, rank.group)


def check_passes(target: Decoder) -> None:
    """On every rank, while the cache is empty: a prompt's first rows must not depend on how many follow them.

    The longest pass is filled up past the captured sizes, so this also compares graphs with launches.
    """
    length, size = min(PROMPT_TOKENS, target.max_model_len), target.cache.block_size
    tokens, blocks = [(7 * at + 5) % target.spec.vocab for at in range(length)], list(range(-(-length // size)))
    filling = [Span([0], 0, [target.cache.blocks], 0)] * target.captured_rows
    logits = target.forward([Span(tokens, 0, blocks, length), *filling])
    whole = logits.clone()
    logits.fill_(torch.nan)  # or a graph that writes nothing would pass
    with _reported(target.kernels):
        for rows in (each for each in _SHORTER if each < length):
            logits = target.forward([Span(tokens[:rows], 0, blocks, rows)])
            if not torch.equal(logits.view(torch.int32), whole[:rows].view(torch.int32)):
                raise CheckFailed(
                    f"the model gives a row other bits in a pass of {rows} than in a long one, so drafts could "
                    "change answers. If --enforce-eager cures this, the cause is in the CUDA graphs"
                )


def _cases(plan: Plan) -> Iterator[Case]:
    """Only of kernels that the target uses, since each has to be compiled."""
    spec, cases = plan.target, Cases()
    dtype = getattr(torch, spec.dtype)
    yield from cases.product(dtype)
    if spec.quantization or plan.target_bits:
        yield from cases.quantized_products()
    if spec.has_experts:
        yield from cases.experts(dtype)
    if spec.recurrent:
        yield from cases.recurrence()
    shapes = ((each.head_dim, each.heads // each.kv_heads) for each in spec.mixers if isinstance(each, Attention))
    for head_dim, heads in dict.fromkeys(shapes):
        yield from cases.attention(getattr(torch, spec.cache_dtype), head_dim, heads)
    yield from cases.rowwise(dtype)
    yield from cases.sampler()


def _check_sum(kernels: Kernels[Any, Any], group: Group) -> None:
    shares = torch.randn(group.shard.size, 3, 1000, generator=torch.Generator().manual_seed(0))
    own, total = shares[group.shard.rank].to(kernels.device), torch.zeros(3, 1000, device=kernels.device)
    group.add_up(own, total)
    if not torch.equal(total.cpu(), sum(shares, torch.zeros(3, 1000))):
        raise CheckFailed(f"a sum across {group.shard.size} ranks is wrong. NCCL_P2P_DISABLE=1 may cure this")


@contextlib.contextmanager
def _reported(kernels: Kernels[Any, Any]) -> Iterator[None]:
    try:
        yield
    except CheckFailed as error:
        raise StartupError(
            f"The self-test of the kernels {kernels.description} failed: {error}. "
            "`python -m benchmarks.gpu` tells more, and --kernels cpu serves without them."
        ) from error
