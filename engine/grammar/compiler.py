"""The router's side of compiling grammars: each once, several at a time, and none on the event loop."""

import asyncio
import logging
from collections.abc import Callable, Collection

from engine.errors import RequestError
from engine.grammar.cache import SizedCache
from engine.grammar.sandbox import Limits, Outcome, Sandbox, SandboxLost, Setup
from engine.grammar.spec import GrammarSpec
from engine.protocol import Grammar
from engine.vocabulary import Vocabulary

logger = logging.getLogger("forerun.grammar")


class GrammarCompiler:
    """`on_compiled` hears the seconds of every attempt. `seconds` and `memory_bytes` limit each one."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        eos_ids: Collection[int],
        on_compiled: Callable[[float], None],
        *,
        seconds: float = 10.0,
        memory_bytes: int = 2 << 30,
        cache_bytes: int = 256 << 20,
        concurrency: int = 4,
    ) -> None:
        limits = Limits(seconds, memory_bytes)
        self._setup = Setup(tuple(vocabulary.token_bytes), vocabulary.special_ids, tuple(eos_ids), limits)
        self._on_compiled = on_compiled
        self._cache: SizedCache[Grammar] = SizedCache(cache_bytes)
        self._slots = asyncio.Semaphore(concurrency)
        self._in_flight: dict[str, asyncio.Task[Grammar | RequestError]] = {}
        self._sandbox: Sandbox | None = None

    async def start(self) -> None:
        """Begin to warm up, and return at once."""
        self._running_sandbox()

    async def compile(self, spec: GrammarSpec) -> Grammar:
        """Raises `RequestError` for a spec that is wrong, cannot be enforced, or passes a limit."""
        if grammar := self._cache.get(spec.key):
            return grammar
        if spec.key not in self._in_flight:
            self._in_flight[spec.key] = asyncio.create_task(self._compile_once(spec))
        # Others may wait for the same grammar, so it outlives a caller that is cancelled.
        result = await asyncio.shield(self._in_flight[spec.key])
        if isinstance(result, RequestError):
            raise RequestError(str(result), result.param or spec.param)
        return result

    async def close(self) -> None:
        for task in self._in_flight.values():
            task.cancel()
        await asyncio.gather(*self._in_flight.values(), return_exceptions=True)
        self._in_flight.clear()
        if self._sandbox:
            self._discard(self._sandbox)

    async def _compile_once(self, spec: GrammarSpec) -> Grammar | RequestError:
        anonymous = GrammarSpec(spec.source, None)  # each caller blames its own field
        try:
            async with self._slots:
                try:
                    result, seconds = await self._attempt(anonymous)
                except SandboxLost:
                    logger.warning("The process that compiles grammars was lost; starting another.")
                    result, seconds = await self._attempt(anonymous)
        finally:
            del self._in_flight[spec.key]
        self._on_compiled(seconds)
        if isinstance(result, Grammar):
            self._cache.put(spec.key, result, len(result.serialized))
        return result

    async def _attempt(self, spec: GrammarSpec) -> Outcome:
        sandbox = self._running_sandbox()
        try:
            return await sandbox.compile(spec)
        except SandboxLost:
            self._discard(sandbox)
            raise

    def _running_sandbox(self) -> Sandbox:
        if self._sandbox is None:
            self._sandbox = Sandbox(self._setup)
        return self._sandbox

    def _discard(self, sandbox: Sandbox) -> None:
        sandbox.close()
        if self._sandbox is sandbox:
            self._sandbox = None
