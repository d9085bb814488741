"""Writes one choice of /v1/completions."""

from collections.abc import Sequence

from deployments.router.dialects.chunks import common_piece, join_common
from deployments.router.dialects.logprobs import PromptLogprobs, text_logprobs
from deployments.router.http.encoding import Json
from engine.protocol import Logprobs, Output, Request
from engine.text.events import Content, Event
from engine.text.prompts import Echo
from engine.text.stream import TextOffsets
from engine.vocabulary import Vocabulary


class CompletionWriter:
    def __init__(
        self,
        index: int,
        request: Request,
        vocabulary: Vocabulary,
        token_ids: bool,
        echo: Echo | None,
        prompt_logprobs: int | None,
    ) -> None:
        self._index = index
        self._request = request
        self._vocabulary = vocabulary
        self._token_ids = token_ids
        self._echoes = echo is not None
        self._echo = echo or Echo("", [])
        self._offsets = TextOffsets(vocabulary, request.stopping.skip_special_tokens, len(self._echo.text))
        self._prompt_logprobs = PromptLogprobs(vocabulary, request.prompt, prompt_logprobs)
        self._scored = 0  # prompt tokens whose logprobs have been told
        self._opened = False

    def openings(self) -> list[Json]:
        return []

    def piece(self, output: Output, events: Sequence[Event]) -> Json | None:
        text = "".join([event.text for event in events if isinstance(event, Content)])
        self._prompt_logprobs.add(output.prompt_logprobs)
        wants_logprobs = self._request.logprobs is not None
        has_details = output.prompt_logprobs or (output.tokens and (wants_logprobs or self._token_ids))
        if not (text or has_details or output.finish):
            return None
        logprobs = self._logprobs(output) if wants_logprobs else None
        piece = common_piece(self._index, output.tokens, output.finish, logprobs, self._token_ids)
        piece["text"] = text if self._opened else self._echo.text + text
        if self._token_ids and not self._opened:
            piece["prompt_token_ids"] = self._request.prompt
        self._opened = True
        return piece

    def join(self, pieces: Sequence[Json]) -> Json:
        choice = join_common(pieces) | {"text": "".join(piece["text"] for piece in pieces)}
        if self._token_ids:
            choice["prompt_token_ids"] = self._request.prompt
        return choice | self._prompt_logprobs.fields()

    def reply_fields(self) -> Json:
        return {}

    def _logprobs(self, output: Output) -> Json:
        of_prompt: list[Logprobs | None] = [None] if self._echoes and not self._opened else []
        if self._echoes:
            of_prompt += [each._replace(top=each.top[: self._request.logprobs]) for each in output.prompt_logprobs]
        scored = slice(self._scored, self._scored + len(of_prompt))
        self._scored = scored.stop
        return text_logprobs(
            self._vocabulary,
            self._request.prompt[scored] + output.tokens,
            [*of_prompt, *output.logprobs],
            self._echo.offsets[scored] + self._offsets.feed(output.tokens),
        )
