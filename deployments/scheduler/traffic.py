"""Follows each request from arrival to end, for the metrics and the log."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from deployments.scheduler.metrics import Metrics
from deployments.wire.messages import Milestones
from engine.config import Config
from engine.protocol import Output, Request
from engine.scheduling.scheduler import Load

logger = logging.getLogger("forerun")

_SUMMARY_SECONDS = 10
_SUMMED = (
    "generation_tokens_total",
    "spec_decode_num_drafts_total",
    "spec_decode_num_draft_tokens_total",
    "spec_decode_num_draft_rows_total",
    "spec_decode_num_accepted_tokens_total",
    "prefix_cache_queries_total",
    "prefix_cache_hits_total",
)


@dataclass(slots=True)
class _Choices:
    """Of one prompt."""

    unanswered: int
    most_tokens: int = 0


@dataclass(slots=True)
class _Progress:
    request: Request
    choices: _Choices
    first_choice: bool  # as in a reply's usage, the choices of a prompt count it once
    arrived_at: float
    milestones: Milestones
    last_token_at: float
    tokens: int


class Traffic:
    def __init__(self, config: Config, metrics: Metrics, clock: Callable[[], float] = time.monotonic) -> None:
        self._config = config
        self._metrics = metrics
        self._clock = clock
        self._requests: dict[str, _Progress] = {}
        self._totals = [0.0] * len(_SUMMED)
        self._summarized_at = clock()

    def arrived(self, choices: Sequence[Request], age: float = 0.0, milestones: Sequence[Milestones] = ()) -> None:
        now, together = self._clock(), _Choices(len(choices))
        for index, choice in enumerate(choices):
            passed = milestones[index] if milestones else Milestones()
            progress = _Progress(choice, together, index == 0, now - age, passed, now, len(choice.generated))
            self._requests[choice.id] = progress

    def started(self, request_id: str) -> None:
        progress = self._requests[request_id]
        if progress.milestones.started is None:
            progress.milestones = Milestones(self._clock() - progress.arrived_at)

    def moved(self, request_id: str) -> None:
        """It will resume, here or elsewhere."""
        del self._requests[request_id]

    def advanced(self, outputs: Sequence[Output]) -> None:
        """Of one step. Most streams fare alike in it, so what is equal is counted first and recorded once."""
        now, requests = self._clock(), self._requests
        bursts: list[tuple[int, float]] = []  # later tokens, and the time of the token before them
        for output in outputs:
            if count := len(output.tokens):
                progress = requests[output.request_id]
                if progress.tokens:
                    bursts.append((count, progress.last_token_at))
                else:
                    self._first_tokens(progress, count, now - progress.arrived_at)
                progress.tokens += count
                progress.last_token_at = now
            if output.finish:
                self.ended(output.request_id, output.finish.reason)
        self._metrics.requests_advanced(len(bursts))
        for (count, before), times in Counter(bursts).items():
            self._metrics.later_tokens(count * times, (now - before) / count)  # a burst's tokens share its time
        drafts = Counter([(output.drafted_by, output.accepted) for output in outputs if output.drafted_by])
        for (drafted_by, accepted), times in drafts.items():
            self._metrics.drafts_verified(drafted_by, accepted, times)
        if rows := [output.draft_rows for output in outputs if output.draft_rows]:
            self._metrics.rows_verified(Counter(rows))

    def ended(self, request_id: str, reason: str) -> None:
        progress = self._requests.pop(request_id)
        request, seconds = progress.request, self._clock() - progress.arrived_at
        self._metrics.request_ended(reason)
        if reason in ("stop", "length"):
            self._answered(progress, seconds)
        if not self._config.disable_log_requests:
            shown = list(request.prompt[: self._config.max_log_len])
            logger.info(
                f"{request.public_id or request.id} ended ({reason}): {len(request.prompt)} prompt tokens, "
                f"{progress.tokens} generated, {seconds:.2f} s" + (f", prompt begins {shown}" if shown else "")
            )

    async def log_summaries(self, load: Callable[[], Load]) -> None:
        while not self._config.disable_log_stats:
            await asyncio.sleep(_SUMMARY_SECONDS)
            if line := self.summary(load()):
                logger.info(line)

    def summary(self, load: Load) -> str | None:
        """The traffic since the last summary, or None if there was none."""
        totals, now = [self._metrics.total(name) for name in _SUMMED], self._clock()
        gains = (total - before for total, before in zip(totals, self._totals, strict=True))
        tokens, drafts, drafted, rows, accepted, queries, hits = gains
        seconds = now - self._summarized_at
        self._totals, self._summarized_at = totals, now
        if not (tokens or queries or self._requests):
            return None
        return (
            f"{tokens / seconds:.1f} tokens/s, acceptance {_ratio(accepted, drafted, '.0%')}, "
            f"draft length {_ratio(drafted, drafts, '.1f')}, draft rows {_ratio(rows, drafts, '.1f')}, "
            f"prefix cache hits {_ratio(hits, queries, '.0%')}, "
            f"{load.running} running, {load.waiting} waiting, KV cache {load.used_blocks / load.total_blocks:.0%} used"
        )

    def _first_tokens(self, progress: _Progress, count: int, seconds: float) -> None:
        progress.milestones = Milestones(progress.milestones.started, seconds)
        self._metrics.first_token(seconds, len(progress.request.prompt) if progress.first_choice else 0)
        self._metrics.later_tokens(count - 1, 0.0)
        self._metrics.requests_advanced(1)

    def _answered(self, progress: _Progress, seconds: float) -> None:
        started, first_token = (seconds if each is None else each for each in progress.milestones)
        times = started, first_token - started, seconds - first_token
        self._metrics.request_answered(len(progress.request.prompt), progress.tokens, *times)
        choices = progress.choices
        choices.unanswered -= 1
        choices.most_tokens = max(choices.most_tokens, progress.tokens)
        if not choices.unanswered:
            self._metrics.prompt_answered(choices.most_tokens)


def _ratio(part: float, whole: float, style: str) -> str:
    return format(part / whole, style) if whole else "n/a"
