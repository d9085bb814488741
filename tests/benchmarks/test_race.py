import asyncio
import json
import re
import signal
import sys

import psutil
import pytest

from benchmarks import contest, lockstep, race, sizes, worst_cases
from benchmarks.results import Results
from benchmarks.rows import THROUGHPUT, Goal, Lane, Prompts, Row
from benchmarks.runner import Tally, take_turns
from benchmarks.servers import Servers, Setting, forerun
from deployments.cli.bench.client import Timing
from deployments.cli.bench.traffic import Played, Run
from deployments.cli.bench.workloads import WORKLOADS
from test_support.models import write_tiny_model

SERVE = "import sys, test_support.fake_openai as fake; fake.FakeOpenAI(int(sys.argv[-1])).serve_forever()"


def fake(name):
    return Setting(name, (sys.executable, "-c", SERVE, name))


def fakes_alive():
    return {child.cmdline()[3]: child for child in psutil.Process().children() if SERVE in child.cmdline()}


@pytest.fixture
def signals_restored(monkeypatch):
    monkeypatch.setattr(sys, "unraisablehook", sys.unraisablehook)
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)


def test_only_the_server_whose_turn_it_is_runs(tmp_path):
    async def take_turns():
        for name in ("one", "two", "one"):
            async with servers.turn(fake(name)):
                running = {key for key, child in fakes_alive().items() if child.status() != psutil.STATUS_STOPPED}
                assert running == {name}

    servers = Servers(tmp_path)
    try:
        asyncio.run(take_turns())
    finally:
        servers.keep_only(())
    assert not fakes_alive()
    assert servers.footprints["two"].peak_bytes > 1e6


@pytest.mark.usefixtures("signals_restored")
def test_a_contest_alternates_and_outlives_a_server_that_does_not_start(tmp_path, capsys):
    on, off = Lane("on", fake("one")), Lane("off", fake("one"), {"num_speculative_tokens": 0})
    broken = Lane("broken", Setting("broken", (sys.executable, "-c", "pass")))
    row = Row("chat", Prompts(2).of("chat"), THROUGHPUT, [Goal(on, [off], 1, exact=True), Goal(on, [broken], 1)])
    assert contest.run("title", [row], tmp_path) == 1
    turns = [line.split(", ")[2].split(":")[0] for line in capsys.readouterr().err.splitlines() if "wave" in line]
    assert turns == ["on", "off", "broken", "broken", "off", "on"]
    [verdict] = json.loads((tmp_path / "results.json").read_text())["rows"][0]["verdicts"]
    assert (verdict["against"], verdict["identical"]) == ("off", True)
    assert "broken: A server did not start" in (tmp_path / "results.md").read_text()
    assert (tmp_path / "results.png").exists()
    assert not fakes_alive()


def test_the_fastest_rival_that_ran_every_wave_is_the_one_to_beat():
    ours, plain, slow, quick = (Lane(name, fake(name)) for name in ("ours", "plain", "slow", "quick"))
    results = Results(Row("row", [], THROUGHPUT, [Goal(ours, [plain, slow, quick], 1), Goal(ours, [plain], 1)]))

    def record(**speeds):
        for name, tokens in speeds.items():
            results.runs[name].append(Run([Played([Timing(0.1, 1, 2, 5, tokens, ("a",), ("stop",), {})])], 1))

    record(ours=60, plain=10, slow=25, quick=40)
    assert results.outpaced() == [slow]
    record(ours=30, plain=10, quick=20)
    record(ours=20, plain=10, quick=10)
    verdicts = [(verdict.against, verdict.ratio, verdict.spread) for verdict in results.verdicts()]
    assert verdicts == [("quick", 1.5, (1.5, 2)), ("plain", 3, (2, 6))]


def test_the_last_prompts_are_used_unless_others_are_asked_for():
    def messages(waves):
        return [episode.body["messages"] for wave in waves for episode in wave]

    every = messages([WORKLOADS["chat"]()])
    assert messages(Prompts(3).of("chat", 16)) == every[-48:]
    assert messages(Prompts(2, first=1).of("chat")) == every[1:3]


def test_only_the_predicting_lane_of_the_race_sends_a_prediction():
    [row] = race.make_rows(race.parse_arguments(["--peers", "--rows", "edit"]))
    assert [lane.name for lane in row.lanes if "prediction" in lane.adapt(row.waves[0])[0].body] == [
        "forerun, prediction"
    ]


def test_every_row_can_be_made_and_its_lanes_differ_in_name(tmp_path):
    files = [word for flag in ("--llama-server", "--gguf", "--draft-gguf") for word in (flag, __file__)]
    tiny = str(write_tiny_model(tmp_path / "tiny"))
    rows = race.make_rows(race.parse_arguments(files))
    rows += worst_cases.make_rows(
        worst_cases.parse_arguments(["--context", "100", "--draft-model", tiny]), tmp_path / "draft"
    )
    rows += sizes.make_rows(sizes.parse_arguments([*files, "--vllm-python", __file__]))
    assert len(rows) == len(race.ROWS) + len(worst_cases.ROWS) + 3 * len(sizes.ROWS)
    for row in rows:
        assert all(lane in row.lanes for goal in row.goals for lane in (goal.lane, *goal.against))


def test_the_control_in_lockstep_drafts_nothing(tmp_path, capsys):
    tiny = str(write_tiny_model(tmp_path, max_position_embeddings=2048))
    assert lockstep.main(["--model", tiny, "--rows", "control", "--waves", "2", "--max-tokens", "6"]) == 0
    assert re.search(r"\| 2 \| [\d.]+× \|.*\| 0 of 0 \| yes \|$", capsys.readouterr().out)


@pytest.mark.parametrize(("fields", "same"), [({}, True), ({"temperature": 2}, False)])
def test_lockstep_counts_drafts_and_notices_another_answer(tmp_path, capsys, fields, same):
    tiny = str(write_tiny_model(tmp_path, max_position_embeddings=2048))
    on = Lane("on", forerun("on", tiny, "--speculative-config", '{"adaptive": false}'), fields)
    off = Lane("off", forerun("off", tiny, "--speculative-config", '{"method": "none"}'))
    row = Row("row", Prompts(1).of("chat", max_tokens=12, ignore_eos=True), THROUGHPUT, [Goal(on, [off], 1)])
    assert lockstep.measure(row) == same
    assert re.search(rf" of [1-9]\d* \| {'yes' if same else 'NO'} \|$", capsys.readouterr().out)


def test_in_lockstep_the_engine_that_has_had_less_time_goes_next():
    class Scripted:
        def __init__(self, name, steps):
            self.name, self.busy, self.tally = name, steps, Tally()

        def take_turn(self):
            order.append(self.name)
            self.tally.seconds += self.busy.pop(0)

    order = []
    take_turns([Scripted("a", [5, 1, 1]), Scripted("b", [2, 2, 4, 1, 1])])
    assert "".join(order) == "abbbaabb"
