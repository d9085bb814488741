import logging

import pytest

from engine.config import Config, SpeculativeConfig
from engine.local import LocalEngine
from engine.model.resolve import resolve
from engine.worker import startup
from engine.worker.memory import free_bytes
from tests.support.engine import Answer


def start(rig, caplog, **speculative):
    config = Config(str(rig.folder), speculative_config=SpeculativeConfig(adaptive=False, **speculative))
    with caplog.at_level(logging.INFO, "forerun"):
        return LocalEngine(startup.start_worker(resolve(config)))


@pytest.mark.parametrize(
    ("speculative", "proposers", "said"),
    [
        ({}, {"lookup", "model"}, "the self draft (int4"),
        ({"method": "self", "quantization": "int8"}, {"model"}, "the self draft (int8"),
        ({"method": "self", "quantization": "none"}, {"model"}, "the target itself"),
        ({"method": "ngram"}, {"lookup"}, "no draft model, as the method is ngram"),
        ({"method": "none"}, set(), "Speculation is off"),
        ({"num_speculative_tokens": 0}, set(), "num_speculative_tokens is 0"),
        ({"method": "draft_model", "model": "draft"}, {"model"}, "draft (int8"),
        ({"model": "draft", "quantization": "none"}, {"lookup", "model"}, "draft (unrounded"),
    ],
)
def test_the_method_decides_who_drafts_and_the_log_says_so(rig, caplog, speculative, proposers, said):
    if "model" in speculative:
        speculative = speculative | {"model": rig.plan.draft.source}
    request = rig.request([5, 6] * 20, logit_bias=((5, 100.0),))
    outputs = start(rig, caplog, **speculative).run([request, other := rig.request(id="other")])
    assert {name for each in outputs.values() for output in each for name in output.drafted_by} == proposers
    assert Answer.of(outputs["other"]) == rig.plain(other)
    assert said in caplog.text


def test_auto_leaves_the_self_draft_out_when_memory_is_short(rig, caplog, monkeypatch):
    monkeypatch.setattr(startup, "free_bytes", lambda: 100 << 20)
    outputs = start(rig, caplog).run([rig.request()])["r"]
    assert not any("model" in output.drafted_by for output in outputs)
    assert "no self draft, as it needs" in caplog.text


@pytest.mark.parametrize(("limit", "bounded"), [("5000", True), ("max", False)])
def test_free_memory_respects_a_containers_limit_and_counts_its_page_cache_as_free(tmp_path, limit, bounded):
    (tmp_path / "memory.max").write_text(limit + "\n")
    (tmp_path / "memory.current").write_text("3000\n")
    (tmp_path / "memory.stat").write_text("anon 2000\ninactive_file 1000\n")
    assert (free_bytes(tmp_path) == 3000) == bounded
