"""From timings to the figures that are reported."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np

from deployments.cli.bench.client import Steps, Timing
from deployments.cli.bench.questions import MT_BENCH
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
class Drafting:
    """Ratios of sums over the requests. The last three are None where nothing was drafted."""

    tokens_a_step: float | None
    acceptance: float | None
    depth: float | None
    rows: float | None


@dataclass(frozen=True)
class Category:
    category: str
    requests: int
    decoding_rate: Percentiles | None
    drafting: Drafting | None
    gain: Gain | None


@dataclass(frozen=True)
class Summary:
    workload: str
    served: Figures
    plain: Figures | None = None
    gain: Gain | None = None
    drafting: Drafting | None = None  # if the server tells
    categories: tuple[Category, ...] = ()

    @property
    def errors(self) -> list[str]:
        return self.served.errors + (self.plain.errors if self.plain else [])

    @property
    def passed(self) -> bool:
        return not self.errors and (self.gain is None or self.gain.identical == self.gain.compared)


def summarize(workload: str, served: Run, plain: Run | None = None) -> Summary:
    return Summary(
        workload,
        served=_figures(served),
        plain=_figures(plain) if plain else None,
        gain=compare(served, plain) if plain else None,
        drafting=_drafting(served.timings),
        categories=_categories(served, plain),
    )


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


def _categories(served: Run, plain: Run | None) -> tuple[Category, ...]:
    """By name, but MT-Bench's come last, and then once more together."""
    names = {episode.category for episode in served.episodes if episode.category}
    groups = [(name, {name}) for name in (*sorted(names - MT_BENCH), *sorted(names & MT_BENCH))]
    if names & MT_BENCH and names - MT_BENCH:
        groups.append(("mt_bench", names & MT_BENCH))
    return tuple(_category(name, members, served, plain) for name, members in groups)


def _category(name: str, members: set[str], served: Run, plain: Run | None) -> Category:
    def part(run: Run) -> Run:
        return Run([episode for episode in run.episodes if episode.category in members])

    timings = part(served).timings
    return Category(
        category=name,
        requests=len(timings),
        decoding_rate=_percentiles(timing.decoding_rate for timing in timings),
        drafting=_drafting(timings),
        gain=compare(part(served), part(plain)) if plain else None,
    )


def _drafting(timings: Sequence[Timing]) -> Drafting | None:
    told = [timing.steps for timing in timings if timing.steps]
    if not told:
        return None
    total = Steps(*map(sum, zip(*told, strict=True)))
    return Drafting(
        tokens_a_step=_ratio(sum(timing.completion_tokens for timing in timings if timing.steps), total.num_steps),
        acceptance=_ratio(total.num_accepted_draft_tokens, total.num_draft_tokens),
        depth=_ratio(total.num_draft_tokens, total.num_spec_steps),
        rows=_ratio(total.num_draft_rows, total.num_spec_steps),
    )


def _ratio(part: int, whole: int) -> float | None:
    return part / whole if whole else None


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
