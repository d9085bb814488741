"""A scheduler and a worker in one process, with two steps in flight as under Ray."""

from collections import deque
from collections.abc import Sequence

from engine.protocol import Output, Request, Step
from engine.scheduling.scheduler import Scheduler
from engine.worker.worker import Worker


class LocalEngine:
    def __init__(self, worker: Worker) -> None:
        self.scheduler = Scheduler(worker.capacity)
        self._worker = worker
        self._in_flight: deque[Step] = deque()

    def step(self) -> list[Output]:
        while (step := self.scheduler.plan()) is not None:
            self._in_flight.append(step)
        return self.scheduler.absorb(self._worker.execute(self._in_flight.popleft())) if self._in_flight else []

    def run(self, requests: Sequence[Request]) -> dict[str, list[Output]]:
        """Run until the scheduler is idle. Returns every output, by request."""
        outputs: dict[str, list[Output]] = {}
        for request in requests:
            self.scheduler.add([request])
        while not self.scheduler.idle:
            for output in self.step():
                outputs.setdefault(output.request_id, []).append(output)
        return outputs
