"""The work of a lookup step does not grow with the context. It is counted, so no busy machine can sway it."""

import random
import sys
from types import SimpleNamespace

import pytest

from engine.drafting.proposers.lookup import LookupProposer
from engine.protocol import Request, Sampling, Stopping

CEILING = 300
STEPS = 10


class Metered(list):
    """Tokens that count the lines that Python runs, and how many of them are read, in C too."""

    work = 0

    def trace(self, *_):
        self.work += 1
        return self.trace

    def __getitem__(self, index):
        found = super().__getitem__(index)
        self.work += len(found) if isinstance(index, slice) else 1
        return found

    def scan(self, *_):
        raise AssertionError("the whole context is read")

    __iter__ = __reversed__ = __contains__ = __add__ = __eq__ = index = count = copy = scan


def work_of_steps(prompt):
    """For each step, its work and the length of its draft. The target accepts half of each draft."""
    tokens = Metered(prompt)
    request = Request("r", tuple(prompt), Sampling(), Stopping(10**6))
    context = SimpleNamespace(request=request, tokens=tokens, draft=(), allows=lambda token: True)
    guesser, steps, tracer = LookupProposer(10, 50, remember_answers=True).begin(context), [], sys.gettrace()
    for _ in range(STEPS):
        tokens.work, context.draft = 0, ()
        sys.settrace(tokens.trace)
        try:
            while len(context.draft) < CEILING and (guesses := guesser.guess()):
                context.draft += (guesses[0].token,)
        finally:
            sys.settrace(tracer)
        steps.append((tokens.work, len(context.draft)))
        tokens.extend(context.draft[: CEILING // 2] or [prompt[-1]])
    return steps


def distinct(length):
    return random.Random(0).choices(range(50_000), k=length)


PROMPTS = {
    "nothing to copy": distinct,
    "a passage to copy": lambda length: distinct(length) + distinct(50),
    "one repeated token": lambda length: [7] * length,
    "short matches everywhere": lambda length: random.Random(0).choices(range(2), k=length),
}


@pytest.fixture(scope="module", params=PROMPTS)
def runs(request):
    return request.param, *(work_of_steps(PROMPTS[request.param](length)) for length in (10_000, 50_000))


def test_a_step_costs_no_more_at_50000_tokens_than_at_10000(runs):
    name, short, long = runs
    assert short[-1][1] == long[-1][1] == (0 if name == "nothing to copy" else CEILING)
    assert long[-1][0] <= 1.2 * short[-1][0]


def test_nor_does_the_dearest_step_while_the_prompt_is_indexed(runs):
    _, short, long = runs
    assert max(long)[0] <= 1.2 * max(short)[0]
