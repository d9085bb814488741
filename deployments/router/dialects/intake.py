"""Checks, renders and tokenizes requests. Every method may take long, and is meant to run on a thread."""

import uuid
from collections.abc import Callable
from dataclasses import replace

from deployments.router.dialects.chat_writer import ChatWriter
from deployments.router.dialects.choices import ChoiceBuilder, asked_tokens
from deployments.router.dialects.completion_writer import CompletionWriter
from deployments.router.dialects.constraints import answer_grammar
from deployments.router.dialects.conversation import offered_tools, render_conversation, thinking_stage
from deployments.router.dialects.job import ChoiceWriter, Job
from deployments.router.dialects.logprobs import token_name
from deployments.router.dialects.schemas.chat import ChatRequest, NamedTool
from deployments.router.dialects.schemas.completions import CompletionRequest
from deployments.router.dialects.schemas.generation import GenerationRequest, ModelRequest, StreamOptions
from deployments.router.dialects.schemas.tokens import DetokenizeRequest, TokenizeRequest
from deployments.router.http.encoding import Json
from deployments.router.http.errors import UnknownModel
from engine.errors import RequestError
from engine.grammar.spec import GrammarSpec
from engine.plan import Plan
from engine.text import thinking
from engine.text.chat import ChatTemplate
from engine.text.prompts import PromptEncoder
from engine.text.stream import TextRules
from engine.text.tools import Named, Tool, ToolCallParser, ToolChoice, pick_format, tools_grammar
from engine.vocabulary import Vocabulary

_TOKENIZE_LIMIT = 1 << 18  # past most contexts, since clients ask by how much a prompt is too long


class Intake:
    def __init__(self, plan: Plan, fitted_length: Callable[[], int | None] = lambda: None) -> None:
        self._fitted_length = fitted_length
        tokenizer = plan.tokenizer
        self.vocabulary = Vocabulary.from_tokenizer(tokenizer)
        self._plan = plan
        self._token_limit = max(plan.max_model_len, _TOKENIZE_LIMIT)
        self._encoder = PromptEncoder(tokenizer, self.vocabulary, plan.target.vocab)
        self._template = ChatTemplate(tokenizer)
        self._tool_format = pick_format(self._template.for_tools)
        self._choices = ChoiceBuilder(plan, self._encoder, self.max_model_len)
        self._thinks = thinking.can_think(self._template.plain)
        self._think_tags = self._special_tokens(thinking.OPENING + thinking.CLOSING)
        self._call_tags = self._special_tokens(self._tool_format.lead + self._tool_format.describe_calls([("", "")]))

    def max_model_len(self) -> int:
        return self._fitted_length() or self._plan.max_model_len

    def chat(self, body: ChatRequest) -> Job:
        self._check_generation(body)
        name = f"chatcmpl-{uuid.uuid4().hex}"
        tools, answer = offered_tools(body), answer_grammar(body)
        grammar = self._tools_grammar(body, tools, answer) if tools else answer
        text = render_conversation(body, self._template)
        stage = thinking_stage(body, text) if self._thinks else None
        if body.reasoning_effort == "none" and stage is thinking.Stage.THINKING and not body.continue_final_message:
            raise RequestError("The chat template makes the model think, so that cannot be off.", "reasoning_effort")
        if grammar and stage:
            grammar = thinking.after_thinking(grammar, stage, self._is_distinct(tools, answer))
        prompt = self._encoder.encode(text, body.add_special_tokens, self.max_model_len(), "messages")
        (choices,) = self._choices.build(body, [prompt], name)
        if tags := (self._think_tags if stage else ()) + (self._call_tags if tools else ()):
            choices = [replace(each, stopping=replace(each.stopping, shown_tokens=tags)) for each in choices]
        # Inside a document a tag's text is a value, and the grammar has counted it.
        drops_strays = bool(self._think_tags) and body.skip_special_tokens and answer is None and not tools
        rules = TextRules(self.vocabulary, choices[0].stopping)
        writers: dict[str, ChoiceWriter] = {}
        for index, choice in enumerate(choices):
            parser = ToolCallParser(self._tool_format, tools, has_answer=answer is not None) if tools else None
            thoughts = thinking.ThinkingParser(stage, drops_strays) if stage else None
            writers[choice.id] = ChatWriter(index, choice, rules, body.return_token_ids, thoughts, parser)
        object_name = "chat.completion.chunk" if body.stream else "chat.completion"
        extras = {"prompt_token_ids": prompt} if body.return_token_ids else {}
        return Job(name, object_name, _stream(body), [choices], writers, grammar, extras)

    def completion(self, body: CompletionRequest) -> Job:
        self._check_generation(body)
        name = f"cmpl-{uuid.uuid4().hex}"
        grammar = answer_grammar(body)
        prompts = self._choices.build(body, (self._prompt_tokens(prompt, body) for prompt in body.prompts), name)
        rules = TextRules(self.vocabulary, prompts[0][0].stopping)
        writers: dict[str, ChoiceWriter] = {}
        for prompt, choices in zip(body.prompts, prompts, strict=True):
            echo = self._encoder.echo(prompt, body.add_special_tokens) if body.echo else None
            for choice in choices:
                writers[choice.id] = CompletionWriter(len(writers), choice, rules, body.return_token_ids, echo)
        prompt_only = asked_tokens(body) == 0
        return Job(name, "text_completion", _stream(body), prompts, writers, grammar, prompt_only=prompt_only)

    def tokenize(self, body: TokenizeRequest) -> Json:
        self._check_model(body)
        text = render_conversation(body, self._template) if body.prompt is None else body.prompt
        param = "messages" if body.messages else "prompt"
        tokens = self._encoder.encode(text, body.add_special_tokens, self._token_limit, param)
        names = [token_name(self.vocabulary, token) for token in tokens] if body.return_token_strs else None
        return {"count": len(tokens), "max_model_len": self.max_model_len(), "tokens": tokens, "token_strs": names}

    def detokenize(self, body: DetokenizeRequest) -> Json:
        self._check_model(body)
        if len(body.tokens) > (limit := 2 * self._token_limit):  # more than /tokenize ever returns
            raise RequestError(f"There are {len(body.tokens)} tokens, and the limit is {limit}.", "tokens")
        self._encoder.check_ids(body.tokens, "tokens")
        return {"prompt": self._encoder.decode(body.tokens)}

    def _special_tokens(self, text: str) -> tuple[int, ...]:
        return tuple(token for token in self.vocabulary.encode(text) if token in self.vocabulary.special_ids)

    def _check_generation(self, body: GenerationRequest) -> None:
        self._check_model(body)
        if body.prediction:  # the worker tokenizes it, while every running request waits
            self._encoder.check_length(body.prediction.text, self.max_model_len(), "prediction")

    def _check_model(self, body: ModelRequest) -> None:
        if body.model and body.model not in self._plan.model_names:
            served = ", ".join(self._plan.model_names)
            raise UnknownModel(f"The model {body.model[:200]!r} does not exist. This server has: {served}.", "model")

    def _prompt_tokens(self, prompt: str | list[int], body: CompletionRequest) -> list[int]:
        if isinstance(prompt, str):
            return self._encoder.encode(prompt, body.add_special_tokens, self.max_model_len(), "prompt")
        return prompt

    def _tools_grammar(self, body: ChatRequest, tools: list[Tool], answer: GrammarSpec | None) -> GrammarSpec:
        choice: ToolChoice = "required" if body.tool_choice == "required" else "auto"
        if isinstance(body.tool_choice, NamedTool):
            choice = Named(body.tool_choice.function.name)
        markup = (thinking.OPENING, thinking.CLOSING) if self._think_tags else ()
        return tools_grammar(self._tool_format, tools, choice, body.parallel_tool_calls, answer, markup)

    def _is_distinct(self, tools: list[Tool], answer: GrammarSpec | None) -> bool:
        """Whether thinking cannot pass for a document or a call: JSON and a call's tag begin in another way."""
        is_json = answer is None or answer.as_part().get("type") == "json_schema"
        return is_json and (not tools or bool(self._tool_format.opening))


def _stream(body: GenerationRequest) -> StreamOptions | None:
    return body.stream_options if body.stream else None
