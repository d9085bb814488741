import asyncio
import os
import subprocess
import sys

import psutil
import pytest

from engine.errors import RequestError
from engine.grammar.cache import SizedCache
from engine.grammar.compiler import GrammarCompiler
from engine.grammar.spec import from_ebnf, from_json_schema, from_regex, from_structure
from test_support.grammars import accepts

# The value makes the pattern backtrack for ever, and every count of members needs rules of its own.
ENDLESS = from_json_schema({"enum": ["a" * 80 + "b"], "pattern": "^(a+)+$"}, "slow")
COUNTED = ({"properties": {f"{group}.{n}": {} for n in range(100)}, "maxProperties": 90} for group in range(300))
SWELLING = from_json_schema({"prefixItems": list(COUNTED)}, "large")


class Session:
    """A compiler on an event loop of its own, and the processes behind it."""

    def __init__(self, playground, **limits):
        self.attempts = []
        self.compiler = GrammarCompiler(playground.vocabulary, self.attempts.append, **limits)
        self._runner = asyncio.Runner()
        self.run = self._runner.run
        self._strangers = set(psutil.Process().children())
        self.run(self.compiler.compile(from_regex("warm", None)))

    def server(self):
        (server,) = set(psutil.Process().children()) - self._strangers
        return server

    async def begin(self, spec):
        """The task that waits for the spec, and the process that compiles it."""
        before = set(self.server().children())
        task = asyncio.create_task(self.compiler.compile(spec))
        while not (children := set(self.server().children()) - before):
            await asyncio.sleep(0.02)
        return task, children.pop()

    def close(self):
        self.run(self.compiler.close())
        self._runner.close()


@pytest.fixture(scope="module")
def session(playground):
    session = Session(playground, seconds=120, memory_bytes=32 << 20)
    yield session
    session.close()


def assert_ends(process):
    async def ended():
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            await asyncio.sleep(0.02)

    try:
        asyncio.run(asyncio.wait_for(ended(), 60))
    except psutil.NoSuchProcess:
        return


def test_equal_specs_are_compiled_once_even_if_a_caller_gives_up(session, playground):
    async def scenario():
        callers = [asyncio.create_task(session.compiler.compile(from_regex("a+", field))) for field in "xyz"]
        await asyncio.sleep(0)
        callers[0].cancel()
        return [*await asyncio.gather(*callers[1:]), await session.compiler.compile(from_regex("a+", "x"))]

    session.attempts.clear()
    ((grammar, _),) = set(session.run(scenario()))
    assert len(session.attempts) == 1
    assert accepts(playground.matchers, grammar, b"aaa")


def test_each_caller_blames_its_own_field(session):
    async def scenario():
        calls = (session.compiler.compile(from_regex("(", field)) for field in "xy")
        return await asyncio.gather(*calls, return_exceptions=True)

    assert [refusal.param for refusal in session.run(scenario())] == ["x", "y"]


def test_a_slow_grammar_holds_up_no_other_and_its_crash_is_a_refusal(session):
    async def scenario():
        slow, child = await session.begin(ENDLESS)
        await session.compiler.compile(from_regex("b+", "regex"))
        assert not slow.done()
        child.kill()
        with pytest.raises(RequestError, match="crashed"):
            await slow
        await session.compiler.compile(from_regex("c+", "regex"))

    session.run(scenario())


def test_a_grammar_that_swells_is_refused(session):
    with pytest.raises(RequestError, match="memory") as refusal:
        session.run(session.compiler.compile(SWELLING))
    assert refusal.value.param == "large"


def test_an_expendable_schema_that_kills_the_compiler_is_waived(session, playground):
    slow = ENDLESS.as_part() | {"expendable": True, "strict": False, "within": {"type": "string"}}

    async def scenario():
        task, child = await session.begin(from_structure(slow, "tools"))
        child.kill()
        return await task

    grammar, (waived,) = session.run(scenario())
    assert (waived.param, waived.keyword, "crashed" in waived.reason) == ("slow", "*", True)
    assert [accepts(playground.matchers, grammar, text) for text in (b'"x"', b"1")] == [True, False]


def test_a_lost_fork_server_is_replaced(session):
    lost = session.server()
    lost.kill()
    session.run(session.compiler.compile(from_regex("d+", "regex")))
    assert session.server() != lost


def test_a_compile_is_ended_at_the_time_limit_and_closing_ends_the_rest(playground):
    async def scenario():
        slow, child = await session.begin(ENDLESS)
        with pytest.raises(RequestError, match="more than 1 s"):
            await slow
        return child

    session = Session(playground, seconds=1)
    server = session.server()
    try:
        assert_ends(session.run(scenario()))
    finally:
        session.close()
    assert_ends(server)


def test_a_fork_server_runs_only_while_it_is_needed_and_only_gbnf_loads_torch(playground):
    async def scenario():
        assert not servers()
        await compiler.compile(from_json_schema({}, None))
        (light,) = servers()
        assert not any("torch" in each.path for each in light.memory_maps())
        while servers():
            await asyncio.sleep(0.02)
        await compiler.compile(from_ebnf('root ::= "a"', None))
        assert len(servers()) == 1
        await compiler.close()

    def servers():
        return set(psutil.Process().children()) - strangers

    strangers = set(psutil.Process().children())
    compiler = GrammarCompiler(playground.vocabulary, lambda seconds: None, idle_seconds=0.01)
    asyncio.run(asyncio.wait_for(scenario(), 120))


ORPHANING = """
import asyncio, sys, time
from engine.grammar.sandbox import Limits, Sandbox, Setup
from engine.grammar.spec import from_regex
sandbox = Sandbox(Setup([b"a", b"</s>"], [1], Limits(60, 1 << 30)))
asyncio.run(sandbox.compile(from_regex("a", None)))
print(bool({"xgrammar", "llguidance", "torch"} & sys.modules.keys()), flush=True)
time.sleep(600)
"""


def test_the_router_imports_no_grammar_library_and_takes_the_fork_server_with_it():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen([sys.executable, "-c", ORPHANING], stdout=subprocess.PIPE, env=environment) as router:
        try:
            assert router.stdout.readline() == b"False\n"
            (server,) = psutil.Process(router.pid).children()
        finally:
            router.kill()
    assert_ends(server)


def test_the_cache_drops_what_was_used_longest_ago_to_stay_within_its_size():
    cache = SizedCache(10)
    cache.put("a", 1, size=4)
    cache.put("b", 2, size=4)
    cache.get("a")
    cache.put("c", 3, size=4)
    cache.put("huge", 4, size=11)
    assert [cache.get(key) for key in ("a", "b", "c", "huge")] == [1, None, 3, None]
