"""From timings to the figures that are reported."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np

from deployments.cli.bench.client import Timing
from deployments.cli.bench.traffic import Run


@dataclass(frozen=True)
class Percentiles:
    p10: float
    p50: float
    p90: float
    p99: float


@dataclass(frozen=True)
class Figures:
    requests: int
    errors: list[str]
    throughput: float
    first_token_seconds: Percentiles | None
    decoding_rate: Percentiles | None
    request_seconds: Percentiles | None
    cache_hits: float | None  # the share of prompt tokens, if the server tells


@dataclass(frozen=True)
class Acceptance:
    drafted: int
    accepted: int


@dataclass(frozen=True)
class Gain:
    """Speed-ups are medians over the requests that were answered both times."""

    compared: int
    identical: int
    decoding_speedup: float | None
    request_speedup: float | None
    by_proposer: dict[str, Acceptance]


@dataclass(frozen=True)
class Summary:
    workload: str
    served: Figures
    plain: Figures | None = None
    gain: Gain | None = None

    @property
    def errors(self) -> list[str]:
        return self.served.errors + (self.plain.errors if self.plain else [])

    @property
    def passed(self) -> bool:
        return not self.errors and (self.gain is None or self.gain.identical == self.gain.compared)


def summarize(workload: str, served: Run, plain: Run | None = None) -> Summary:
    if plain is None:
        return Summary(workload, _figures(served))
    return Summary(workload, _figures(served), _figures(plain), compare(served, plain))


def compare(served: Run, plain: Run) -> Gain:
    pairs = [
        pair
        for first, second in zip(served.episodes, plain.episodes, strict=True)
        for pair in zip(first.turns, second.turns, strict=False)
    ]
    return Gain(
        compared=len(pairs),
        identical=sum(on.same_answer(off) for on, off in pairs),
        decoding_speedup=_median_ratio((on.decoding_rate, off.decoding_rate) for on, off in pairs),
        request_speedup=_median_ratio((off.seconds, on.seconds) for on, off in pairs),
        by_proposer=_acceptance(served.timings),
    )


def _figures(run: Run) -> Figures:
    timings = run.timings
    return Figures(
        requests=len(timings),
        errors=run.errors,
        throughput=run.throughput,
        first_token_seconds=_percentiles(timing.first_token for timing in timings),
        decoding_rate=_percentiles(timing.decoding_rate for timing in timings),
        request_seconds=_percentiles(timing.seconds for timing in timings),
        cache_hits=_cache_hits(timings),
    )


def _cache_hits(timings: Sequence[Timing]) -> float | None:
    """Some servers leave the count out of a reply that had no hit."""
    cached = [timing.cached_tokens for timing in timings if timing.cached_tokens is not None]
    prompt_tokens = sum(timing.prompt_tokens for timing in timings)
    return sum(cached) / prompt_tokens if cached and prompt_tokens else None


def _percentiles(values: Iterable[float | None]) -> Percentiles | None:
    known = [value for value in values if value is not None]
    return Percentiles(*np.percentile(known, [10, 50, 90, 99]).tolist()) if known else None


def _median_ratio(pairs: Iterable[tuple[float | None, float | None]]) -> float | None:
    ratios = [above / below for above, below in pairs if above and below]
    return median(ratios) if ratios else None


def _acceptance(timings: Sequence[Timing]) -> dict[str, Acceptance]:
    drafted: Counter[str] = Counter()
    accepted: Counter[str] = Counter()
    for timing in timings:
        for proposer, counts in timing.by_proposer.items():
            drafted[proposer] += counts["drafted"]
            accepted[proposer] += counts["accepted"]
    return {proposer: Acceptance(count, accepted[proposer]) for proposer, count in drafted.most_common() if count}
