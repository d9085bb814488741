"""The controller, on simulated machines, against the best fixed draft length found by trying them all."""

import pytest

from engine.drafting.controller import LengthController
from engine.drafting.cost import Work
from engine.drafting.interface import Guess, Reading
from test_support.engine import accepted, drafted
from test_support.simulation import BLOCK, RIGHT, ExpertMachine, Guessing, Machine, Modelling, Simulation

LENGTHS = (0, 1, 2, 3, 4, 6, 8, 12, 16, 32)


def with_lookup(free_rows, rate, **options):
    return Simulation(Machine(free_rows), [Guessing(rate)], **options)


def with_model(free_rows, share, rates, **options):
    machine = Machine(free_rows)
    return Simulation(machine, model=Modelling(machine, share, rates), **options)


def against_best_fixed(build, *arguments, **traffic):
    best = min(build(*arguments, ceiling=length, adaptive=False).seconds(**traffic) for length in LENGTHS)
    return best / build(*arguments).seconds(**traffic)


@pytest.mark.parametrize("free_rows", [1, 4, 16])
@pytest.mark.parametrize("rate", [0.3, 0.8, 0.99])
def test_free_drafts_come_close_to_the_best_fixed_length(free_rows, rate):
    assert against_best_fixed(with_lookup, free_rows, rate, rounds=10) > 0.9


@pytest.mark.parametrize("free_rows", [4, 16])
@pytest.mark.parametrize(("share", "rate"), [(0.05, 0.65), (0.05, 0.95), (0.3, 0.85)])
def test_model_drafts_come_close_to_the_best_fixed_length(free_rows, share, rate):
    assert against_best_fixed(with_model, free_rows, share, (rate,), rounds=10) > 0.92


def with_experts(share, rate, model_share=None, **options):
    machine = ExpertMachine(8, share=share)
    if model_share is None:
        return Simulation(machine, [Guessing(rate)], **options)
    return Simulation(machine, model=Modelling(machine, model_share, (rate,)), **options)


@pytest.mark.parametrize("share", [0.25, 0.06])
@pytest.mark.parametrize(("rate", "model_share"), [(0.9, None), (0.99, None), (0.95, 0.05), (0.95, 0.3)])
def test_on_experts_drafts_come_close_to_the_best_fixed_length(share, rate, model_share):
    assert against_best_fixed(with_experts, share, rate, model_share, rounds=10) > 0.8


@pytest.mark.parametrize("share", [0.25, 0.06])
@pytest.mark.parametrize("streams", [1, 4])
@pytest.mark.parametrize(("rate", "model_share"), [(0.0, None), (0.4, None), (0.6, None), (0.5, 0.05), (0.8, 0.3)])
def test_on_experts_drafts_that_would_pay_on_a_dense_model_cost_nothing(share, streams, rate, model_share):
    plain, drafting = (with_experts(share, rate, model_share, ceiling=n).seconds(streams=streams) for n in (0, 300))
    assert plain / drafting > 0.97


class Ranked(Guessing):
    """Offers several tokens, of which each is right at its own rate."""

    def guess(self):
        (right,) = self.rng.choices(range(len(self.rate) + 1), [*self.rate, 1 - sum(self.rate)])
        return [Guess(RIGHT if rank == right else 2 + rank, rank, 0.2) for rank in range(len(self.rate))]


def with_siblings(free_rows, **options):
    return Simulation(Machine(free_rows), [Ranked((0.4, 0.2, 0.1, 0.05))], ceiling=8, **options)


@pytest.mark.parametrize(("free_rows", "gain"), [(1, 0.97), (4, 1.05), (16, 1.3)])
def test_trees_beat_chains_where_rows_are_cheap_and_come_close_to_the_best_fixed_size(free_rows, gain):
    seconds = with_siblings(free_rows).seconds(rounds=10)
    assert with_siblings(free_rows, tree_rows=0).seconds(rounds=10) / seconds > gain
    best = min(with_siblings(free_rows, tree_rows=rows, adaptive=False).seconds(rounds=10) for rows in (1, 3, 15, 31))
    assert best / seconds > 0.9


def test_a_model_that_drafts_a_block_is_run_once_a_step_and_followed_to_its_end():
    machine = Machine(16)
    model = Modelling(machine, 0.2, (0.95,), Reading.BLOCK)
    simulation = Simulation(machine, model=model)
    simulation.seconds(rounds=2)
    assert max(output.accepted for output in simulation.outputs) == BLOCK
    assert model.rows_read <= (BLOCK + 1) * len(simulation.outputs)
    assert accepted(simulation.outputs) > 5 * len(simulation.outputs)


def test_stopping_when_unsure_beats_every_fixed_length():
    assert against_best_fixed(with_model, 16, 0.15, (0.98, 0.98, 0.1), rounds=10) > 1.05


@pytest.mark.parametrize("free_rows", [1, 4, 16])
@pytest.mark.parametrize("streams", [1, 32])
@pytest.mark.parametrize(
    "build",
    [
        lambda rows, **options: with_lookup(rows, 0.0, **options),
        lambda rows, **options: with_model(rows, 0.05, (0.0,), **options),
        lambda rows, **options: with_model(rows, 0.3, (0.0,), **options),
        lambda rows, **options: with_model(rows, 1.2, (0.9,), **options),
    ],
    ids=["wrong lookup", "wrong model", "wrong self", "dear model"],
)
def test_drafts_that_cannot_pay_cost_under_three_percent_learning_included(build, free_rows, streams):
    traffic = {"streams": streams, "rounds": 5 if streams == 1 else 2}
    assert build(free_rows, ceiling=0).seconds(**traffic) / build(free_rows).seconds(**traffic) > 0.97


def test_a_full_batch_drafts_only_what_is_nearly_sure():
    unsure, sure = with_lookup(4, 0.6), with_lookup(4, 0.6)
    unsure.seconds(streams=16, rounds=1)
    sure.seconds(streams=1, rounds=16)
    assert drafted(unsure.outputs) < 0.1 * drafted(sure.outputs)


def test_a_ceiling_of_300_is_reached_when_it_pays():
    simulation = with_lookup(500, 1.0)
    simulation.seconds(tokens=4000, rounds=1)
    assert max(output.accepted for output in simulation.outputs) == 300


@pytest.mark.parametrize("prompt", [16, 300])
def test_a_resting_model_is_taken_up_again_when_it_starts_to_be_right(prompt):
    machine = Machine(16)
    model = Modelling(machine, 0.1, (0.0,))
    simulation = Simulation(machine, model=model)
    simulation.seconds(prompt=prompt)
    simulation.seconds(rounds=1, prompt=prompt)
    assert drafted(simulation.outputs) < 5
    model.rates = (0.9,)
    simulation.seconds(rounds=20, prompt=prompt)
    simulation.seconds(rounds=1, prompt=prompt)
    assert accepted(simulation.outputs) > 120


def test_it_follows_a_machine_whose_rows_become_cheap():
    simulation = with_lookup(1, 0.8)
    simulation.seconds()
    simulation.machine.free_rows = 16
    simulation.seconds(rounds=10)
    assert simulation.seconds() < 1.15 * with_lookup(16, 0.8, ceiling=12, adaptive=False).seconds()


@pytest.mark.parametrize(("tokens", "catches_up"), [(10, False), (500, True)])
def test_a_long_prompt_is_caught_up_on_only_for_a_long_answer(tokens, catches_up):
    machine = Machine(16)
    model = Modelling(machine, 0.1, (0.8,))
    simulation = Simulation(machine, model=model)
    simulation.seconds(prompt=300)
    model.rows_read = 0
    simulation.seconds(tokens, rounds=1, prompt=6000)
    assert (model.rows_read > 6000) if catches_up else (model.rows_read == 0)


def test_the_estimated_speedup_is_the_real_one():
    simulation = with_model(16, 0.05, (0.8,))
    real = with_model(16, 0.05, (0.8,), ceiling=0).seconds() / simulation.seconds()
    assert simulation.speculation.controller.speedup == pytest.approx(real, rel=0.2)


def test_answers_that_keep_ending_soon_are_not_caught_up_on():
    on, off = with_model(16, 0.1, (0.8,)), with_model(16, 0.1, (0.8,), ceiling=0)
    on.machine.ends_at = off.machine.ends_at = 503
    assert off.seconds(prompt=500, rounds=60) / on.seconds(prompt=500, rounds=60) > 0.97


def test_rows_that_are_dear_only_in_a_long_context_are_bought_only_in_a_short_one():
    simulation = with_lookup(64, 0.5)
    simulation.machine.attention = 1e-3
    lengths = []
    for prompt in 16, 8000, 16:
        simulation.seconds(tokens=100, prompt=prompt, rounds=2)
        lengths.append(drafted(simulation.outputs) / len(simulation.outputs))
    assert min(lengths[0], lengths[2]) > 1.5 > 0.3 > lengths[1]


def test_guesses_that_cost_time_and_never_pay_are_made_less_often():
    class Slow(Guessing):
        def guess(self):
            machine.now += 0.003

    machine = Machine(32)
    on, off = Simulation(machine, [Slow(0.0)]), with_lookup(32, 0.0, ceiling=0)
    assert off.seconds(streams=32, rounds=1) / on.seconds(streams=32, rounds=1) > 0.98


@pytest.mark.parametrize(("share", "follows"), [(0.005, True), (0.2, False)])
def test_a_head_follows_free_tokens_only_if_a_pass_for_each_pays(share, follows):
    class Runs(Guessing):
        """Is right for eight tokens a step."""

        def begin(self, context):
            self.context = context
            return self

        def guess(self):
            return super().guess() if len(self.context.draft) < 8 else ()

    machine = Machine(32)
    simulation = Simulation(machine, [Runs(1.0)], Modelling(machine, share, (0.7,), Reading.LEVEL))
    simulation.seconds()
    simulation.seconds(rounds=2)
    followed = sum("model" in output.drafted_by[8:] for output in simulation.outputs)
    assert followed > 0.7 * len(simulation.outputs) if follows else followed == 0


def test_a_pause_in_guessing_ends_even_where_a_step_without_guesses_spends_more_than_their_share():
    controller, budgets = LengthController(adaptive=True), []
    for _ in range(40):
        controller.begin_step([100], 0, 8)
        budgets.append(controller.has_budget)
        controller.end_step(Work.of([(100, 1)]), seconds=1e-3, proposing=5e-5, committed=1)
    assert any(budgets[20:])
    assert not all(budgets[20:])
