"""Drafts from a smaller model that has the target's tokenizer.

The model samples with the target's rule and noise, so the two agree wherever their logits are close.
"""

import math
from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from engine.checkpoint.files import ModelFiles
from engine.config import Config
from engine.drafting.interface import Context, DraftModel, Guess, LoadedDraft
from engine.errors import StartupError
from engine.model.cache import KVCache, Slots
from engine.model.decoder import Decoder, Span
from engine.model.inputs import NO_SLOT, StateUse
from engine.model.shard import Shard, check_heads
from engine.model.weights import Weights, draft_bits, load_weights, megabytes
from engine.plan import DraftSpec, Plan
from engine.ranks.rank import Rank
from forerun_kernels.protocol import Kernels
from forerun_kernels.sampling import NO_TOKEN

_MARGIN_GRADES = (0.25, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, 9.0)


@dataclass
class Progress:
    valid: int = 0  # committed tokens whose KV this model has
    ahead: list[int] = field(default_factory=list)  # what it has read past them in this step
    saved: int = 0  # the tokens, all known, that a recurrent model's lasting state has read


class ModelProposer:
    """A draft model whose own KV cache uses the target's block ids, and is filled only when it is needed."""

    recurrent = False

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._kernels = decoder.kernels
        self._max_len = decoder.max_model_len
        self._block_size = decoder.cache.block_size
        self._filled = np.zeros(decoder.cache.blocks, dtype=bool)  # whole blocks of committed tokens with draft KV
        self._slots = decoder.cache.slots if decoder.spec.recurrent else None
        self._progress: dict[str, Progress] = {}

    def backlog(self, context: Context) -> int | None:
        known = len(context.tokens) + len(context.draft)
        if known >= self._max_len:
            return None
        progress = self._progress_of(context)
        return known - progress.valid - len(progress.ahead)

    def catch_up(self, context: Context, count: int) -> None:
        self._decoder.forward([self._read(context, count, logits=0)])
        self._kernels.platform.synchronize()  # or this pass's time would be taken for the next one's
        self._confirm(context, self._progress_of(context))  # at once, for other requests with this prefix

    def guess(self, contexts: Sequence[Context]) -> list[Guess | None]:
        logits = self._decoder.forward([self._read(context, self._max_len, logits=1) for context in contexts])
        return choose(self._kernels, logits, contexts)

    def observe(self, contexts: Sequence[Context], spans: Sequence[Span]) -> None:
        pass

    def settle(self, context: Context) -> None:
        if (progress := self._progress.get(context.request.id)) and progress.ahead:
            self._confirm(context, progress)
            progress.ahead.clear()
            if self._slots:  # what was read as a guess is read again
                progress.valid = min(progress.valid, progress.saved)

    def forget(self, context: Context) -> None:
        self._progress.pop(context.request.id, None)

    def blocks_reused(self, blocks: Sequence[int]) -> None:
        self._filled[list(blocks)] = False

    def _progress_of(self, context: Context) -> Progress:
        progress = self._progress.setdefault(context.request.id, Progress())
        if not progress.ahead:
            progress.valid = self._inherited(context, progress.valid)
        return progress

    def _inherited(self, context: Context, valid: int) -> int:
        """Skip the blocks that were filled for another request with the same prefix. They hold no recurrent state."""
        if self._slots:
            return valid
        block = valid // self._block_size
        while block < context.computed // self._block_size and self._filled[context.blocks[block]]:
            block += 1
        return max(valid, block * self._block_size)

    def _confirm(self, context: Context, progress: Progress) -> None:
        """Keep what was read ahead as far as it equals the tokens that the target has computed."""
        start = progress.valid
        for token in progress.ahead:
            if progress.valid == context.computed or token != context.tokens[progress.valid]:
                break
            progress.valid += 1
        del progress.ahead[: progress.valid - start]
        self._filled[context.blocks[start // self._block_size : progress.valid // self._block_size]] = True

    def _read(self, context: Context, most: int, logits: int) -> Span:
        progress = self._progress_of(context)
        start = progress.valid + len(progress.ahead)
        tokens = (context.tokens[start : start + most] + context.draft[max(0, start - len(context.tokens)) :])[:most]
        state = self._slots and self._state_use(context, progress, self._slots, start + len(tokens))
        progress.ahead += tokens
        return Span(tokens, start, context.blocks, logits, state)

    def _state_use(self, context: Context, progress: Progress, slots: Slots, end: int) -> StateUse:
        known, guessed = slots.known(context.seat), slots.guessed(context.seat)
        source = guessed if progress.ahead else known if progress.valid else NO_SLOT
        if progress.valid + len(progress.ahead) >= len(context.tokens):
            return StateUse(source, ((end, guessed),))
        progress.saved = min(end, len(context.tokens))
        return StateUse(source, ((progress.saved, known), (end, guessed)))


class ModelLoader:
    noun = "a draft model"

    def claims(self, files: ModelFiles) -> bool:
        return True

    def read(self, plan: Plan, files: ModelFiles) -> DraftSpec:
        """--revision, --tokenizer, --quantization, --rope-scaling and --hf-overrides describe the target alone."""
        # These load transformers, which the worker has no use for.
        from engine.checkpoint.config_json import check_embedding, model_spec, read_settings
        from engine.text.tokenizer import load_tokenizer

        config, speculation = plan.config, plan.config.speculative_config
        model = model_spec(files, read_settings(files, {}), config.dtype, plan.draft_max_len)
        vocabulary = load_tokenizer(Config(files.source), files).get_vocab()
        if vocabulary != plan.tokenizer.backend_tokenizer.get_vocab():
            raise StartupError(
                f"The draft model {speculation.model} has another tokenizer than {config.model}, so it cannot draft."
            )
        check_embedding(model, vocabulary)
        everywhere = config.tensor_parallel_size if model.fewest_heads >= config.tensor_parallel_size else 1
        ranks = speculation.draft_tensor_parallel_size or everywhere
        check_heads(model, ranks)
        return DraftSpec("draft_model", ranks, model)

    def load(self, plan: Plan, draft: DraftSpec, rank: Rank, target: Weights, spare_bytes: int | None) -> LoadedDraft:
        assert draft.model
        config, stored = plan.config.speculative_config, draft.model.quantization
        bits = draft_bits(config)
        weights = load_weights(draft.model, plan.config, rank.kernels, bits, Shard(rank.shard.rank, draft.ranks))
        form = stored or (f"int{bits}" if bits else "unrounded")
        where = "" if rank.group is None else " on every rank" if draft.ranks > 1 else " on rank 0"
        summary = f"the draft model {config.model}{where} ({form}, {describe_cost(weights, target)})"
        return with_weights(plan, draft, weights, summary)


def with_weights(plan: Plan, draft: DraftSpec, weights: Weights, summary: str = "") -> LoadedDraft:
    def start(rank: Rank, target: Decoder) -> DraftModel:
        assert draft.model
        rank = rank if draft.ranks > 1 else Rank(rank.kernels)  # unsharded, rank 0 stands alone
        slots = Slots(target.cache.slots.seats, guessing=True)
        cache = KVCache(draft.model, rank.kernels, target.cache.blocks, target.cache.block_size, rank.shard, slots)
        max_len = min(plan.draft_max_len, target.max_model_len, draft.model.max_positions)
        return ModelProposer(rank.decoder(draft.model, weights, cache, max_len))

    return LoadedDraft(summary, start)


def describe_cost(draft: Weights, target: Weights) -> str:
    return f"{megabytes(draft.nbytes)}; a draft token costs about {draft.nbytes / target.nbytes:.0%} of a step"


def choose(kernels: Kernels[Any, Any], logits: Tensor, contexts: Sequence[Context]) -> list[Guess | None]:
    """From a draft model's logits [contexts, vocab], as the target would from its own."""
    return [
        None if token == NO_TOKEN else Guess(token, bisect(_MARGIN_GRADES, margin), _prior(margin))
        for token, margin, *_ in kernels.sample(logits, [context.sample_row() for context in contexts])
    ]


def _prior(margin: float) -> float:
    return 0.99 - 0.6 * math.exp(-margin / 2.5)
