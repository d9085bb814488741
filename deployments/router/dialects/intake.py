"""Checks, renders and tokenizes requests. Every method may take long, and is meant to run on a thread."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from deployments.router.dialects.choices import ChoiceBuilder
from deployments.router.dialects.decoding import ChoiceDecoder
from deployments.router.dialects.job import Work
from deployments.router.dialects.params import GenerationParams
from deployments.router.http.errors import UnknownModel
from engine.errors import RequestError
from engine.plan import Plan
from engine.protocol import Request, ThinkingBudget
from engine.text.chat_format import ChatFormat, Prepared
from engine.text.conversation import Conversation
from engine.text.prompts import PromptEncoder
from engine.text.stream import TextRules
from engine.vocabulary import Vocabulary

_TOKENIZE_LIMIT = 1 << 18  # past most contexts, since clients ask by how much a prompt is too long


class Intake:
    def __init__(self, plan: Plan, fitted_length: Callable[[], int | None] = lambda: None) -> None:
        self.model = plan.model_names[0]
        self.vocabulary = Vocabulary.from_tokenizer(plan.tokenizer)
        self.encoder = PromptEncoder(plan.tokenizer, self.vocabulary, plan.target.vocab)
        self.chat_format = ChatFormat(plan.tokenizer, self.vocabulary, plan.config)
        self.token_limit = max(plan.max_model_len, _TOKENIZE_LIMIT)  # of a text that need not fit the context
        self._plan = plan
        self._fitted_length = fitted_length
        self._choices = ChoiceBuilder(plan, self.vocabulary, self.encoder, self.max_model_len)

    def max_model_len(self) -> int:
        return self._fitted_length() or self._plan.max_model_len

    def check_model(self, name: str | None) -> None:
        if name and name not in self._plan.model_names:
            served = ", ".join(self._plan.model_names)
            raise UnknownModel(f"The model {name[:200]!r} does not exist. This server has: {served}.", "model")

    def converse(self, conversation: Conversation, params: GenerationParams) -> Work:
        try:
            prepared = self.chat_format.prepare(conversation, params.answer, params.options.skip_special_tokens)
        except RequestError as error:
            error.param = error.param and params.field_name(error.param)
            raise
        (built,) = self._choices.build(params, [self._encoded(prepared.prompt, params)])
        choices = [_in_format(choice, prepared, params.thinking_budget) for choice in built]
        rules = TextRules(self.vocabulary, choices[0].stopping)
        may_think = prepared.marks is not None
        decoders = {choice.id: ChoiceDecoder(rules, prepared.new_parser(), may_think) for choice in choices}
        return Work([choices], decoders, prepared.grammar)

    def complete(self, prompts: Sequence[str | list[int]], params: GenerationParams) -> Work:
        encoded = (self._encoded(prompt, params) if isinstance(prompt, str) else prompt for prompt in prompts)
        built = self._choices.build(params, encoded)
        rules = TextRules(self.vocabulary, built[0][0].stopping)
        decoders = {choice.id: ChoiceDecoder(rules) for choices in built for choice in choices}
        return Work(built, decoders, params.answer, prompt_only=params.max_tokens == 0)

    def tokenize(self, prompt: str | Conversation, add_special_tokens: bool = False) -> list[int]:
        if isinstance(prompt, str):
            return self.encoder.encode(prompt, add_special_tokens, self.token_limit, "prompt")
        return self.encoder.encode(self.chat_format.render(prompt), add_special_tokens, self.token_limit, "messages")

    def _encoded(self, text: str, params: GenerationParams) -> list[int]:
        limit = self.max_model_len() if params.options.truncate_prompt_tokens is None else self.token_limit
        return self.encoder.encode(text, params.add_special_tokens, limit, params.field_name("messages"))


def _in_format(choice: Request, prepared: Prepared, thinking_tokens: int | None) -> Request:
    budget = None
    if (marks := prepared.marks) and thinking_tokens is not None and thinking_tokens >= 0:
        budget = ThinkingBudget(thinking_tokens, "" if marks.is_open else marks.opening, marks.closing)
    stopping = replace(choice.stopping, shown_tokens=prepared.shown_tokens)
    return replace(choice, stopping=stopping, thinking_budget=budget)
