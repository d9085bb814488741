"""forerun's own step: the decoder and the sampler that a worker runs."""

from functools import partial
from typing import Any

import numpy as np

from benchmarks.gpu.workload import Case, Workload
from engine.config import Config
from engine.model.cache import KVCache
from engine.model.decoder import Decoder, Span
from engine.model.weights import load_weights
from forerun_kernels.protocol import Kernels
from forerun_kernels.sampling import NO_TOKEN, SampleRow, SampleRule


def time_steps(workload: Workload, kernels: Kernels[Any, Any]) -> list[float]:
    spec = workload.shape.spec
    config = Config(spec.source, load_format="dummy")

    def tables(case: Case) -> Any:
        return np.arange(case.sequences * -(-case.length // config.block_size)).reshape(case.sequences, -1)

    cache = KVCache(spec, kernels, max(tables(case).size for case in workload.cases), config.block_size)
    for layer in cache.layers:
        layer.keys.normal_()
        layer.values.normal_()
    longest = max(case.length for case in workload.cases)
    decoder = Decoder(spec, load_weights(spec, config, kernels), cache, kernels, longest)
    greedy, random = SampleRow(SampleRule(spec.vocab), 0), np.random.default_rng(0)

    def step(spans: list[Span]) -> None:
        if any(each.token == NO_TOKEN for each in kernels.sample(decoder.forward(spans), [greedy] * len(spans))):
            raise ArithmeticError("the logits are not finite")

    batches = (
        [Span(random.integers(spec.vocab, size=case.rows).tolist(), case.context, table, 1) for table in tables(case)]
        for case in workload.cases
    )
    return [workload.seconds(partial(step, spans)) for spans in batches]
