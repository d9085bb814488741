"""forerun's own step: the decoder and the sampler that a worker runs."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from benchmarks.gpu.workload import Case, Workload
from engine.config import Config
from engine.model.cache import KVCache
from engine.model.decoder import Decoder, Span
from engine.model.inputs import Move
from engine.model.weights import load_weights
from forerun_kernels.protocol import Kernels
from forerun_kernels.sampling import NO_TOKEN, SampleRow, SampleRule


def time_steps(workload: Workload, kernels: Kernels[Any, Any]) -> list[float]:
    decoder = _decoder(workload, workload.cases, kernels)
    return [workload.seconds(partial(_step, decoder, _spans(decoder, case, 1))) for case in workload.cases]


def time_drafts(workload: Workload, kernels: Kernels[Any, Any], branching: int) -> list[float]:
    """Each node has `branching` children, so that 1 gives a chain. The path to the last node is accepted."""
    decoder, times = _decoder(workload, workload.drafts, kernels), []
    for case in workload.drafts:
        parents = [case.context + node // branching for node in range(case.rows - 1)]
        path = [case.length - 1]
        while path[0] > case.context:
            path.insert(0, parents[path[0] - case.context - 1])
        spans = [span._replace(parents=parents) for span in _spans(decoder, case, case.rows)]
        moves = [Move(span.blocks, case.context, path) for span in spans]
        times.append(workload.seconds(partial(_step, decoder, spans, moves)))
    return times


def _decoder(workload: Workload, cases: Sequence[Case], kernels: Kernels[Any, Any]) -> Decoder:
    spec = workload.shape.spec
    config = Config(spec.source, load_format="dummy")
    cache = KVCache(spec, kernels, max(_tables(case, config.block_size).size for case in cases), config.block_size)
    for layer in cache.layers:
        layer.keys.normal_()
        layer.values.normal_()
    return Decoder(spec, load_weights(spec, config, kernels), cache, kernels, max(case.length for case in cases))


def _tables(case: Case, block_size: int) -> Any:
    return np.arange(case.sequences * -(-case.length // block_size)).reshape(case.sequences, -1)


def _spans(decoder: Decoder, case: Case, logits: int) -> list[Span]:
    tokens = np.random.default_rng(0).integers(decoder.spec.vocab, size=(case.sequences, case.rows)).tolist()
    tables = _tables(case, decoder.cache.block_size)
    return [Span(each, case.context, table, logits) for each, table in zip(tokens, tables, strict=True)]


def _step(decoder: Decoder, spans: Sequence[Span], moves: Sequence[Move] = ()) -> None:
    logits, greedy = decoder.forward(spans), SampleRow(SampleRule(decoder.spec.vocab), 0)
    decoder.move(moves)  # before the sampler, whose wait then covers it
    if any(each.token == NO_TOKEN for each in decoder.kernels.sample(logits, [greedy] * len(logits))):
        raise ArithmeticError("the logits are not finite")
