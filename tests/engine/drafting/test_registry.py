"""A new proposer is one new file and one line: this adds both to a copy of the engine, and serves with it."""

import shutil
import subprocess
import sys
from pathlib import Path

import engine

LAST_LINE = "\n)\n\nMETHODS"
NEW_LINE = '\n    Entry("stutter:Stutter", ("stutter",), "stutter"),'
NEW_FILE = """
from types import SimpleNamespace

from engine.drafting.interface import Guess


class Stutter:
    def __init__(self, plan, vocabulary):
        pass

    def begin(self, context):
        return SimpleNamespace(guess=lambda: [Guess(context.tokens[-1], None, 0.5)])

    def end(self, context):
        pass
"""
USE_IT = """
import sys

from deployments.scheduler.metrics import Metrics
from deployments.settings.reading import read_keys
from engine.local import LocalEngine
from engine.resolve import resolve
from engine.worker.startup import start_worker
from test_support.api import EngineBackend, serve

plan = resolve(read_keys({"model": sys.argv[1], "speculative_config": '{"method": "stutter", "adaptive": false}'}))
with EngineBackend(LocalEngine(start_worker(plan, threads=1))) as backend, serve(plan, backend) as served:
    reply = served.complete(logit_bias={"5": 100}, max_tokens=10).json()
    families = Metrics(plan, "replica").collect(backend.engine.scheduler.load())
print(reply["metrics"]["speculative_decoding"]["by_proposer"])
print(any(sample.labels.get("proposer") == "stutter" for family in families for sample in family.samples))
"""


def test_a_toy_proposer_reaches_the_flags_the_worker_the_reply_and_the_metrics(folder, tmp_path, pytestconfig):
    drafting = shutil.copytree(Path(engine.__file__).parent, tmp_path / "engine") / "drafting"
    (drafting / "proposers/stutter.py").write_text(NEW_FILE)
    registry = drafting / "registry.py"
    registry.write_text(registry.read_text().replace(LAST_LINE, NEW_LINE + LAST_LINE))

    program = f"import sys; sys.path.insert(1, {str(pytestconfig.rootpath)!r})\n{USE_IT}"
    done = subprocess.run([sys.executable, "-c", program, folder], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.splitlines() == ["{'stutter': {'drafted': 8, 'accepted': 8}}", "True"], done.stderr
