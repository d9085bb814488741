"""What is known of a request once it has passed its checks. It keeps none of the body that it does not need."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from deployments.router.dialects.decoding import ChoiceDecoder
from deployments.router.dialects.usage import Tally
from deployments.router.http.encoding import Json
from engine.grammar.spec import Compiled, GrammarSpec, Unenforced
from engine.protocol import Output, Request
from engine.text.events import Event


@dataclass(frozen=True)
class Work:
    """What the engine is to do, and how its outputs are read."""

    prompts: Sequence[Sequence[Request]]  # the choices of each
    decoders: Mapping[str, ChoiceDecoder]  # by request id
    grammar: GrammarSpec | None  # still to be compiled
    unenforced: Sequence[Unenforced] = ()
    prompt_only: bool = False  # `max_tokens` is 0

    def compiled(self, compiled: Compiled) -> "Work":
        prompts = [[replace(choice, grammar=compiled.grammar) for choice in choices] for choices in self.prompts]
        return replace(self, prompts=prompts, grammar=None, unenforced=compiled.unenforced)


class Writer(Protocol):
    """One reply in one dialect. The whole reply is made of the same pieces as the stream, so the two cannot differ."""

    def add(self, output: Output, events: Sequence[Event], tally: Tally) -> bytes:
        """What a stream says of an output, which the tally has counted. Empty if the reply is not streamed."""

    def end(self, tally: Tally) -> bytes:
        """The end of a stream."""

    def fail(self, error: Exception, tally: Tally) -> bytes:
        """The end of a stream that breaks off."""

    def whole(self, tally: Tally) -> Json:
        """The reply that is not streamed."""


@dataclass(frozen=True)
class Job:
    work: Work
    writer: Writer
    stream: bool
