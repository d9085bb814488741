"""What goes wrong in one request, or in a proposer, costs the other requests nothing."""

import dataclasses

import pytest
from safetensors.torch import load_file, save_file

from engine.config import Config
from engine.drafting.proposers.lookup import LookupProposer
from engine.drafting.proposers.model import ModelProposer
from engine.grammar.matcher import Matcher
from engine.grammar.spec import from_regex
from engine.local import LocalEngine
from engine.protocol import Grammar
from engine.resolve import resolve
from engine.worker.startup import start_worker
from test_support.engine import Answer, Scripted, accepted
from test_support.models import write_tiny_model


def assert_fails_alone(engine, bad, good, expected, cause):
    outputs = engine.run([bad, good])
    assert outputs[bad.id][-1].finish.reason == "error"
    assert cause in outputs[bad.id][-1].finish.error
    assert Answer.of(outputs[good.id]) == expected
    assert engine.scheduler.load().used_blocks == 0


def test_a_token_outside_the_vocabulary_fails_alone(rig):
    good = rig.request()
    assert_fails_alone(rig.engine(model="self"), rig.request([5, 9999], "bad"), good, rig.plain(good), "token ids")


def test_a_grammar_that_does_not_load_fails_alone(rig):
    good = rig.request()
    bad = dataclasses.replace(good, id="bad", grammar=Grammar("broken", "{"))
    assert_fails_alone(rig.engine(model="self"), bad, good, rig.plain(good), "JSON")


@pytest.mark.parametrize("method", ["mask", "commit"])
@pytest.mark.parametrize("calls", [0, 3, 8])
def test_a_matcher_that_raises_in_mid_answer_fails_alone(rig, monkeypatch, method, calls):
    original, left = getattr(Matcher, method), iter(range(calls))

    def failing(*arguments):
        if next(left, None) is None:
            raise RuntimeError("the matcher broke")
        return original(*arguments)

    monkeypatch.setattr(Matcher, method, failing)
    good, bad = rig.request(), rig.request(id="bad", spec=from_regex("[3-9]{20}", "regex"))
    assert_fails_alone(rig.engine(model="self"), bad, good, rig.plain(good), "the matcher broke")


def test_a_proposer_that_raises_for_one_request_costs_only_that_ones_speed(rig, caplog):
    requests = [rig.request(id=id, ignore_eos=True) for id in ("known", "not")]
    expected = rig.plain(requests[0])
    outputs = rig.engine([Scripted({"known": expected.tokens})]).run(requests)
    assert Answer.of(outputs["known"]) == Answer.of(outputs["not"]) == expected
    assert (accepted(outputs["known"]) > 15, accepted(outputs["not"])) == (True, 0)
    assert caplog.text.count("Drafting failed") == 1


def test_a_draft_model_that_raises_costs_only_speed(rig, caplog, monkeypatch):
    monkeypatch.setattr(ModelProposer, "guess", lambda *_: 1 / 0)
    request = rig.request(ignore_eos=True)
    assert Answer.of(rig.engine(model="self", method="ngram").run([request])["r"]) == rig.plain(request)
    assert caplog.text.count("Drafting failed") == 3


@pytest.mark.parametrize(
    ("kind", "method"),
    [
        *((LookupProposer, method) for method in ("begin", "end")),
        *((ModelProposer, method) for method in ("backlog", "unread", "observe", "forget", "blocks_reused")),
    ],
)
def test_an_error_anywhere_in_a_proposer_costs_only_drafts(rig, caplog, monkeypatch, kind, method):
    monkeypatch.setattr(kind, method, lambda *_: 1 / 0)
    requests = [rig.request(id=id, ignore_eos=True) for id in ("ends", "aborted")]
    engine = rig.engine(model="small", method="suffix")
    engine.scheduler.add(requests[1:])
    engine.step()
    engine.scheduler.abort("aborted")
    assert Answer.of(engine.run(requests[:1])["ends"]) == rig.plain(requests[0])
    assert "ZeroDivisionError" in caplog.text


def test_logits_that_are_not_finite_fail_alone(rig, tmp_path):
    file = write_tiny_model(tmp_path) / "model.safetensors"
    tensors = load_file(file)
    tensors["model.embed_tokens.weight"][1] = float("nan")
    save_file(tensors, file)
    engine = LocalEngine(start_worker(resolve(Config(str(tmp_path)))))
    good = rig.request(logit_bias=((1, -100.0),))
    expected = Answer.of(engine.run([dataclasses.replace(good, id="alone")])["alone"])
    assert_fails_alone(engine, rig.request([5, 1, 6], "bad"), good, expected, "not finite")
