"""The ways in which models mark their thinking, and where a prompt leaves a reply."""

import re
from dataclasses import dataclass
from enum import Enum, auto


class Stage(Enum):
    """Where a reply stands."""

    BEFORE = auto()  # it may open the tag
    THINKING = auto()
    ANSWERING = auto()


@dataclass(frozen=True)
class ThinkingFormat:
    name: str
    parsers: tuple[str, ...]  # vLLM's names for it
    sign: str  # a pattern that is found in its chat templates
    opening: str
    closing: str
    gap: str = ""  # line feeds between the closing tag and the answer
    unswitched: bool = False  # its models think whatever their template is told
    as_block: bool = False  # the template takes earlier thinking as a block of the content
    takes_asides: bool = False  # the template has no place for text before a call but the thinking
    wrappers: tuple[str, ...] = ()  # tags around a free answer, which are no part of it
    # In Harmony every part of a reply has a header, and all but the last end with `closing`.
    answer_headers: tuple[str, ...] = ()
    aside_header: str = ""  # of a text for the user, before a call
    reserved: tuple[str, ...] = ()  # no part holds these

    @property
    def tags(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.opening, self.closing, *self.answer_headers, self.aside_header)))

    def first_stage(self, prompt: str, continued: str | None) -> Stage:
        """Where the `prompt` leaves the reply. `continued` is the text of a message that the reply carries on."""
        if continued:
            is_open = continued.rfind(self.opening) > continued.rfind(self.closing)
            return Stage.THINKING if is_open else Stage.ANSWERING
        end = prompt.rstrip()
        if end.endswith(self.opening.rstrip()):
            return Stage.THINKING
        # Harmony's closing also ends every prompt.
        closed = (self.opening + self.closing, *self.answer_headers) if self.answer_headers else (self.closing,)
        return Stage.ANSWERING if end.endswith(closed) else Stage.BEFORE


THINK = ThinkingFormat(
    "think",
    (
        *("deepseek_r1", "deepseek_v3", "deepseek_v4", "deepseek_v41", "glm45", "glm47", "granite_thinking_parser"),
        *("holo2", "kimi_k2", "mimo", "minimax_m2", "nemotron_v3", "olmo3", "qwen3", "step3", "step3p5"),
    ),
    "</?think>",
    "<think>",
    "</think>",
    gap="\n\n",
)
HARMONY = ThinkingFormat(
    "harmony",
    ("openai_gptoss",),
    r"<\|channel\|>analysis<\|message\|>",
    "<|channel|>analysis<|message|>",
    "<|end|><|start|>assistant",
    unswitched=True,
    takes_asides=True,
    answer_headers=("<|channel|>final<|message|>", "<|channel|>final <|constrain|>json<|message|>"),
    aside_header="<|channel|>commentary<|message|>",
    reserved=("<|end|>", "<|start|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|call|>"),
)
GEMMA4 = ThinkingFormat(
    "gemma4", ("gemma4",), r"<\|channel>thought", "<|channel>thought\n", "<channel|>", takes_asides=True
)
MISTRAL = ThinkingFormat("mistral", ("mistral",), r"\[THINK\]", "[THINK]", "[/THINK]", unswitched=True, as_block=True)

# The first row whose sign is found in the chat template wins.
FORMATS = (
    HARMONY,
    GEMMA4,
    MISTRAL,
    ThinkingFormat("seed_oss", ("seed_oss",), "<seed:think>", "<seed:think>", "</seed:think>", unswitched=True),
    ThinkingFormat(
        "granite",
        ("granite",),
        "Here is my thought process:",
        "Here is my thought process:",
        "Here is my response:",
        gap="\n\n",
    ),
    ThinkingFormat(
        "granite_3.3",
        ("granite",),
        "<think></think>.*<response></response>",
        "<think>",
        "</think>",
        gap="\n\n",
        wrappers=("<response>", "</response>"),
    ),
    THINK,
)
PARSERS = tuple(sorted({parser for row in FORMATS for parser in row.parsers}))


def thinking_format(chat_template: str | None, parser: str | None = None) -> ThinkingFormat | None:
    """The format that `--reasoning-parser` names, or else the one that the template shows."""
    shown = next((row for row in FORMATS if re.search(row.sign, chat_template or "")), None)
    return next((row for row in (shown, *FORMATS) if row and parser in row.parsers), shown)
