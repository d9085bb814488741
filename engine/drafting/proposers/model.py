"""Drafts from a smaller model that has the target's tokenizer.

The model samples with the target's rule and noise, so the two agree wherever their logits are close.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import attrgetter

import numpy as np
from torch import Tensor
from torch.nn.functional import pad

from engine.checkpoint.files import ModelFiles
from engine.config import Config
from engine.drafting.interface import Chain, Computed, Context, DraftModel, Guess, LoadedDraft, Path, Question, Reading
from engine.drafting.proposers.ranking import sample_guesses
from engine.drafting.proposers.slots import TreeSlots
from engine.errors import StartupError
from engine.model.cache import KVCache, Slots
from engine.model.decoder import Decoder, Span
from engine.model.inputs import NO_SLOT, Move, StateUse
from engine.model.shard import Shard, check_heads
from engine.model.weights import Weights, draft_bits, load_weights, megabytes
from engine.plan import DraftSpec, Plan
from engine.ranks.rank import Rank
from forerun_kernels.sampling import SampleRow

_UNSCORED = -1e4  # the logit of a token that a smaller head leaves out


@dataclass
class Progress:
    valid: int = 0  # committed tokens whose KV this model has
    tree: TreeSlots | None = None  # once it has read them all in this step
    filled: int = 0  # blocks that have been offered to other requests


class ModelProposer:
    """A draft model whose own KV cache uses the target's block ids, and is filled only when it is needed.

    A recurrent state cannot branch, so a model that has one reads a single path, whose siblings stay leaves.
    """

    reading = Reading.TREE

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._kernels = decoder.kernels
        self._max_len = decoder.max_model_len
        self._block_size = decoder.cache.block_size
        self._filled = np.zeros(decoder.cache.blocks, dtype=bool)  # whole blocks of committed tokens with draft KV
        self._slots = decoder.cache.slots if decoder.spec.recurrent else None
        self._progress: dict[str, Progress] = {}

    def backlog(self, context: Context) -> int | None:
        known = len(context.tokens)
        return None if known >= self._max_len else known - self._progress_of(context).valid

    def catch_up(self, context: Context, count: int) -> None:
        progress = self._progress_of(context)
        start, end = progress.valid, progress.valid + count
        state = self._slots and self._state_use(context, self._slots, start, end)
        self._decoder.forward([Span(context.tokens[start:end], start, context.blocks, 0, state)])
        self._confirm(context, progress, end)  # at once, for other requests with this prefix

    def unread(self, context: Context, path: Path) -> int | None:
        if tree := self._progress_of(context).tree:
            return tree.missing(path) or None  # a node that was read on the way to another has left no logits
        return self._new_tree(context).missing(path)

    def guess(self, questions: Sequence[Question]) -> list[Sequence[Guess]]:
        spans: list[Span] = []
        rows: list[int | None] = []  # of the logits, for each question
        for context, own in itertools.groupby(questions, attrgetter("context")):
            span, slots = self._read(context, [question.path for question in own])
            offset = sum(each.logits for each in spans) + span.logits - span.start - len(span.tokens)
            rows += [None if slot is None else offset + slot for slot in slots]
            spans += [span] if span.tokens else []
        found = [row for row in rows if row is not None]
        if not found:
            return [()] * len(questions)
        logits = self._decoder.forward(spans)
        if found != list(range(len(logits))):
            logits = logits[found]
        asked = [question.row for question, row in zip(questions, rows, strict=True) if row is not None]
        answers = iter(self._sample(logits, asked))
        return [() if row is None else next(answers) for row in rows]

    def chain(self, contexts: Sequence[Context]) -> Chain:
        logits = self._decoder.forward([self._read(context, [()])[0] for context in contexts])
        for level in itertools.count():
            drawn, spans = (yield self._widened(logits)), []
            for context in contexts[: len(drawn)]:
                slot = len(context.tokens) + level
                state = self._slots and self._state_use(context, self._slots, slot, slot + 1)
                spans.append(Span([0], slot, context.blocks, 1, state))
            logits = self._decoder.feed(spans, drawn)

    def chained(self, context: Context, path: Path) -> None:
        if tree := self._progress_of(context).tree:
            tree.add(path)

    def observe(self, computed: Sequence[Computed]) -> None:
        moves = []
        for context, *_ in computed:
            if (progress := self._progress.get(context.request.id)) and (tree := progress.tree):
                progress.tree, first = None, tree.root + 1
                slots = self._kept(tree, context.tokens[first : context.computed])
                if slots and slots[-1] >= first + len(slots):
                    moves.append(Move(context.blocks, first, slots))
                self._confirm(context, progress, first + len(slots))
        if moves:
            self._decoder.move(moves)

    def forget(self, context: Context) -> None:
        self._progress.pop(context.request.id, None)

    def blocks_reused(self, blocks: Sequence[int]) -> None:
        self._filled[list(blocks)] = False

    def _sample(self, logits: Tensor, rows: Sequence[SampleRow]) -> list[Sequence[Guess]]:
        spec, guessed = self._decoder.spec, sample_guesses(self._kernels, self._widened(logits), rows)
        if not spec.head_rows:
            return guessed
        return [[guess for guess in guesses if guess.token < spec.logits] for guesses in guessed]

    def _widened(self, logits: Tensor) -> Tensor:
        spec = self._decoder.spec
        return pad(logits, (0, spec.vocab - spec.logits), value=_UNSCORED) if spec.head_rows else logits

    def _progress_of(self, context: Context) -> Progress:
        progress = self._progress.setdefault(context.request.id, Progress())
        if not progress.tree:
            progress.valid = self._inherited(context, progress.valid)
        return progress

    def _inherited(self, context: Context, valid: int) -> int:
        """Skip the blocks that were filled for another request with the same prefix. They hold no recurrent state."""
        if self._slots:
            return valid if valid < len(context.tokens) else 0  # its state cannot go back to read the last token again
        block = valid // self._block_size
        while block < context.computed // self._block_size and self._filled[context.blocks[block]]:
            block += 1
        return min(max(valid, block * self._block_size), context.computed)

    def _kept(self, tree: TreeSlots, accepted: Sequence[int]) -> list[int]:
        """The slots whose KV goes on as that of committed tokens. A lasting state has read no guess."""
        return [] if self._slots else tree.along(accepted)

    def _confirm(self, context: Context, progress: Progress, valid: int) -> None:
        whole = min(valid, context.computed) // self._block_size
        self._filled[context.blocks[progress.filled : whole]] = True
        progress.valid, progress.filled = valid, whole

    def _new_tree(self, context: Context) -> TreeSlots:
        end = min(len(context.blocks) * self._block_size, self._max_len)
        return TreeSlots(len(context.tokens) - 1, end, branches=not self._slots)

    def _read(self, context: Context, paths: Sequence[Path]) -> tuple[Span, list[int | None]]:
        """The span that reads the backlog and the paths, and the slot of each path that it will give logits for."""
        progress = self._progress_of(context)
        backlog = context.tokens[progress.valid :]
        tree = progress.tree or self._new_tree(context)
        read = len(tree.tokens)
        start = progress.valid + read
        slots = [tree.slot(path) if tree.add(path) and tree.slot(path) >= start else None for path in paths]
        end = tree.root + 1 + len(tree.tokens)
        logits = end - min((slot for slot in slots if slot is not None), default=end)
        if not logits:
            return Span((), start, context.blocks, 0), slots
        state = self._slots and self._state_use(context, self._slots, start, end)
        progress.valid, progress.tree = len(context.tokens), tree
        return Span(backlog + tree.tokens[read:], start, context.blocks, logits, state, tree.span_parents()), slots

    def _state_use(self, context: Context, slots: Slots, start: int, end: int) -> StateUse:
        known, guessed, committed = slots.known(context.seat), slots.guessed(context.seat), len(context.tokens)
        if start >= committed:
            return StateUse(guessed, ((end, guessed),))
        return StateUse(known if start else NO_SLOT, ((min(end, committed), known), (end, guessed)))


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
        if rows := speculation.draft_vocab_size:
            if rows > model.vocab:
                raise StartupError(f"draft_vocab_size is {rows}, but {speculation.model} has {model.vocab} tokens.")
            model = replace(model, head_rows=rows if rows < model.vocab else None)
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
    share = draft.streamed_bytes / target.streamed_bytes
    return f"{megabytes(draft.nbytes)}; a draft token costs about {share:.0%} of a step"
