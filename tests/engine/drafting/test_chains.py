"""Where kernels run behind the host, a draft of any depth takes one wait."""

from functools import partial

import pytest

from engine.config import Config, SpeculativeConfig
from engine.local import LocalEngine
from engine.resolve import resolve
from engine.worker.startup import start_worker
from engine.worker.turn import Turn
from forerun_kernels.cpu import CpuKernels
from forerun_kernels.host import HostPlatform
from test_support.engine import Answer, Rig, accepted, drafted
from test_support.families import write_family
from test_support.mtp import GemmaHead, load_target, write_with_head
from test_support.sameness import check_sameness, no_errors_logged

EAGER = {"num_speculative_tokens": 5, "adaptive": False}


def requests_of(rig):
    """Their chains end at different depths, and at the ends of blocks."""
    options = {"temperature": 4.0, "ignore_eos": True}
    return [
        rig.request(range(40 + id, 70), str(id), seed=id, max_tokens=12 + id, max_draft_tokens=2 * id + 1, **options)
        for id in range(3)
    ]


def check_against_asking_at_each_node(start, requests, monkeypatch):
    def run(asynchronous):
        spans, span = [], Turn.span
        with monkeypatch.context() as patch, no_errors_logged():
            patch.setattr(HostPlatform, "asynchronous", asynchronous)
            patch.setattr(Turn, "span", lambda turn: spans.append(span(turn)) or spans[-1])
            outputs = start().run(requests)
        assert max(len(output.drafted_by) for each in outputs.values() for output in each) == 5
        return [(span.start, span.tokens) for span in spans], {id: Answer.of(each) for id, each in outputs.items()}

    assert run(True) == run(False)


@pytest.mark.parametrize("model", ["small", "self", "eagle"])
def test_a_chain_is_the_draft_that_asking_at_each_node_gives(rig, monkeypatch, model):
    check_against_asking_at_each_node(partial(rig.engine, model=model, ceiling=5), requests_of(rig), monkeypatch)


@pytest.mark.parametrize("model", ["twin", "self"])
def test_so_it_is_with_recurrent_states(tmp_path, monkeypatch, model):
    rig = Rig(tmp_path, write=partial(write_family, name="qwen3.5"))
    check_against_asking_at_each_node(partial(rig.engine, model=model, ceiling=5), requests_of(rig), monkeypatch)


@pytest.mark.parametrize("name", ["qwen3.5", "gemma4"])
def test_so_it_is_with_each_kind_of_mtp_head(rig, tmp_path, monkeypatch, name):
    if name == "gemma4":
        folder, head = write_family(tmp_path / "target", name), str(tmp_path / "head")
        GemmaHead(load_target(folder)).save(head)
    else:
        folder, head = write_with_head(tmp_path, name), None
    speculation = SpeculativeConfig("mtp", head, **EAGER)
    plan = resolve(Config(str(folder), block_size=4, num_gpu_blocks_override=64, speculative_config=speculation))
    check_against_asking_at_each_node(lambda: LocalEngine(start_worker(plan, 1)), requests_of(rig), monkeypatch)


def test_chains_change_no_answer_and_a_step_drafts_them_once(rig, monkeypatch):
    monkeypatch.setattr(HostPlatform, "asynchronous", True)
    outputs = [output for seed in range(5000, 5060) for output in check_sameness(rig, seed)[0]]
    assert any(output.drafted_by[: output.accepted].count("model") > 2 for output in outputs)
    assert 0 < accepted(outputs) < drafted(outputs)

    engine, calls, draw = rig.engine(model="twin", ceiling=5, speculative={"tree_rows": 12}), [], CpuKernels.draw
    engine.scheduler.add([rig.request([5, 6], max_tokens=40, ignore_eos=True)])
    monkeypatch.setattr(HostPlatform, "synchronize", lambda _: calls.append("wait"))
    monkeypatch.setattr(CpuKernels, "draw", lambda *arguments: calls.append("draw") or draw(*arguments))
    for _ in range(4):
        calls.clear()
        (output,) = engine.step()
    assert calls == ["draw"] * 5 + ["wait"]
    assert output.accepted == 5
