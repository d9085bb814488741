import random

import pytest

from engine.drafting.cost import CostModel, Work


def true_seconds(work):
    return 0.1 + 0.004 * max(0, work.rows - 16) + 5e-6 * work.context + 2e-7 * work.pairs


def draw_work(rng):
    return Work.of((rng.randint(10, 8000), rng.choice([1, 1, 3, 9, 40])) for _ in range(rng.randint(1, 4)))


def test_it_learns_rows_and_context_through_noise_and_stalls():
    rng, model = random.Random(0), CostModel()
    for _ in range(300):
        work = draw_work(rng)
        model.record(work, true_seconds(work) * rng.lognormvariate(0, 0.05) * (10 if rng.random() < 0.03 else 1))
    for work in (draw_work(rng) for _ in range(50)):
        assert model.seconds(work) == pytest.approx(true_seconds(work), rel=0.06)
    assert model.row_seconds(40, 4000) == pytest.approx(0.004 + 2e-7 * 4000, rel=0.25)
    assert model.row_seconds(2, 100) < 0.001
