"""The router's side of compiling grammars: each once, several at a time, and none on the event loop."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable

from engine.errors import RequestError
from engine.grammar.cache import SizedCache
from engine.grammar.sandbox import Limits, Outcome, Sandbox, SandboxLost, Setup
from engine.grammar.spec import Compiled, GrammarSpec
from engine.vocabulary import Vocabulary

logger = logging.getLogger("forerun.grammar")


class GrammarCompiler:
    """`on_compiled` hears the seconds of every attempt. `seconds` and `memory_bytes` limit each one.

    A fork server starts with the first grammar that needs it, and ends after `idle_seconds` without one. GBNF has its
    own, so that schemas never wait for xgrammar's imports.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        on_compiled: Callable[[float], None],
        *,
        seconds: float = 10.0,
        memory_bytes: int = 2 << 30,
        cache_bytes: int = 256 << 20,
        concurrency: int = 4,
        idle_seconds: float = 30.0,
    ) -> None:
        self._setup = Setup(tuple(vocabulary.token_bytes), vocabulary.special_ids, Limits(seconds, memory_bytes))
        self._on_compiled = on_compiled
        self._cache: SizedCache[Compiled] = SizedCache(cache_bytes)
        self._slots = asyncio.Semaphore(concurrency)
        self._in_flight: dict[str, asyncio.Task[Compiled | RequestError]] = {}
        self._idle_seconds = idle_seconds
        self._sandboxes: dict[bool, Sandbox] = {}  # by whether it reads GBNF
        self._users: Counter[bool] = Counter()
        self._timers: dict[bool, asyncio.TimerHandle] = {}

    async def compile(self, spec: GrammarSpec) -> Compiled:
        """Raises `RequestError` for a spec that is wrong, cannot be enforced, or passes a limit."""
        result: Compiled | RequestError | None = self._cache.get(spec.key)
        if result is None:
            if spec.key not in self._in_flight:
                self._in_flight[spec.key] = asyncio.create_task(self._compile_once(spec))
            # Others may wait for the same grammar, so it outlives a caller that is cancelled.
            result = await asyncio.shield(self._in_flight[spec.key])
        if isinstance(result, RequestError):
            raise RequestError(str(result), result.param or spec.param)
        return Compiled(result.grammar, tuple(u._replace(param=u.param or spec.param) for u in result.unenforced))

    async def close(self) -> None:
        for task in self._in_flight.values():
            task.cancel()
        await asyncio.gather(*self._in_flight.values(), return_exceptions=True)
        self._in_flight.clear()
        for timer in self._timers.values():
            timer.cancel()
        for gbnf in list(self._sandboxes):
            self._discard(gbnf)

    async def _compile_once(self, spec: GrammarSpec) -> Compiled | RequestError:
        anonymous = GrammarSpec(spec.source, None)  # each caller blames its own field
        try:
            async with self._slots:
                result = await self._persist(anonymous)
                # A failure that no field is blamed for may be due to any of the schemas, or to all together.
                if isinstance(result, RequestError) and not result.param and (rest := anonymous.relaxed(str(result))):
                    result = await self._persist(rest)
        finally:
            del self._in_flight[spec.key]
        if isinstance(result, Compiled):
            self._cache.put(spec.key, result, len(result.grammar.serialized) + len(str(result.unenforced)))
        return result

    async def _persist(self, spec: GrammarSpec) -> Compiled | RequestError:
        try:
            result, seconds = await self._attempt(spec)
        except SandboxLost:
            logger.warning("The process that compiles grammars was lost; starting another.")
            result, seconds = await self._attempt(spec)
        self._on_compiled(seconds)
        return result

    async def _attempt(self, spec: GrammarSpec) -> Outcome:
        gbnf = spec.may_hold_gbnf
        if timer := self._timers.pop(gbnf, None):
            timer.cancel()
        if gbnf not in self._sandboxes:
            self._sandboxes[gbnf] = Sandbox(self._setup._replace(reads_gbnf=gbnf))
        sandbox = self._sandboxes[gbnf]
        self._users[gbnf] += 1
        try:
            return await sandbox.compile(spec)
        except SandboxLost:
            if self._sandboxes.get(gbnf) is sandbox:
                self._discard(gbnf)
            raise
        finally:
            self._users[gbnf] -= 1
            if not self._users[gbnf]:
                self._timers[gbnf] = asyncio.get_running_loop().call_later(self._idle_seconds, self._discard, gbnf)

    def _discard(self, gbnf: bool) -> None:
        if sandbox := self._sandboxes.pop(gbnf, None):
            sandbox.close()
