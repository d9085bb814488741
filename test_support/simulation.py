"""The real scheduler, worker and controller around models that only advance a clock."""

import random
from dataclasses import dataclass
from types import SimpleNamespace

from engine.config import SpeculativeConfig
from engine.drafting.interface import Guess, Reading
from engine.local import LocalEngine
from engine.protocol import Capacity, Request, Sampling, Stopping
from engine.worker.generation import Language
from engine.worker.speculation import Speculation
from engine.worker.worker import Worker
from forerun_kernels.host import HostPlatform
from forerun_kernels.sampling import Sampled

END, RIGHT, WRONG = 0, 1, 2  # the target says RIGHT until it ends
BLOCK = 8


@dataclass
class Machine:
    """A step takes a second for up to `free_rows` rows, and grows in proportion past that."""

    platform = HostPlatform()

    free_rows: float
    noise: float = 0.03
    now: float = 0.0
    ends_at: int | None = None  # a position
    attention: float = 0.0  # seconds for each row and token of context

    device = SimpleNamespace(type="cpu")

    def __post_init__(self):
        self.rng = random.Random(0)

    def seconds(self, rows):
        return max(1.0, rows / self.free_rows)

    def spend(self, rows, share=1.0):
        self.now += share * self.seconds(rows) * self.rng.lognormvariate(0, self.noise)

    def forward(self, spans):
        self.spend(sum(len(span.tokens) for span in spans))
        self.now += self.attention * sum(len(span.tokens) * span.start for span in spans)

    def move(self, moves):
        pass

    def sample(self, logits, rows):
        return [Sampled(END if row.position == self.ends_at else RIGHT, 1.0) for row in rows]


@dataclass
class ExpertMachine(Machine):
    """Each row touches a share of the experts, whose streaming is most of a step."""

    share: float = 0.25

    def seconds(self, rows):
        touched = (1 - (1 - self.share) ** rows) / self.share
        return max(0.3 + 0.7 * touched, rows / self.free_rows)


@dataclass
class Guessing:
    """A free proposer that is right at the given rate."""

    rate: float
    name = "lookup"

    def __post_init__(self):
        self.rng = random.Random(1)

    def begin(self, context):
        return self

    def end(self, context):
        pass

    def guess(self):
        return [Guess(RIGHT if self.rng.random() < self.rate else WRONG, None, 0.5)]


@dataclass
class Modelling:
    """A draft model that costs `share` of the target. Each guess is right at one of `rates`, and says which."""

    machine: Machine
    share: float
    rates: tuple
    reading: Reading = Reading.TREE
    rows_read: int = 0

    def __post_init__(self):
        self.rng, self.read, self.nodes = random.Random(2), {}, {}

    def backlog(self, context):
        return len(context.tokens) - self.read.get(context, 0)

    def catch_up(self, context, count):
        self.read[context] = self.read.get(context, 0) + count
        self._spend(count)

    def unread(self, context, path):
        if self.reading is Reading.BLOCK:
            return 0 if path else BLOCK
        return len(self._missing(context, path))

    def guess(self, questions):
        if self.reading is Reading.BLOCK and questions[0].path:
            return [self._guesses() if len(path) < BLOCK else [] for _, path, *_ in questions]
        rows, passes = 0, 1
        for context, path, *_ in questions:
            missing = self._missing(context, path)
            rows += self.backlog(context) + (BLOCK if self.reading is Reading.BLOCK else len(missing - {()}))
            passes = max(passes, len(missing)) if self.reading is Reading.LEVEL else 1
            self.read[context] = len(context.tokens)
            self.nodes.setdefault(context, set()).update(missing)
        for _ in range(passes):
            self._spend(rows / passes)
        return [self._guesses() for _ in questions]

    def observe(self, computed):
        for context, *_ in computed:
            nodes, read = self.nodes.pop(context, ()), self.read.get(context, 0)
            read += max((len(path) for path in nodes if WRONG not in path), default=0)
            self.read[context] = min(read, context.computed) if self.reading is Reading.TREE else context.computed

    def forget(self, context):
        self.read.pop(context, None)

    def blocks_reused(self, blocks):
        pass

    def _missing(self, context, path):
        return {path[:depth] for depth in range(len(path) + 1)} - self.nodes.get(context, set())

    def _guesses(self):
        rate = self.rng.choice(self.rates)
        return [Guess(RIGHT if self.rng.random() < rate else WRONG, rate, 0.5)]

    def _spend(self, rows):
        self.rows_read += rows
        self.machine.spend(rows, self.share)


class Simulation:
    def __init__(self, machine, proposers=(), model=None, ceiling=300, adaptive=True, tree_rows=None):
        self.machine = machine
        config = SpeculativeConfig(num_speculative_tokens=ceiling, adaptive=adaptive, tree_rows=tree_rows)
        free, experts = [(each.name, each) for each in proposers], isinstance(machine, ExpertMachine)
        self.speculation = Speculation(config, free, model, lambda: machine.now, experts)
        capacity = Capacity(4096, 16, 32768, 64, 2048, self.speculation.first_lookahead, prefix_caching=False)
        language = Language(SimpleNamespace(text_bytes=lambda *_: b""), 16, frozenset([END]), capacity.max_model_len)
        self.engine = LocalEngine(
            Worker(capacity, language, machine, machine, self.speculation, None, lambda: machine.now)
        )

    def seconds(self, tokens=200, streams=1, rounds=5, prompt=16):
        """Simulated time for `rounds` batches of requests. Their outputs are left in `outputs`."""
        started, self.outputs = self.machine.now, []
        for _ in range(rounds):
            requests = [Request(str(i), (0,) * prompt, Sampling(), Stopping(tokens)) for i in range(streams)]
            self.outputs += [output for each in self.engine.run(requests).values() for output in each]
        return self.machine.now - started
