"""The real application around a worker that computes nothing."""

import time
from collections.abc import Mapping
from typing import Any

from ray import serve

from deployments.app import bind
from deployments.settings.preparation import prepare
from deployments.settings.reading import read_flags
from deployments.worker.actors import WorkerActor
from engine.plan import Plan
from engine.protocol import Capacity, Finish, Output, Phases, Request, Step, StepResult

TOKEN = 100


class FreeWorker:
    """Commits one token a step for each request. A request's `priority` is the milliseconds that its steps take."""

    def __init__(self, plan: Plan) -> None:
        config, length = plan.config, plan.max_model_len
        blocks = config.max_num_seqs * -(-length // config.block_size)
        self.capacity = Capacity(blocks, config.block_size, length, config.max_num_seqs, 2048, 0, True)
        self._requests: dict[str, Request] = {}
        self._generated: dict[str, int] = {}

    def execute(self, step: Step) -> StepResult:
        for request_id in step.departures:
            self._requests.pop(request_id, None)
        for request in step.arrivals:
            self._requests[request.id], self._generated[request.id] = request, len(request.generated)
        running = [(self._requests[each.request_id], each.limit) for each in step.grants if each[0] in self._requests]
        time.sleep(running[0][0].priority / 1000 if running else 0)
        outputs = tuple(self._advance(request, limit) for request, limit in running)
        return StepResult(step.number, outputs, len(outputs), Phases(wait=1))  # so `wait` counts the steps

    def _advance(self, request: Request, limit: int) -> Output:
        known = len(request.prompt) + self._generated[request.id]
        if limit < known:
            return Output(request.id, limit, 0)
        self._generated[request.id] += 1
        if self._generated[request.id] < request.stopping.max_tokens:
            return Output(request.id, known, 0, (TOKEN,))
        del self._requests[request.id]
        return Output(request.id, known, 0, (TOKEN,), finish=Finish("length"))


class FreeWorkerActor(WorkerActor):
    def _start(self, plan: Plan) -> FreeWorker:  # type: ignore[override]
        return FreeWorker(plan)


def build(arguments: Mapping[str, Any]) -> serve.Application:
    """The router listens on `port` too, as under `forerun serve`."""
    config, own_port = read_flags(arguments)
    return bind(prepare(config), own_port, FreeWorkerActor)
