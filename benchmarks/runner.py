"""Engines in the benchmark's own process, which take turns step by step."""

import gc
import secrets
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from benchmarks.rows import Lane
from deployments.cli.bench.workloads import WARM_UP, Episode
from deployments.settings.command_line import parse
from deployments.settings.reading import read_flags
from engine.drafting.interface import Labelled
from engine.drafting.loading import free_proposers
from engine.local import LocalEngine
from engine.protocol import Output, Request
from engine.resolve import resolve
from engine.vocabulary import Vocabulary
from engine.worker.startup import start_worker
from test_support.api import ScriptedBackend, serve

_LEAST_TURN_SECONDS = 0.1  # or quick steps would always find the other engine's data in the processor's caches


@dataclass
class Tally:
    """What an engine has done with one wave."""

    answers: dict[str, list[int]] = field(default_factory=dict)
    seconds: float = 0.0
    decoding_seconds: float = 0.0  # since the first token
    steps: int = 0  # that gave a request tokens after its first
    drafted: int = 0
    rows: int = 0
    accepted: int = 0

    @property
    def decoded(self) -> int:
        return sum(len(answer) - 1 for answer in self.answers.values())

    def add(self, outputs: Sequence[Output], seconds: float) -> None:
        self.seconds += seconds
        self.decoding_seconds += seconds * any(self.answers.values())
        for output in outputs:
            if output.finish and output.finish.reason == "error":
                raise RuntimeError(f"a request failed: {output.finish.error}")
            self.steps += bool(output.tokens and self.answers[output.request_id])
            self.answers[output.request_id] += output.tokens
            self.drafted += len(output.drafted_by)
            self.rows += output.draft_rows
            self.accepted += output.accepted


class Runner:
    """One lane's engine. Without a `salt`, each request has a new one and learns nothing from the others."""

    def __init__(self, lane: Lane, salt: str = "", proposers: Sequence[Labelled] | None = None) -> None:
        self._lane = lane
        self._salt = salt
        config, _ = read_flags(parse(lane.server.serve_arguments))
        self._plan = plan = resolve(config)
        self.proposers = proposers or free_proposers(plan, Vocabulary.from_tokenizer(plan.tokenizer))
        self._engine = LocalEngine(start_worker(plan, proposers=self.proposers))
        self.tally = Tally()

    @property
    def busy(self) -> bool:
        return not self._engine.scheduler.idle

    def begin(self, requests: Sequence[Request]) -> None:
        self.tally = Tally({request.id: [] for request in requests})
        for request in requests:
            self._engine.scheduler.add([request])

    def take_turn(self) -> None:
        until = self.tally.seconds + _LEAST_TURN_SECONDS
        while self.busy and self.tally.seconds < until:
            began = time.perf_counter()
            outputs = self._engine.step()
            self.tally.add(outputs, time.perf_counter() - began)

    def requests(self, waves: Sequence[Sequence[Episode]]) -> list[list[Request]]:
        """As the router would make them."""
        backend, made = ScriptedBackend(), []
        with serve(self._plan, backend) as served:
            for wave in waves:
                first = len(backend.requests)
                for episode in self._lane.adapt(wave):
                    send = served.chat if "messages" in episode.body else served.complete
                    send(**episode.body, cache_salt=self._salt or secrets.token_hex(16)).raise_for_status()
                made.append(list(backend.requests)[first:])
        return made


def take_turns(runners: Sequence[Runner]) -> None:
    while busy := [runner for runner in runners if runner.busy]:
        min(busy, key=lambda runner: runner.tally.seconds).take_turn()


def run_waves(runners: Sequence[Runner], waves: Sequence[Sequence[Episode]]) -> Iterator[list[Tally]]:
    """Yields each runner's tally of each wave. A short request warms them up first."""
    requests = [runner.requests([[WARM_UP], *waves]) for runner in runners]
    gc.collect()
    gc.freeze()  # as the worker's process does
    try:
        for number in range(1 + len(waves)):
            for runner, own in zip(runners, requests, strict=True):
                runner.begin(own[number])
            take_turns(runners if number % 2 else runners[::-1])
            if number:
                yield [runner.tally for runner in runners]
    finally:
        gc.unfreeze()
