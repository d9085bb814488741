"""Drafts from what the target ranked highest before."""

import numpy as np
import pytest

from engine.drafting.proposers.recycling import RecyclingProposer
from engine.drafting.proposers.successors import Successors
from engine.grammar.spec import from_regex
from test_support.engine import Answer, accepted


def engine_of(rig, **options):
    proposer = RecyclingProposer(**options)
    proposer.name = "recycling"
    return rig.engine([proposer], speculative={"tree_rows": 15}, prefix_caching=False)


@pytest.mark.parametrize("seed", range(5))
def test_a_context_holds_the_mean_of_what_followed_it(seed):
    rng, table, seen = np.random.default_rng(seed), Successors([0.0, 0.0], 64), {}
    for _ in range(30):
        keys = np.stack([rng.permutation(np.arange(1, 9))[:3] for _ in range(2)], axis=1)
        tokens = np.stack([rng.permutation(12)[:4] for _ in keys]).astype(np.int32)
        probabilities = rng.random(tokens.shape, np.float32)
        table.update(keys, tokens, probabilities)
        for (row, order), key in np.ndenumerate(keys):
            seen.setdefault((order, int(key)), []).append(np.bincount(tokens[row], probabilities[row], 12))
    for (order, key), samples in seen.items():
        count, successors = table.find(order, key)
        tokens, means = zip(*successors, strict=True)
        assert count == len(samples)
        assert np.bincount(tokens, means, 12) == pytest.approx(np.mean(samples, axis=0), abs=1e-5)
    assert table.find(0, 65) is None


@pytest.mark.parametrize("options", [{}, {"temperature": 0.5, "seed": 3}, {"spec": from_regex("[a-z ]+", "regex")}])
def test_it_learns_from_one_request_for_the_next_but_only_under_the_same_salt(rig, options):
    def run(engine, salt):
        request = rig.request(max_tokens=60, ignore_eos=True, cache_salt=salt, **options)
        outputs = engine.run([request])["r"]
        assert Answer.of(outputs) == rig.plain(request)
        return accepted(outputs)

    engine = engine_of(rig)
    first, other, again = (run(engine, salt) for salt in ("a", "b", "a"))
    assert max(first, other) < again


def test_a_table_that_is_far_too_small_changes_no_answer(rig):
    request = rig.request(max_tokens=60, ignore_eos=True, logprobs=None)
    assert Answer.of(engine_of(rig, contexts=3).run([request])["r"]) == rig.plain(request)
