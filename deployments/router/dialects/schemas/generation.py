"""The request fields that several dialects share."""

from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import Field, ModelWrapValidatorHandler, StrictBool, StrictInt, model_validator

from deployments.router.dialects.schemas.base import Fields, Items, at_most, refusal
from deployments.router.http.caller import ID_PATTERN

MAX_CHOICES = 64
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 4096
MAX_LISTED_TOKENS = 1024
MAX_TOP_LOGPROBS = 20
MAX_LOGPROB_TOKENS = 128
MAX_BAD_WORDS = 256
MAX_WORD_CHARACTERS = 256
MAX_MESSAGES = 1 << 15
MAX_TOOLS = 512
NO_EFFECT = "Accepted, and changes nothing."
# Chat's fields that responses and messages lack or spell otherwise, each with the values that ask for nothing.
CHAT_ONLY: Mapping[str, tuple[object, ...]] = {
    **dict.fromkeys(("guided_choice", "guided_grammar", "guided_json", "guided_regex", "response_format"), ()),
    "logprob_token_ids": ([],),
    "logprobs": (False,),
    "max_completion_tokens": (),
    "n": (1,),
    "prompt_logprobs": (),
    "reasoning_effort": (),
    "return_token_ids": (False,),
    "top_logprobs": (0,),
}

Int32 = Annotated[int, Field(ge=-(2**31), lt=2**31)]
Count = Annotated[int, Field(ge=0, lt=2**31)]
Bias = Annotated[float, Field(ge=-100, le=100)]
StopString = Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]
Stops = Annotated[Items[StopString], Field(max_length=MAX_STOPS)]
Word = Annotated[str, Field(max_length=MAX_WORD_CHARACTERS)]
ToolName = Annotated[str, Field(min_length=1, max_length=256)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
TextType = Literal["text", "input_text", "output_text"]
JsonSchema = dict[str, Any] | str | StrictBool


class TextPart(Fields):
    type: TextType
    text: str
    annotations: Any = Field(None, description=NO_EFFECT)
    logprobs: Any = Field(None, description=NO_EFFECT)
    cache_control: Any = Field(None, description=NO_EFFECT)

    @model_validator(mode="before")
    @classmethod
    def _refuse_media(cls, data: Any) -> Any:
        if isinstance(data, dict) and isinstance(kind := data.get("type"), str) and kind not in get_args(TextType):
            raise refusal(f"Only text parts are supported, not {kind[:40]!r}", "type")
        return data


Text = str | Items[TextPart]


def join_parts(text: Text, separator: str) -> str:
    return text if isinstance(text, str) else separator.join(part.text for part in text)


class Prediction(Fields):
    type: Literal["content"] = "content"
    content: Text

    @cached_property
    def text(self) -> str:
        return join_parts(self.content, "")


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class NamedSchema(Fields):
    name: str = ""
    description: str = ""
    definition: JsonSchema = Field(alias="schema")
    strict: bool = Field(False, description="Refuse a schema that cannot be enforced in full.")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: NamedSchema | None = None
    format: dict[str, Any] | None = Field(default=None, description="Of a structural tag.")
    structures: Items[Any] | None = Field(default=None, description="Of a structural tag in the older spelling.")
    triggers: Items[str] | None = None

    @model_validator(mode="after")
    def _match_type(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise refusal("It must be given if the type is json_schema, and only then", "json_schema")
        return self


class StructuredOutputs(Fields):
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "disable_additional_properties": (False,),
        "disable_any_whitespace": (True, False),  # whitespace is always fixed, which suits both
        "whitespace_pattern": (),
    }

    json_schema: JsonSchema | None = Field(default=None, alias="json")
    regex: str | None = None
    choice: Items[str] | None = None
    grammar: str | None = None
    json_object: bool = False
    structural_tag: dict[str, Any] | str | None = None

    @model_validator(mode="wrap")
    @classmethod
    def _catch_misspelling(cls, data: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        """Ignoring the only field would leave the answer free, though the client relies on its shape."""
        options = handler(data)
        if isinstance(data, dict) and not options.model_fields_set:
            for name in data.keys() - cls.unsupported.keys():
                if data[name] is not None:
                    raise refusal("Give one of json, regex, choice, grammar, json_object and structural_tag", name)
        return options


class ModelRequest(Fields):
    model: str | None = None


class Options(ModelRequest):
    """What every dialect takes, under vLLM's names."""

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "allowed_token_ids": (),
        "best_of": (1,),
        "guided_whitespace_pattern": (),
        "kv_transfer_params": (),
        "length_penalty": (1,),
        "logits_processors": ([],),
        "return_tokens_as_token_ids": (False,),
        "structural_tag": (),
        "use_beam_search": (False,),
    }

    seed: int | None = None
    temperature: float | None = Field(None, ge=0, le=1e6)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31, description="0 and -1 keep all tokens.")
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=1e-3, le=1e3)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    logit_bias: Annotated[dict[int, Bias], at_most(MAX_LISTED_TOKENS)] = Field({}, max_length=MAX_LISTED_TOKENS)
    bad_words: Items[Word] = Field([], max_length=MAX_BAD_WORDS)

    min_tokens: Count = 0
    ignore_eos: bool = False
    stop: StopString | Stops = Field([])
    stop_token_ids: Items[StrictInt] = Field([], max_length=MAX_LISTED_TOKENS)
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True

    truncate_prompt_tokens: int | None = Field(None, ge=-1, description="Keep so many. -1 keeps as many as fit.")
    truncation_side: Literal["left", "right"] = Field("left", description="The side that is cut off.")

    stream: bool = False
    request_id: str | None = Field(None, pattern=ID_PATTERN, coerce_numbers_to_str=True)
    structured_outputs: StructuredOutputs = StructuredOutputs()

    prediction: Prediction | None = None
    num_speculative_tokens: Count | None = Field(None, description="This request's longest draft; 0 drafts nothing.")
    cache_salt: str = Field("", max_length=1024)
    priority: Int32 = Field(0, description="Lower goes first.")
    user: str = Field("", description=NO_EFFECT)
    metadata: Any = Field(None, description=NO_EFFECT)
    prompt_cache_key: Any = Field(None, description=NO_EFFECT)


class ThinkingOptions(Options):
    """What every dialect of conversations takes."""

    chat_template_kwargs: dict[str, Any] = Field({})
    thinking_token_budget: int | None = Field(None, ge=-1, lt=2**31, description="-1 sets no limit.")
    include_reasoning: bool = True


class GenerationRequest(Options):
    """What chat and completions share."""

    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    prompt_logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS, description="How many alternatives.")
    logprob_token_ids: Items[StrictInt] = Field([], max_length=MAX_LOGPROB_TOKENS)

    response_format: ResponseFormat = ResponseFormat(type="text")
    guided_json: JsonSchema | None = None
    guided_regex: str | None = None
    guided_choice: Items[str] | None = None
    guided_grammar: str | None = None

    @model_validator(mode="after")
    def _match_stream(self) -> Self:
        if "stream_options" in self.model_fields_set and not self.stream:
            raise refusal("It needs stream to be true", "stream_options")
        if self.prompt_logprobs is not None and self.stream:
            raise refusal("It needs stream to be false", "prompt_logprobs")
        return self
