"""What a router remembers of one prompt, so that any replica can take it up where another left off."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from deployments.router.backend import Poisonous, Unavailable
from deployments.router.routing.replica_link import Break, ReplicaLink
from deployments.wire.messages import Milestones, Submit
from engine.errors import too_long
from engine.protocol import Output, ReplicaFingerprint, Request

_LOSSES_TO_QUARANTINE = 2


@dataclass
class Progress:
    """Of one choice, over all the replicas that it has run on."""

    request: Request
    index: int  # among its prompt's choices
    milestones: Milestones = field(default_factory=Milestones)
    tokens: list[int] = field(default_factory=list)
    cached_tokens: int | None = None  # as the first replica told it
    scores_told: int = 0  # logprobs of the prompt, which a resumed request computes again from the start
    scores_seen: int = 0
    drafts: int = 0
    drafted: int = 0
    draft_rows: int = 0
    accepted: int = 0


class InFlightRequest:
    def __init__(self, choices: Sequence[Request]) -> None:
        self.choices = [Progress(choice, index) for index, choice in enumerate(choices)]
        self.unfinished = {each.request.id: each for each in self.choices}  # by this attempt's ids
        self.public_id = choices[0].public_id or choices[0].id
        self.failovers = 0
        self._began = time.monotonic()
        self._attempt = 0
        self._losses = 0  # since the last token
        self._failover = False
        self._origin: ReplicaFingerprint | None = None  # of the replica that began the answer
        self._reproducible = True

    @property
    def resumed(self) -> bool:
        return self._attempt > 0

    @property
    def age(self) -> float:
        return time.monotonic() - self._began

    def fitting(self, links: Sequence[ReplicaLink]) -> Sequence[ReplicaLink]:
        """Those that go on with the same bits, or failing that with the same weights.

        Raises `Unavailable`, or `RequestError` if the request was checked before a replica with a shorter context came.
        """
        longest = max(link.max_model_len for link in links)
        known = max(len(each.request.prompt) + len(each.tokens) for each in self.unfinished.values())
        if known >= longest:
            raise too_long(longest, known + 1, f"the request has {known}, which leaves none for the answer", "prompt")
        wanted = max(len(each.request.prompt) + each.request.stopping.max_tokens for each in self.unfinished.values())
        links = [link for link in links if link.max_model_len >= min(wanted, longest)]
        if (origin := self._origin) is None:
            return links
        if same_weights := [link for link in links if link.fingerprint.weights == origin.weights]:
            return [link for link in same_weights if link.fingerprint == origin] or same_weights
        raise Unavailable("The replica that began this answer has gone, and the others have loaded different weights.")

    def submission(self) -> Submit:
        choices = (
            replace(
                progress.request,
                id=request_id,
                generated=tuple(progress.tokens),
                score_prompt=progress.request.score_prompt and not progress.tokens,
                quarantined=self._losses >= _LOSSES_TO_QUARANTINE,
            )
            for request_id, progress in self.unfinished.items()
        )
        milestones = tuple(each.milestones for each in self.unfinished.values()) if self.resumed else ()
        return Submit(tuple(choices), self._failover, self.age, milestones)

    def started(self, request_id: str) -> None:
        progress = self.unfinished[request_id]
        if progress.milestones.started is None:
            progress.milestones = Milestones(self.age)

    def record(self, output: Output, source: ReplicaFingerprint) -> Output:
        """Returns the output as a replica that had run the request from its start would have sent it."""
        progress = self.unfinished.pop(output.request_id) if output.finish else self.unfinished[output.request_id]
        if output.tokens:
            if not progress.tokens:
                progress.milestones = Milestones(progress.milestones.started, self.age)
            progress.tokens += output.tokens
            self._losses = 0
        progress.draft_rows += output.draft_rows
        if output.drafted_by:
            progress.drafts += 1
            progress.drafted += len(output.drafted_by)
            progress.accepted += output.accepted
        if output.tokens or output.prompt_logprobs:
            self._origin = self._origin or source
            self._reproducible &= source == self._origin
        if progress.cached_tokens is None:
            progress.cached_tokens = min(output.cached_tokens, len(progress.request.prompt) - 1)
        repeated = progress.scores_told - progress.scores_seen
        progress.scores_seen += len(output.prompt_logprobs)
        progress.scores_told = max(progress.scores_told, progress.scores_seen)
        if not self.resumed:
            return output
        return output._replace(
            request_id=progress.request.id,
            cached_tokens=progress.cached_tokens,
            prompt_logprobs=output.prompt_logprobs[repeated:],
            reproducible=self._reproducible,
        )

    def interrupted(self, reason: Break) -> None:
        """Raises `Poisonous`."""
        if reason is Break.LOST_ALONE:
            raise Poisonous("Replicas keep dying on this request, the last while it ran nothing else.")
        self._failover = reason is not Break.UNREAD
        self.failovers += self._failover
        self._losses += reason is Break.LOST
        self._attempt += 1
        # New ids, since outputs of the last attempt may still be on their way from the same replica.
        self.unfinished = {f"{each.request.id}/{self._attempt}": each for each in self.unfinished.values()}
        for progress in self.unfinished.values():
            progress.scores_seen = 0
