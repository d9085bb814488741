"""Keeps routers that share `--seed` from drawing the same seeds for their unseeded requests."""

import itertools
import random
from collections.abc import Callable
from dataclasses import replace

from engine.plan import Plan


def with_own_seed(plan: Plan, claim: Callable[[int], bool]) -> Plan:
    """`claim` gives each number to one router of a deployment. The first of them keeps `--seed` as it is."""
    if (seed := plan.config.seed) is None:
        return plan
    if number := next(filter(claim, itertools.count())):
        seed = random.Random(f"{seed}/{number}").getrandbits(63)
    return replace(plan, config=replace(plan.config, seed=seed))
