"""No grammar holds up a step, and one that passes its budget fails alone, at the same token with drafts or without."""

import dataclasses
import random
from concurrent.futures import Executor, Future
from functools import partial

import pytest

from engine.grammar import matcher, parser
from engine.grammar.spec import from_ebnf, from_json_schema, from_regex
from engine.worker import worker
from test_support.engine import Answer, Rig, Scripted, accepted, drafted
from test_support.families import write_family

AMBIGUOUS = from_ebnf("root ::= root root | [a-z]", "grammar")
NESTED = from_ebnf('root ::= "(" root ")" [0-9]{3} | "(((" [a-z]{9}', "grammar")
WORDS = from_regex("[0-9]{8}[a-z ]{0,60}[aeio][a-z ]{0,60}[tsn][a-z ]{200}", "regex")


class Stepped(Executor):
    """A thread that works only when the test says so."""

    def __init__(self):
        self.jobs = []

    def submit(self, work, *arguments):
        self.jobs.append((future := Future(), work, arguments))
        return future

    def work(self):
        while self.jobs:
            future, work, arguments = self.jobs.pop(0)
            future.set_result(work(*arguments))


@pytest.fixture(scope="module", params=["attention", "hybrid"])
def rig(request, tmp_path_factory):
    """A recurrent state cannot compute a row twice, as attention does for a token that its grammar held up."""
    target = {"write": partial(write_family, name="qwen3.5")} if request.param == "hybrid" else {}
    return Rig(tmp_path_factory.mktemp("budget"), **target)


@pytest.fixture
def fresh_matchers(rig, monkeypatch):
    def install(new_thread):
        monkeypatch.setattr(rig, "matchers", matcher.Matchers(rig.vocabulary, rig.plan.eos_ids, new_thread=new_thread))

    return install


@pytest.fixture
def impatient(monkeypatch):
    for module, name in (worker, "_PATIENCE"), (worker, "_PATIENCE_ALONE"):
        monkeypatch.setattr(module, name, 0.0)


def test_an_ambiguous_grammar_fails_alone_and_at_the_same_token_with_drafts(rig):
    longest = max((data for data in rig.vocabulary.token_bytes if data.isalpha() and data.islower()), key=len)
    token = rig.vocabulary.token_bytes.index(longest)
    bad = rig.request(id="bad", spec=AMBIGUOUS, logit_bias=((token, 100.0),), max_tokens=400)
    good = rig.request(ignore_eos=True)
    expected = rig.plain(bad)
    assert "more work than one token's budget" in expected.finish.error
    engine = rig.engine([Scripted({"bad": [token] * 400, "r": [7] * 24}, 0.2)], ceiling=300)
    outputs = engine.run([bad, good])
    assert (Answer.of(outputs["bad"]), Answer.of(outputs["r"])) == (expected, rig.plain(good))
    assert accepted(outputs["bad"]) > 0
    assert engine.scheduler.load().used_blocks == 0


@pytest.mark.parametrize("error_rate", [0.0, 0.5])
def test_a_dear_grammar_gets_no_more_drafts_and_the_same_answer(rig, monkeypatch, fresh_matchers, error_rate):
    request = rig.request(spec=WORDS, temperature=1.0, max_tokens=40)
    expected = rig.plain(request)
    monkeypatch.setattr(parser, "QUICK_BUDGET", parser.QUICK_BUDGET._replace(fuel=3000))
    fresh_matchers(rig.matchers._new_thread)
    outputs = rig.engine([Scripted({"r": expected.tokens}, error_rate)], ceiling=3).run([request])["r"]
    assert Answer.of(outputs) == expected
    assert drafted(outputs[:5]) > 0
    assert (len(outputs) > 25, drafted(outputs[-20:])) == (True, 0)


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize(
    "spec", [NESTED, from_json_schema({"enum": ["one", "two"]}, "schema")], ids=["masks", "loading"]
)
@pytest.mark.parametrize("model", [None, "small", "eagle"])
def test_others_get_a_token_in_every_step_while_a_grammar_is_busy(rig, fresh_matchers, spec, model):
    slow = rig.request(id="slow", spec=spec, max_tokens=12)
    other = rig.request("Another prompt", max_tokens=200, ignore_eos=True, max_draft_tokens=0)
    expected = {request.id: rig.plain(request) for request in (slow, other)}
    thread, rng = Stepped(), random.Random(0)
    fresh_matchers(lambda: thread)
    engine, outputs = rig.engine(model=model), {"slow": [], "r": []}
    engine.scheduler.add([slow, other])
    for number in range(200):
        for output in engine.step():
            outputs[output.request_id].append(output)
        assert len(Answer.of(outputs["r"]).tokens) == number + 1
        if number < 30:  # for more steps than its answer has tokens
            assert not any(output.tokens for output in outputs["slow"])
        elif rng.random() < 0.5:
            thread.work()
    assert {name: Answer.of(each) for name, each in outputs.items()} == expected


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize("resumed", [0, 5])
def test_real_threads_give_the_same_answer_even_after_a_failover(rig, fresh_matchers, resumed):
    request = rig.request(spec=NESTED, temperature=1.0, max_tokens=60, strings=("))",), frequency_penalty=0.5)
    expected = rig.plain(request)
    fresh_matchers(None)
    request = dataclasses.replace(request, generated=tuple(expected.tokens[:resumed]))
    answer = Answer.of(rig.engine(model="self", method="ngram").run([request])["r"])
    assert (answer.tokens, answer.finish) == (expected.tokens[resumed:], expected.finish)


@pytest.mark.usefixtures("impatient")
def test_a_cached_prefix_is_kept_for_a_request_that_waits_for_its_grammar(rig, fresh_matchers):
    slow = rig.request(list(range(3, 20)), "slow", spec=NESTED, max_tokens=4)
    expected, thread = rig.plain(slow), Stepped()
    fresh_matchers(lambda: thread)
    engine, outputs = rig.engine(snapshots=2), []
    engine.run([rig.request(slow.prompt, max_tokens=1)])
    engine.scheduler.add([slow])
    for number in range(40):
        if number < 20:
            engine.scheduler.add([rig.request([30 + number] * 17, str(number), max_tokens=1)])
        else:
            thread.work()
        outputs += [output for output in engine.step() if output.request_id == "slow"]
    assert (outputs[0].cached_tokens, Answer.of(outputs)) == (16, expected)
