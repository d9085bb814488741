"""All the replicas that a router can reach, as one backend."""

import asyncio
import logging
from collections import Counter, deque
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import TYPE_CHECKING
from weakref import WeakSet

from deployments.router.admission import Admission
from deployments.router.backend import Unavailable
from deployments.router.routing.choice import choose
from deployments.router.routing.in_flight import InFlightRequest
from deployments.router.routing.replica_link import Break, Mailbox, ReplicaLink
from deployments.router.routing.scrapes import render
from deployments.wire.channel import Address, Channel, listen
from deployments.wire.messages import HEARTBEAT_SECONDS, Counts, Refusal
from engine.config import Config
from engine.protocol import Output, Request
from engine.scheduling.prefixes import prefix_hashes

if TYPE_CHECKING:
    from deployments.router.routing.spans import Spans

logger = logging.getLogger("forerun")

REPLACEMENT_SECONDS = 600.0  # a large model takes minutes to load
_SCRAPE_SECONDS = 3.0
_LAST_RESORT_BEATS = 15  # enough for a request that had arrived to be tokenized and its grammar compiled


class Fleet:
    """Implements `deployments.router.backend.Backend`. Replicas call in at the address that `open` returns."""

    def __init__(self, config: Config, kill: Callable[[str], None]) -> None:
        self.admission = Admission(self._capacity)
        self.max_model_len: int | None = None
        self.routers_changing = False  # a redeployment has yet to replace them all
        self._config = config
        self._kill = kill
        self._links: list[ReplicaLink] = []
        self._mailboxes: WeakSet[Mailbox] = WeakSet()  # of the prompts that are being read
        self._stirred = asyncio.Event()  # a replica may have become usable
        self._refusals: Counter[Refusal] = Counter()
        self._compile_seconds: deque[float] = deque(maxlen=10_000)
        self._spans = _open_spans(config)

    async def open(self, host: str) -> Address:
        self._server, address = await listen(host, self._follow)
        self._watcher = asyncio.create_task(self._watch())
        return address

    @property
    def serving(self) -> list[ReplicaLink]:
        return [link for link in self._links if not (link.silent or link.draining)]

    @property
    def running_out(self) -> bool:
        """Whether every replica that is left drains."""
        return bool(self._links) and all(link.draining for link in self._links)

    async def generate(self, choices: Sequence[Request]) -> AsyncGenerator[Output, None]:
        request, mailbox, failure = InFlightRequest(choices), None, None
        try:
            while True:
                links = request.fitting(await self._usable(request.resumed))
                submit = request.submission()
                hashes = self._prefix_hashes(submit.choices[0]) if len(links) > 1 else {}
                link = choose(links, hashes, self._config)
                with link.running(submit, hashes.keys(), request.started) as mailbox:
                    self._mailboxes.add(mailbox)
                    while isinstance(arrival := await mailbox.get(), Output):
                        progress = request.unfinished[arrival.request_id]
                        output = request.record(arrival, link.fingerprint)
                        if output.finish and self._spans:
                            self._spans.add(request, progress, output.finish.reason)
                        yield output
                        if not request.unfinished:
                            return
                if arrival is not Break.UNREAD:
                    self._log(request, "lost its replica")
                request.interrupted(arrival)
        except Exception as error:
            failure = type(error).__name__
            raise
        finally:
            self._cut_short(request, failure, on_a_replica=mailbox is not None and not mailbox.interrupted)

    async def send_spans(self) -> None:
        """Those that wait for their batch would otherwise end with the process. No more are sent afterwards."""
        if self._spans:
            await self._spans.close()

    async def healthy(self) -> bool:
        return bool(self.serving) and not self.admission.closed

    async def metrics(self) -> bytes:
        self._hand_over_counts()
        answers = [link.scrape() for link in self._links if not link.silent]
        if answers:
            await asyncio.wait(answers, timeout=_SCRAPE_SECONDS)
        return render(answer.result() for answer in answers if answer.done())

    def grammar_compiled(self, seconds: float) -> None:
        self._compile_seconds.append(seconds)

    def refused(self, reason: Refusal) -> None:
        self._refusals[reason] += 1

    def _cut_short(self, request: InFlightRequest, failure: str | None, on_a_replica: bool) -> None:
        reason = "error" if failure else "abort"
        if request.unfinished and not on_a_replica:  # or that replica logs it
            self._log(request, f"ended ({reason}) while no replica held it")
        if self._spans:
            for progress in request.unfinished.values():
                self._spans.add(request, progress, reason, failure)

    def _log(self, request: InFlightRequest, fate: str) -> None:
        if not self._config.disable_log_requests:
            logger.info("%s %s.", request.public_id, fate)

    def _capacity(self) -> int:
        """The requests that this router may hold. With no replica they wait for one, as if in its queue."""
        each, serving = self._config.max_num_seqs + self._config.max_waiting_requests, self.serving
        return sum(each - link.others for link in serving) if serving else each

    def _prefix_hashes(self, request: Request) -> dict[int, float]:
        if not self._config.enable_prefix_caching:
            return {}
        return prefix_hashes(request.prompt + request.generated, self._config.block_size, request.cache_salt)

    async def _usable(self, resumed: bool) -> list[ReplicaLink]:
        try:
            async with asyncio.timeout(REPLACEMENT_SECONDS):
                while not (links := self.serving or self._last_resorts(resumed)):
                    await self._stirred.wait()
        except TimeoutError:
            raise Unavailable(f"No replica has come up within {REPLACEMENT_SECONDS:g} seconds.") from None
        return links

    def _last_resorts(self, resumed: bool = False) -> list[ReplicaLink]:
        """After a redeployment to another model, only an old replica can serve what the old routers still accept."""
        links = [] if self.serving else self._links
        return [link for link in links if not link.silent and (resumed or link.draining_beats < _LAST_RESORT_BEATS)]

    async def _follow(self, channel: Channel) -> None:
        link = ReplicaLink(channel, await channel.receive())
        _log_difference(link, self.serving)
        self._links.append(link)
        self.max_model_len = min(each.max_model_len for each in self.serving)
        self._stir()
        try:
            await link.read()
        finally:
            self._links.remove(link)
            _move_requests(link, "is lost")

    async def _watch(self) -> None:
        """Counts beats and not seconds, so that a stall of the router itself is blamed on no replica."""
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            more_may_come = self.routers_changing or any(mailbox.interrupted for mailbox in self._mailboxes)
            for link in self._links:
                link.quiet_beats += 1
                link.draining_beats = 0 if more_may_come else link.draining_beats + link.draining
                self._tend(link)
            self.max_model_len = min((link.max_model_len for link in self.serving), default=self.max_model_len)
            self._hand_over_counts()
            self._stir()

    def _tend(self, link: ReplicaLink) -> None:
        if link.silent and link.quiet_beats * HEARTBEAT_SECONDS > self._config.step_timeout:
            logger.error("A replica has been silent for --step-timeout. Serve will replace it.")
            self._kill(link.name)  # Serve would first wait for it to drain
            link.channel.close()
        elif link.silent and self.serving:
            _move_requests(link, "is silent")
        elif link.draining and not link.own and link not in self._last_resorts():
            link.channel.close()

    def _hand_over_counts(self) -> None:
        if (self._refusals or self._compile_seconds) and (serving := self.serving):
            serving[0].channel.send(Counts(self._refusals, self._compile_seconds))
            self._refusals.clear()
            self._compile_seconds.clear()

    def _stir(self) -> None:
        self._stirred.set()
        self._stirred.clear()


def _open_spans(config: Config) -> "Spans | None":
    if not config.otlp_traces_endpoint:
        return None
    from deployments.router.routing.spans import Spans  # few servers need OpenTelemetry's time and memory

    return Spans(config.otlp_traces_endpoint, (*config.served_model_name, config.model)[0])


def _log_difference(new: ReplicaLink, others: Sequence[ReplicaLink]) -> None:
    own = new.fingerprint
    if any(other.fingerprint.weights != own.weights for other in others):
        logger.warning("A new replica has loaded other weights than the rest. No answer will move between them.")
    elif differing := {other.fingerprint.arithmetic for other in others} - {own.arithmetic}:
        new_kind, old_kind = ", ".join(own.arithmetic), ", ".join(min(differing))
        logger.warning(
            "A new replica (%s) rounds unlike another (%s), so their answers may differ.", new_kind, old_kind
        )


def _move_requests(link: ReplicaLink, fate: str) -> None:
    if link.own:
        logger.warning("A replica %s. Its %d requests will resume on another.", fate, link.own)
        link.give_up()
