import dataclasses
import random

import pytest

from deployments.router.dialects.chat_reader import read_completion
from deployments.router.dialects.intake import Intake
from deployments.router.dialects.schemas.completions import CompletionRequest
from deployments.router.http.caller import Caller
from deployments.router.seeds import with_own_seed


def seeds_of_routers(plan, seed, count):
    plan, taken = dataclasses.replace(plan, config=dataclasses.replace(plan.config, seed=seed)), set()

    def claim(number):
        return number not in taken and not taken.add(number)

    intakes = [Intake(with_own_seed(plan, claim)) for _ in range(count)]
    request = CompletionRequest(prompt="Hello")
    return [
        [read_completion(intake, request, Caller("a")).work.prompts[0][0].sampling.seed for _ in range(5)]
        for intake in intakes
    ]


@pytest.mark.parametrize("seed", [0, 1234])
def test_the_first_router_draws_from_the_seed_itself_and_no_other_repeats_it(api_plan, seed):
    routers, oracle = seeds_of_routers(api_plan, seed, 3), random.Random(seed)
    assert routers[0] == [oracle.getrandbits(63) for _ in range(5)]
    assert len({each for router in routers for each in router}) == 15
    assert seeds_of_routers(api_plan, seed, 3) == routers


def test_without_a_seed_no_start_repeats_another(api_plan):
    assert seeds_of_routers(api_plan, None, 2)[1] != seeds_of_routers(api_plan, None, 2)[1]
