import logging
import os
import subprocess
import sys

import pytest

from engine.config import Config, SpeculativeConfig
from engine.local import LocalEngine
from engine.resolve import resolve
from engine.worker import startup
from forerun_kernels import host
from test_support.engine import Answer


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
        speculative = speculative | {"model": rig.plan.draft.model.source}
    request = rig.request([5, 6] * 20, logit_bias=((5, 100.0),))
    outputs = start(rig, caplog, **speculative).run([request, other := rig.request(id="other")])
    assert {name for each in outputs.values() for output in each for name in output.drafted_by} == proposers
    assert Answer.of(outputs["other"]) == rig.plain(other)
    assert said in caplog.text


@pytest.mark.parametrize(
    ("quantization", "speculative", "said"),
    [
        ("int8", {}, "the self draft (int4"),
        ("int8", {"quantization": "int8"}, "no self draft, as the target is quantized already"),
        ("int4", {}, "no self draft, as the target is quantized already"),
        ("int4", {"method": "self"}, "the target itself"),
    ],
)
def test_a_rounded_target_keeps_only_a_narrower_self_draft(rig, caplog, quantization, speculative, said):
    speculation = SpeculativeConfig(adaptive=False, **speculative)
    config = Config(str(rig.folder), quantization=quantization, speculative_config=speculation)
    with caplog.at_level(logging.INFO, "forerun"):
        engine = LocalEngine(startup.start_worker(resolve(config)))
    outputs = engine.run([rig.request(), rig.request(id="plain", max_draft_tokens=0)])
    assert said in caplog.text
    assert Answer.of(outputs["r"]) == Answer.of(outputs["plain"]) != rig.plain(rig.request())
    assert any("model" in output.drafted_by[: output.accepted] for output in outputs["r"]) != said.startswith("no")


def test_auto_leaves_the_self_draft_out_when_memory_is_short(rig, caplog, monkeypatch):
    monkeypatch.setattr(host, "free_memory", lambda: 100 << 20)
    outputs = start(rig, caplog).run([rig.request()])["r"]
    assert not any("model" in output.drafted_by for output in outputs)
    assert "no self draft, as it needs" in caplog.text


WITHOUT_GRAMMARS = """
import sys
from engine.config import Config
from engine.resolve import resolve
from engine.worker.startup import start_worker
plan = resolve(Config(sys.argv[1]))
for grammars in False, True:
    start_worker(plan, grammars=grammars)
    print(sorted({"llguidance", "xgrammar"} & sys.modules.keys()))
"""


def test_a_worker_imports_only_the_grammar_library_that_it_needs(rig):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    said = subprocess.check_output([sys.executable, "-c", WITHOUT_GRAMMARS, rig.folder], env=environment, text=True)
    assert said.splitlines() == ["[]", "['llguidance']"]
