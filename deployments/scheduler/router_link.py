"""A replica's end of its channel to one router."""

import time
from collections.abc import Mapping

from deployments.wire.channel import Channel
from deployments.wire.messages import Report
from engine.protocol import Output

_NEWS_SECONDS = 0.1  # how stale the load and the cache may look to a router that gets no tokens
_MOST_UNSENT_BYTES = 64 << 20


class RouterLink:
    """Gathers what a step has for the router."""

    def __init__(self, channel: Channel, prefix_hashes: Mapping[int, bool]) -> None:
        self.channel = channel
        self.request_ids: set[str] = set()
        self.outputs: list[Output] = []
        self.started: list[str] = []
        self.prefix_hashes = dict(prefix_hashes)
        self._quarantined: str | None = None
        self._reported_at = 0.0

    def report(self, held: int, quarantined: str | None, draining: bool, *, due: bool) -> None:
        """Unless it is `due`, this may wait for a later call."""
        now = time.monotonic()
        urgent = self.outputs or self.started or quarantined != self._quarantined
        if not (due or urgent or now - self._reported_at > _NEWS_SECONDS):
            return
        if self.channel.unsent_bytes > _MOST_UNSENT_BYTES:  # the router is frozen, and can resume if it wakes
            self.channel.close()
        others = held - len(self.request_ids)
        self.channel.send(Report(self.outputs, self.started, self.prefix_hashes, others, quarantined, draining))
        self.outputs, self.started, self.prefix_hashes = [], [], {}
        self._quarantined, self._reported_at = quarantined, now
