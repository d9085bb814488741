"""Drafts from Gemma 4's assistant. It has no KV of its own, and reads the target's.

Every node of a draft stands at the last position that the target has computed, and sees no other node. All that it
knows of its ancestors is in its parent's state.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from engine.checkpoint.layers import Attention
from engine.drafting.interface import Chain, Computed, Context, Guess, Path, Question, Reading
from engine.drafting.proposers.mtp.assistant_files import Assistant
from engine.drafting.proposers.passes import RESULTS, STATES, Passes, final_states
from engine.drafting.proposers.ranking import sample_guesses
from engine.model.decoder import Decoder, Span
from engine.model.layers import context as layers

ABSENT = -1e4
"""The logit of a token outside the chosen clusters. It is finite, since a grammar may allow no other."""

_GATHERED_ROWS = 8  # at a time, since the vectors of one row's chosen tokens take megabytes


@dataclass
class _Reading:
    """One request's, from a pass of the target to the next."""

    root_state: Tensor
    known: int  # tokens, when that state was made
    outputs: dict[Path, Tensor] = field(default_factory=dict)  # the children's state, and then what gives logits


class AssistantProposer:
    reading = Reading.LEVEL

    def __init__(self, assistant: Assistant, target: Decoder, max_len: int) -> None:
        spec, wide = assistant.spec, target.spec.hidden
        self._assistant, self._target, self._max_len, self._wide = assistant, target, max_len, wide
        mixers = cast(list[Attention], spec.mixers)
        caches = [target.cache.layers[mixer.kv_layer or 0] for mixer in mixers]
        workspace = layers.Workspace(target.kernels, caches, None, spec.rms_eps, max_len)
        for rope in filter(None, (mixer.rope for mixer in mixers)):  # now, so that no step waits for a table
            workspace.cos_sin(rope)
        self._passes = Passes(self._stages, workspace, target.cache, (wide, spec.hidden, wide + spec.hidden))
        # Weak, since a request's last pass is observed after it has left.
        self._readings: WeakKeyDictionary[Context, _Reading] = WeakKeyDictionary()

    def backlog(self, context: Context) -> int | None:
        reading = self._readings.get(context)
        if reading is None or not reading.known == len(context.tokens) < self._max_len:
            return None
        return 0 if reading.outputs else 1

    def catch_up(self, context: Context, count: int) -> None:
        pass  # its backlog is never more than the last token

    def unread(self, context: Context, path: Path) -> int | None:
        if self.backlog(context) is None:
            return None
        return len(self._unread(context, path))

    def guess(self, questions: Sequence[Question]) -> list[Sequence[Guess]]:
        while level := {(c, nodes[0]): None for c, path, *_ in questions if (nodes := self._unread(c, path))}:
            self._advance(list(level))
        outputs = torch.stack([self._readings[context].outputs[path] for context, path, *_ in questions])
        logits = self._logits(outputs[:, self._wide :])
        return sample_guesses(self._target.kernels, logits, [question.row for question in questions])

    def chain(self, contexts: Sequence[Context]) -> Chain:
        spans = [Span(each.tokens[-1:], len(each.tokens) - 2, each.blocks, 0) for each in contexts]
        outputs = self._passes.run(spans, torch.stack([self._readings[context].root_state for context in contexts]))
        while True:
            drawn = yield self._logits(outputs[:, self._wide :])
            outputs = self._passes.run(spans[: len(drawn)], outputs[: len(drawn), : self._wide], drawn)

    def chained(self, context: Context, path: Path) -> None:
        pass

    def observe(self, computed: Sequence[Computed]) -> None:
        target = self._target
        for each in computed:
            self.forget(each.context)
        if computed := [each for each in computed if each.rows]:
            last = [each.rows[-1] for each in computed]
            states = final_states(target.kernels, target.tapped, last, target.weights.norm, target.spec.rms_eps)
            for (context, start, rows), state in zip(computed, states, strict=True):
                self._readings[context] = _Reading(state, start + len(rows) + 1)

    def forget(self, context: Context) -> None:
        self._readings.pop(context, None)

    def blocks_reused(self, blocks: Sequence[int]) -> None:
        pass

    def _unread(self, context: Context, path: Path) -> list[Path]:
        outputs = self._readings[context].outputs
        return [path[:depth] for depth in range(len(path) + 1) if path[:depth] not in outputs]

    def _advance(self, level: Sequence[tuple[Context, Path]]) -> None:
        spans, states = [], []
        for context, node in level:
            reading = self._readings[context]
            spans.append(Span([node[-1] if node else context.tokens[-1]], reading.known - 2, context.blocks, 0))
            states.append(reading.outputs[node[:-1]][: self._wide] if node else reading.root_state)
        for (context, node), output in zip(level, self._passes.run(spans, torch.stack(states)), strict=True):
            self._readings[context].outputs[node] = output

    def _stages(self, context: layers.Context) -> Iterator[layers.Stage]:
        assistant, kernels, wide = self._assistant, context.kernels, self._wide
        embedded, joined = context.buffer("embedded token", wide), context.buffer("joined", 2 * wide)
        results = context.buffer(RESULTS, wide + assistant.spec.hidden)
        for call in (
            partial(kernels.embed, self._target.weights.embedding, context.batch.tokens, embedded),
            partial(kernels.scale, embedded, self._target.spec.embedding_scale, joined[:, :wide]),
            partial(kernels.scale, context.buffer(STATES, wide), 1.0, joined[:, wide:]),
            partial(kernels.linear, joined, assistant.join, context.stream),
        ):
            yield layers.Stage(call)
        for index, layer in enumerate(assistant.weights.layers):
            context = context._replace(layer=index)
            yield from layer.mixer.stages(context, context.stream)
            yield from layer.row_stages(context)
        yield layers.Stage(partial(context.norm, context.stream, assistant.weights.norm, results[:, wide:]))
        yield layers.Stage(partial(kernels.linear, results[:, wide:], assistant.widen, results[:, :wide]))

    def _logits(self, normed: Tensor) -> Tensor:
        """[rows, vocab], from [rows, the assistant's width]."""
        kernels, head, clusters = self._target.kernels, self._assistant.weights.head, self._assistant.clusters
        rows, width = normed.shape
        if clusters is None:
            kernels.linear(normed, head, logits := normed.new_empty(rows, head.outputs))
            return logits
        kernels.linear(normed, clusters.centroids, scores := normed.new_empty(rows, len(clusters.tokens)))
        tokens = clusters.tokens[scores.topk(clusters.top_k).indices].flatten(1)
        chosen = normed.new_empty(tokens.shape)
        for ids, states, out in zip(*(each.split(_GATHERED_ROWS) for each in (tokens, normed, chosen)), strict=True):
            kernels.embed(head, ids.flatten(), vectors := normed.new_empty(ids.numel(), width))
            out.copy_((vectors.view(len(ids), -1, width) @ states[:, :, None])[:, :, 0])
        return normed.new_full((rows, head.outputs), ABSENT).scatter_(1, tokens.long(), chosen)
