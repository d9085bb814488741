"""Guessing for requests that never draft costs a batch little, even beside one that always does."""

from dataclasses import dataclass
from itertools import count
from types import SimpleNamespace

import pytest

from engine.drafting.interface import Guess
from engine.protocol import Request, Sampling, Stopping
from test_support.engine import accepted, drafted
from test_support.simulation import RIGHT, Guessing, Machine, Modelling, Simulation

STREAMS, PROMPT = 32, 16


@dataclass
class Costly:
    """Has no guess for any request but the first, before the position `wakes_at`. For all, it takes 16% of a step."""

    machine: Machine
    wakes_at: int = 1 << 30
    name = "lookup"

    def begin(self, context):
        def guess():
            self.machine.now += 0.005
            knows = context.request.id == "0" or len(context.tokens) >= self.wakes_at
            return [Guess(RIGHT, None, 0.9)] if knows else []

        return SimpleNamespace(guess=guess)

    def end(self, context):
        pass


def simulation(wakes_at=1 << 30, **options):
    machine = Machine(4 * STREAMS, noise=0.0)
    return Simulation(machine, [Costly(machine, wakes_at)], ceiling=1, **options)


def test_one_request_that_drafts_does_not_keep_the_others_guessing():
    plain = Simulation(Machine(4 * STREAMS, noise=0.0)).seconds(400, STREAMS, rounds=1)
    guessing = simulation()
    assert guessing.seconds(400, STREAMS, rounds=1) < 1.025 * plain
    assert accepted(guessing.outputs) > 150


def test_a_paused_request_drafts_again_soon_after_its_guesses_turn_good():
    waking = simulation(wakes_at=PROMPT + 60)
    waking.seconds(400, STREAMS, rounds=1)
    for stream in range(1, STREAMS):
        outputs = [output for output in waking.outputs if output.request_id == str(stream)]
        assert 60 <= next(step for step, output in enumerate(outputs) if output.accepted) < 80


def test_drafts_of_a_fixed_size_never_pause():
    fixed = simulation(wakes_at=PROMPT + 60, adaptive=False)
    fixed.seconds(100, STREAMS, rounds=1)
    assert drafted([output for output in fixed.outputs if output.request_id == "1"]) == 20


def test_a_draft_model_still_catches_up_on_a_paused_request():
    def first_drafts(proposers):
        machine = Machine(4 * STREAMS, noise=0.0)
        each = Simulation(machine, proposers(machine), Modelling(machine, 0.02, (0.9,)), ceiling=2)
        each.seconds(200, 8, rounds=1, prompt=400)
        own = [output for output in each.outputs if output.request_id == "7" and output.tokens]
        return next(step for step, output in enumerate(own) if output.drafted_by)

    assert first_drafts(lambda machine: [Costly(machine)]) <= first_drafts(lambda _: []) + 2


@dataclass
class Dear(Guessing):
    """As on a GPU, where one request's guess takes about as long as its share of the step."""

    machine: Machine = None

    def guess(self):
        self.machine.now += 1 / 64
        return super().guess()


def seconds_on_a_quick_machine(rate=None, model_rate=None):
    machine = Machine(512)
    model = model_rate and Modelling(machine, 0.05, (model_rate,))
    return Simulation(machine, [] if rate is None else [Dear(rate, machine)], model).seconds(600, 64, rounds=1)


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.8])
def test_drafts_that_repay_their_rows_but_not_the_guessing_cost_under_four_percent_learning_included(rate):
    assert seconds_on_a_quick_machine() / seconds_on_a_quick_machine(rate) > 0.96


def test_a_draft_model_goes_on_while_the_guesses_beside_it_pause():
    assert seconds_on_a_quick_machine() / seconds_on_a_quick_machine(0.1, model_rate=0.8) > 1.5


@pytest.mark.parametrize("asynchronous", [False, True])
def test_guessers_index_during_a_pass_only_where_that_runs_on_a_device(asynchronous):
    class Indexing(Guessing):
        def update_index(self):
            indexed.append(machine.now)

    indexed, machine = [], Machine(16)
    machine.platform = SimpleNamespace(asynchronous=asynchronous)
    simulation = Simulation(machine, [Indexing(0.0)])
    simulation.seconds(50, rounds=1)
    assert len(indexed) == len(simulation.outputs) * asynchronous


@pytest.mark.parametrize(("at", "steps"), [(1, 20), (500, 200)])
def test_drafting_comes_back_after_a_stall_while_a_draft_grew(at, steps):
    class Stalling(Guessing):
        def begin(self, context):
            self.context = context
            return self

        def guess(self):
            machine.now += steps * (bool(self.context.draft) and next(nodes) == at)
            return super().guess()

    machine, nodes = Machine(16), count(1)
    stalled = Simulation(machine, [Stalling(0.9)])
    stalled.seconds()
    assert next(nodes) > at
    assert stalled.seconds() < 1.1 * Simulation(Machine(16), [Guessing(0.9)]).seconds()


@pytest.mark.parametrize("arrives", [150, 180, 210])
def test_a_request_with_a_right_prediction_drafts_while_the_batch_pauses(arrives):
    machine = Machine(256)
    engine = Simulation(machine, [Costly(machine)], ceiling=8).engine
    engine.scheduler.add([Request(str(id), (0,) * PROMPT, Sampling(), Stopping(600)) for id in range(1, 64)])
    for _ in range(arrives):
        engine.step()
    assert len(engine.run([Request("0", (0,) * PROMPT, Sampling(), Stopping(300), prediction="a")])["0"]) < 45


def test_a_guesser_that_has_failed_indexes_no_more():
    class Failing(Guessing):
        def guess(self):
            calls.append("guess")
            raise RuntimeError

        def update_index(self):
            calls.append("index")

    calls, machine = [], Machine(16)
    machine.platform = SimpleNamespace(asynchronous=True)
    Simulation(machine, [Failing(0.0)]).seconds(20, rounds=1)
    assert calls[calls.index("guess") - 1 :] == ["index", "guess"]
