"""A replica's Prometheus metrics, under vLLM's names."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Metric
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import INF, floatToGoString

from deployments.wire.messages import Counts, Refusal
from engine.drafting.registry import LABELS
from engine.plan import Plan
from engine.protocol import Phases, ProposerName, StepResult
from engine.scheduling.scheduler import Events, Load

_TOKEN_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.5, 0.75, 1, 2.5, 5, 10, 40)
_REQUEST_SECONDS = (0.005, 0.02, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640, 1280, 2560)
_TOKENS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))
_DRAFT_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 256, 512)


class _Tally(Collector):
    """A counter in plain numbers. The library's takes two locks for each increase, and a step has hundreds."""

    def __init__(self, name: str, help: str, labels: Sequence[str]) -> None:
        self._name, self._help, self._labels = name, help, labels
        self.counts: defaultdict[object, int] = defaultdict(int)  # by the label's value, or a tuple of several

    def collect(self) -> Iterable[Metric]:
        family = CounterMetricFamily(self._name, self._help, labels=self._labels)
        for key, count in self.counts.items():
            family.add_metric([str(value) for value in (key if isinstance(key, tuple) else (key,))], count)
        return [family]


class _Histogram(Collector):
    """The library's takes one observation a call, and a step has one for every token."""

    def __init__(self, name: str, help: str, bounds: Sequence[float]) -> None:
        self._name, self._help, self._bounds = name, help, bounds
        self._labels = [floatToGoString(bound) for bound in (*bounds, INF)]
        self._counts = [0] * len(self._labels)
        self._sum = 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self._counts[bisect_left(self._bounds, value)] += times
        self._sum += value * times

    def collect(self) -> Iterable[Metric]:
        buckets = list(zip(self._labels, accumulate(self._counts), strict=True))
        return [HistogramMetricFamily(self._name, self._help, buckets=buckets, sum_value=self._sum)]


class Metrics:
    """The labels that are the same for every series are added only when collecting."""

    def __init__(self, plan: Plan, replica: str) -> None:
        self._config, self._prefix = plan.config, plan.config.metrics_prefix
        self._labels = {"model_name": plan.model_names[0], "replica": replica, "engine": "0"}
        self._registry = CollectorRegistry(auto_describe=True)
        counter, tally, gauge, histogram = self._counter, self._tally, self._gauge, self._histogram

        self._drafts = tally("spec_decode_num_drafts", "Drafts, by the proposer that began them.", "proposer")
        self._drafted = tally("spec_decode_num_draft_tokens", "Draft tokens, one for each level.", "proposer")
        self._accepted = tally("spec_decode_num_accepted_tokens", "Draft tokens that were committed.", "proposer")
        self._accepted_at = tally(
            "spec_decode_num_accepted_tokens_per_pos", "The same, by place in the draft.", "proposer", "position"
        )
        self._draft_rows = counter("spec_decode_num_draft_rows", "Draft nodes that were verified, siblings included.")
        self._tree_rows = histogram("spec_decode_tree_rows", "The nodes of one draft.", _DRAFT_SIZES)
        self._tree_depth = histogram("spec_decode_tree_depth", "The levels of one draft.", _DRAFT_SIZES)
        self._speedup = gauge("spec_decode_speedup", "The estimated speed against plain decoding.")
        self._step_seconds = counter("step_seconds", "The worker's time, by phase of a step.", "phase")
        self._step_rows = histogram("iteration_tokens_total", "The rows of a step.", _TOKENS)

        self._cache_queries = counter("prefix_cache_queries", "Prompt tokens looked up in the prefix cache.")
        self._cache_hits = counter("prefix_cache_hits", "Prompt tokens found in the prefix cache.")
        self._preemptions = counter("num_preemptions", "Times that a request gave up its blocks.")
        self._running = gauge("num_requests_running", "Requests that hold blocks.")
        self._waiting = gauge("num_requests_waiting", "Requests in the queue.")
        self._cache_usage = gauge("kv_cache_usage_perc", "The share of blocks that requests hold, from 0 to 1.")
        settings = "block_size", "num_gpu_blocks", "enable_prefix_caching"
        self._cache_config = gauge("cache_config_info", "The KV cache's settings, as labels.", *settings)

        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens, once for all the choices of a prompt.")
        self._generated = counter("generation_tokens", "Tokens generated.")
        self._steps = counter("generation_steps", "Steps that generated tokens, once for each request in them.")
        self._ended = counter("request_success", "Choices that ended, by reason.", "finished_reason")
        self._first_token = histogram("time_to_first_token_seconds", "From arrival to the first token.")
        self._between_tokens = histogram("inter_token_latency_seconds", "Between tokens.", _TOKEN_SECONDS)
        self._queue_time = histogram("request_queue_time_seconds", "From arrival to the first step.")
        self._latency = histogram("e2e_request_latency_seconds", "From arrival to the last token.")
        self._prefill_time = histogram("request_prefill_time_seconds", "From the first step to the first token.")
        self._decode_time = histogram("request_decode_time_seconds", "From the first token to the last.")
        self._inference_time = histogram("request_inference_time_seconds", "From the first step to the last token.")
        self._token_time = histogram(
            "request_time_per_output_token_seconds", "A request's mean time between tokens.", _TOKEN_SECONDS
        )
        self._prompt_length = histogram("request_prompt_tokens", "A request's prompt tokens.", _TOKENS)
        self._answer_length = histogram("request_generation_tokens", "A request's generated tokens.", _TOKENS)
        self._longest_choice = histogram("request_max_num_generation_tokens", "A prompt's longest choice.", _TOKENS)
        self._compile_time = histogram("grammar_compile_seconds", "Compiling one grammar.")

        self._failovers = counter("request_failovers", "Requests taken over from a replica that was lost.")
        self._refused = counter("requests_refused", "Requests that a router turned away, by reason.", "reason")

        gauge("replica_start_time_seconds", "When the replica became ready, in Unix time.").set_to_current_time()
        self._speedup.set(1)
        self._phases = [self._step_seconds.labels(phase) for phase in Phases._fields]
        # A series that starts at zero shows its first increase in a rate.
        for proposer in LABELS:
            for series in (self._drafts, self._drafted, self._accepted):
                series.counts[proposer] = 0
        for reason in ("stop", "length", "abort", "error"):
            self._ended.labels(reason)
        for reason in get_args(Refusal):
            self._refused.labels(reason)

    def step_ran(self, result: StepResult, events: Events) -> None:
        for phase, seconds in zip(self._phases, result.seconds, strict=True):
            phase.inc(max(seconds, 0))
        self._speedup.set(result.speedup)
        self._step_rows.observe(result.rows)
        self._cache_queries.inc(events.cache_queries)
        self._cache_hits.inc(events.cache_hits)
        self._preemptions.inc(events.preemptions)
        for seconds in events.queue_seconds:
            self._queue_time.observe(seconds)

    def drafts_verified(self, drafted_by: tuple[ProposerName, ...], accepted: int, times: int) -> None:
        self._drafts.counts[drafted_by[0]] += times
        self._tree_depth.observe(len(drafted_by), times)
        drafted, accepted_by, accepted_at = self._drafted.counts, self._accepted.counts, self._accepted_at.counts
        for proposer in set(drafted_by):
            drafted[proposer] += drafted_by.count(proposer) * times
        for position, proposer in enumerate(drafted_by[:accepted]):
            accepted_by[proposer] += times
            accepted_at[proposer, position] += times

    def rows_verified(self, drafts: Mapping[int, int]) -> None:
        """`drafts` tells how many of a step's drafts had each number of rows."""
        self._draft_rows.inc(sum(rows * times for rows, times in drafts.items()))
        for rows, times in drafts.items():
            self._tree_rows.observe(rows, times)

    def requests_advanced(self, count: int) -> None:
        self._steps.inc(count)

    def first_token(self, seconds: float, prompt_tokens: int) -> None:
        self._first_token.observe(seconds)
        self._prompt_tokens.inc(prompt_tokens)
        self._generated.inc()

    def later_tokens(self, count: int, seconds_each: float) -> None:
        self._generated.inc(count)
        self._between_tokens.observe(seconds_each, count)

    def request_ended(self, reason: str) -> None:
        self._ended.labels(reason).inc()

    def request_answered(self, prompt_tokens: int, tokens: int, queue: float, prefill: float, decode: float) -> None:
        """The three times are in seconds, and follow each other."""
        self._prompt_length.observe(prompt_tokens)
        self._answer_length.observe(tokens)
        self._latency.observe(queue + prefill + decode)
        self._inference_time.observe(prefill + decode)
        self._prefill_time.observe(prefill)
        self._decode_time.observe(decode)
        if tokens > 1:
            self._token_time.observe(decode / (tokens - 1))

    def prompt_answered(self, longest_choice: int) -> None:
        self._longest_choice.observe(longest_choice)

    def failed_over(self, requests: int) -> None:
        self._failovers.inc(requests)

    def add_router_counts(self, counts: Counts) -> None:
        for reason, count in counts.refusals.items():
            self._refused.labels(reason).inc(count)
        for seconds in counts.compile_seconds:
            self._compile_time.observe(seconds)

    def total(self, counter: str) -> float:
        """The sum of a counter's series. The name has no prefix."""
        name = f"{self._prefix}:{counter}"
        families = self._registry.restricted_registry([name]).collect()
        return sum(each.value for family in families for each in family.samples)

    def collect(self, load: Load) -> list[Metric]:
        self._running.set(load.running)
        self._waiting.set(load.waiting)
        self._cache_usage.set(load.used_blocks / load.total_blocks)
        self._cache_config.labels(self._config.block_size, load.total_blocks, self._config.enable_prefix_caching).set(1)
        families = list(self._registry.collect())
        for family in families:
            family.samples = [
                sample._replace(labels=self._labels | sample.labels)
                for sample in family.samples
                if not sample.name.endswith("_created")
            ]
        return families

    def _counter(self, name: str, help: str, *labels: str) -> Counter:
        return Counter(f"{self._prefix}:{name}", help, labels, registry=self._registry)

    def _tally(self, name: str, help: str, *labels: str) -> _Tally:
        tally = _Tally(f"{self._prefix}:{name}", help, labels)
        self._registry.register(tally)
        return tally

    def _gauge(self, name: str, help: str, *labels: str) -> Gauge:
        return Gauge(f"{self._prefix}:{name}", help, labels, registry=self._registry)

    def _histogram(self, name: str, help: str, bounds: Sequence[float] = _REQUEST_SECONDS) -> _Histogram:
        histogram = _Histogram(f"{self._prefix}:{name}", help, bounds)
        self._registry.register(histogram)
        return histogram
