"""What is known of a request once it has passed its checks. It keeps none of the body that it does not need."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from deployments.router.dialects.schemas.generation import StreamOptions
from deployments.router.http.encoding import Json
from engine.grammar.spec import Compiled, GrammarSpec
from engine.protocol import Output, Request


class ChoiceWriter(Protocol):
    def openings(self) -> list[Json]:
        """The pieces that announce the choice in a stream."""

    def piece(self, output: Output) -> Json | None:
        """What the output adds, as a choice of a stream's chunk; None if there is nothing to tell yet."""

    def join(self, pieces: Sequence[Json]) -> Json:
        """All the pieces, as a choice of an unstreamed reply."""


@dataclass(frozen=True)
class Job:
    id: str
    object_name: str  # of the reply, or of its chunks
    stream: StreamOptions | None
    prompts: Sequence[Sequence[Request]]  # the choices of each
    writers: dict[str, ChoiceWriter]  # by request id, in the order of the reply's choices
    grammar: GrammarSpec | None  # still to be compiled
    extras: Json = field(default_factory=dict)  # further fields of the first chunk, or of the whole reply
    prompt_only: bool = False  # `max_tokens` is 0

    def compiled(self, compiled: Compiled) -> "Job":
        prompts = [[replace(choice, grammar=compiled.grammar) for choice in choices] for choices in self.prompts]
        waived = {"unenforced": [each._asdict() for each in compiled.unenforced]} if compiled.unenforced else {}
        return replace(self, prompts=prompts, grammar=None, extras=self.extras | waived)
