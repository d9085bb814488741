"""Follows each request from arrival to end, for the metrics and the log."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from deployments.scheduler.metrics import Metrics
from engine.config import Config
from engine.protocol import Output, Request
from engine.scheduling.scheduler import Load

logger = logging.getLogger("forerun")

_SUMMED = (
    "generation_tokens_total",
    "spec_decode_num_drafts_total",
    "spec_decode_num_draft_tokens_total",
    "spec_decode_num_accepted_tokens_total",
    "prefix_cache_queries_total",
    "prefix_cache_hits_total",
)


@dataclass
class _Progress:
    prompt: tuple[int, ...]
    first_choice: bool  # as in a reply's usage, the choices of a prompt count it once
    arrived_at: float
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

    def arrived(self, choices: Sequence[Request], age: float = 0.0) -> None:
        for index, choice in enumerate(choices):
            now = self._clock()
            self._requests[choice.id] = _Progress(choice.prompt, index == 0, now - age, now, len(choice.generated))

    def moved(self, request_id: str) -> None:
        """It will resume, here or elsewhere."""
        del self._requests[request_id]

    def advanced(self, outputs: Sequence[Output]) -> None:
        """Of one step. Most streams fare alike in it, so what is equal is counted first and recorded once."""
        now = self._clock()
        bursts: list[tuple[int, float]] = []  # later tokens, and the time of the token before them
        for output in outputs:
            if count := len(output.tokens):
                request = self._requests[output.request_id]
                if request.tokens:
                    bursts.append((count, request.last_token_at))
                else:
                    prompt_tokens = len(request.prompt) if request.first_choice else 0
                    self._metrics.first_token(now - request.arrived_at, prompt_tokens)
                    self._metrics.later_tokens(count - 1, 0.0)
                request.tokens += count
                request.last_token_at = now
            if output.finish:
                self.ended(output.request_id, output.finish.reason)
        for (count, before), times in Counter(bursts).items():
            self._metrics.later_tokens(count * times, (now - before) / count)  # a burst's tokens share its time
        drafts = Counter((output.drafted_by, output.accepted) for output in outputs if output.drafted_by)
        for (drafted_by, accepted), times in drafts.items():
            self._metrics.drafts_verified(drafted_by, accepted, times)

    def ended(self, request_id: str, reason: str) -> None:
        request = self._requests.pop(request_id)
        seconds = self._clock() - request.arrived_at
        self._metrics.request_ended(reason, seconds)
        if not self._config.disable_log_requests:
            shown = list(request.prompt[: self._config.max_log_len])
            logger.info(
                f"{request_id} ended ({reason}): {len(request.prompt)} prompt tokens, {request.tokens} generated, "
                f"{seconds:.2f} s" + (f", prompt begins {shown}" if shown else "")
            )

    async def log_summaries(self, load: Callable[[], Load]) -> None:
        while True:
            await asyncio.sleep(10)
            if line := self.summary(load()):
                logger.info(line)

    def summary(self, load: Load) -> str | None:
        """The traffic since the last summary, or None if there was none."""
        totals, now = [self._metrics.total(name) for name in _SUMMED], self._clock()
        tokens, drafts, drafted, accepted, queries, hits = (a - b for a, b in zip(totals, self._totals, strict=True))
        seconds = now - self._summarized_at
        self._totals, self._summarized_at = totals, now
        if not (tokens or queries or self._requests):
            return None
        return (
            f"{tokens / seconds:.1f} tokens/s, acceptance {_ratio(accepted, drafted, '.0%')}, "
            f"draft length {_ratio(drafted, drafts, '.1f')}, prefix cache hits {_ratio(hits, queries, '.0%')}, "
            f"{load.running} running, {load.waiting} waiting, KV cache {load.used_blocks / load.total_blocks:.0%} used"
        )


def _ratio(part: float, whole: float, style: str) -> str:
    return format(part / whole, style) if whole else "n/a"
