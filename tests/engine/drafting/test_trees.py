"""Trees as they are grown, laid out and reported."""

import itertools
import math
import random

import pytest
import torch

from engine.drafting.acceptance import Acceptance
from engine.drafting.interface import Guess
from engine.drafting.offers import merge, score
from engine.drafting.proposers import model as draft_model
from engine.drafting.proposers.ranking import sample_guesses
from engine.drafting.tree import Node, Tree
from engine.model.paths import trace_paths
from forerun_kernels.protocol import MAX_DETOUR
from forerun_kernels.sampling import SampleRow, SampleRule
from test_support.engine import Answer, Scripted, accepted, drafted
from test_support.simulation import RIGHT, Guessing, Machine, Simulation


@pytest.mark.parametrize("rows", [1, 5, 15, 40])
def test_a_tree_of_fixed_size_holds_the_likeliest_paths(rows):
    priors, trees = {RIGHT: 0.5, 2: 0.3, 3: 0.11}, []

    class Steady(Guessing):
        def guess(self):
            return [Guess(token, object(), prior) for token, prior in priors.items()]

    class Watched(Machine):
        def forward(self, spans):
            trees.append(spans[0])

    Simulation(Watched(1), [Steady(0)], adaptive=False, tree_rows=rows).seconds(tokens=20, rounds=1)
    span, reaches = trees[1], {}
    for slot, token in enumerate(span.tokens[1:], span.start + 1):
        parent = span.parents[slot - span.start - 1] if span.parents else slot - 1
        reaches[slot] = reaches.get(parent, 1.0) * priors[token]
    every = [math.prod(path) for depth in range(1, 8) for path in itertools.product(priors.values(), repeat=depth)]
    assert sorted(reaches.values()) == pytest.approx(sorted(every)[-rows:])


def test_the_weightiest_branch_lies_in_plain_slots_and_no_detour_is_too_long():
    light, heavy = (
        [Node((first,) * depth, reach=reach) for depth in range(1, 50)] for first, reach in ((1, 0.3), (2, 0.6))
    )
    tree = Tree([*light, *heavy])
    assert tree.nodes == [*heavy, *light[:MAX_DETOUR]]
    positions, _ = trace_paths([10 + parent for parent in tree.parents], 10 + len(tree))
    assert list(positions) == [9 + len(node.path) for node in tree.nodes]


def test_depth_counts_as_drafted_and_siblings_only_as_rows(rig):
    request = rig.request(max_tokens=60, ignore_eos=True)
    proposer = Scripted({"r": rig.plain(request).tokens}, rivals=3)
    outputs = rig.engine([proposer], ceiling=3, speculative={"tree_rows": 15}).run([request])["r"]
    assert max(len(output.drafted_by) for output in outputs) == 3
    assert max(output.draft_rows for output in outputs) == 15
    assert all(output.accepted <= len(output.drafted_by) <= output.draft_rows for output in outputs)
    assert accepted(outputs) > 0.6 * drafted(outputs)


def test_a_requests_own_ceiling_and_the_answers_end_limit_a_trees_depth_and_not_its_rows(rig):
    request = rig.request(max_tokens=6, ignore_eos=True, max_draft_tokens=2)
    outputs = rig.engine(model="small", speculative={"tree_rows": 15}).run([request])["r"]
    assert (len(outputs[1].drafted_by), outputs[1].draft_rows) == (2, 15)


@pytest.mark.parametrize("model", ["twin", "small"])
@pytest.mark.parametrize("temperature", [0, 1.0])
def test_a_draft_model_sees_each_node_as_if_it_had_read_its_path_alone(rig, monkeypatch, model, temperature):
    """After accepted branches have moved, too. The oracle is a fresh engine, whose draft model reads one prompt."""
    seen, guess = [], draft_model.ModelProposer.guess
    monkeypatch.setattr(
        draft_model.ModelProposer, "guess", lambda self, questions: note(questions, guess(self, questions))
    )

    def note(questions, answers):
        seen.extend(
            ((*q.context.tokens, *q.path), len(q.path), a) for q, a in zip(questions, answers, strict=True) if a
        )
        return answers

    options = {"ignore_eos": True, "temperature": temperature}
    request = rig.request(max_tokens=30, **options)
    proposer = Scripted({"r": rig.plain(request).tokens}, rivals=2)
    rig.engine([proposer], model, speculative={"tree_rows": 15}).run([request])
    deep = [each for each in seen if each[1] > 1]
    for tokens, _, answer in random.Random(0).sample(deep, 10):
        seen.clear()
        again = rig.request(tokens[:-1], max_tokens=3, **options)
        engine = rig.engine([], model, ceiling=1)
        monkeypatch.setattr(engine._worker, "_sample", forcing(engine._worker._sample, len(tokens) - 1, tokens[-1]))
        engine.run([again])
        assert seen[0][::2] == (tokens, answer)


def forcing(sample, position, token):
    return lambda logits, rows: sample(
        logits, [row._replace(given=token) if row.position == position else row for row in rows]
    )


@pytest.mark.parametrize("temperature", [0, 0.7, 2.0])
def test_a_models_guesses_are_what_the_target_would_sample_first_and_next(rig, temperature):
    logits = torch.full((1, 300), -60.0)
    logits[0, 40:46] = torch.randn(6, generator=torch.Generator().manual_seed(0))
    for position in range(20):
        row, left = SampleRow(SampleRule(300, seed=7, temperature=temperature), position), logits.clone()
        for guess in sample_guesses(rig.kernels, logits, [row])[0][:6]:
            assert guess.token == rig.kernels.sample(left, [row])[0].token
            left[0, guess.token] = -60.0


def test_merged_chances_come_true():
    """Two proposers that are too sure of themselves, and mostly err together."""
    rng, acceptance, outcomes = random.Random(0), Acceptance(), {True: [], False: []}
    for _ in range(3000):
        first = 0 if rng.random() < 0.5 else 1
        second = first if rng.random() < 0.7 else rng.choice([0, 2])
        guessed = [("lookup", [Guess(first, None, 0.8)]), ("model", [Guess(second, None, 0.9)])]
        offers = merge(guessed, acceptance, 0.0)
        score(guessed, offers, acceptance, 0)
        outcomes[first == second].append((offers[0].token == 0) - offers[0].chance)
    assert all(abs(sum(errors) / len(errors)) < 0.08 for errors in outcomes.values())  # uncorrected, 0.3


def test_free_guesses_save_a_draft_model_passes(rig, monkeypatch):
    request, passes, guess = rig.request(max_tokens=60, ignore_eos=True), [], draft_model.ModelProposer.guess
    expected = rig.plain(request)
    monkeypatch.setattr(draft_model.ModelProposer, "guess", lambda *arguments: passes.append(1) or guess(*arguments))
    counts = []
    for proposers in [], [Scripted({"r": expected.tokens}, error_rate=0.3)]:
        passes.clear()
        assert Answer.of(rig.engine(proposers, "twin").run([request])["r"]) == expected
        counts.append(len(passes))
    assert counts[1] < 0.7 * counts[0]
