"""The ways in which models write a tool call. A row drives the grammar, the parser and the history."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from engine.grammar.schema.layout import LAYOUTS, PARAMETER_END, XML
from engine.text.conversation import Call

NAME, ID = "{name}", "{id}"
ID_PATTERN = "[0-9A-Za-z]{9}"  # Mistral's


@dataclass(frozen=True)
class ToolFormat:
    """Calls are `opening head arguments tail (separator head arguments tail)* closing`.

    Each part has one spelling or more. The model may use any, and the server writes the first.
    """

    name: str
    parsers: tuple[str, ...]  # vLLM's names for it
    sign: str  # a pattern that is found in its chat templates
    heads: tuple[str, ...]
    tails: tuple[str, ...]
    separators: tuple[str, ...]  # none if a turn holds only one call
    triggers: tuple[str, ...]  # texts that commit the model to a call, and that free text cannot hold
    openings: tuple[str, ...] = ("",)
    closings: tuple[str, ...] = ("",)
    ending: str = ""  # a token that may end a reply with calls
    after_text: bool = True  # if not, calls are told from text only at the reply's start, where `triggers` count too
    reserved: tuple[str, ...] = ()  # further texts that free text cannot hold
    layout: str = "json"  # of the arguments
    result: str | None = "<tool_response>\n{}\n</tool_response>"  # as a user's text; None where a role takes results
    advice: str = ""  # follows such results
    tools_in_system: bool = False  # the template takes the tools as JSON text in the system message's `tools`
    blank_thoughts: bool = False  # earlier calls need an empty thought before them, or the model calls for ever
    type_lists: bool = True  # the template can render a parameter whose `type` is a list

    @property
    def texts(self) -> tuple[str, ...]:
        """All that may hold a special token."""
        parts = (*self.openings, *self.heads, *self.tails, *self.separators, *self.closings)
        return (*parts, self.ending, LAYOUTS[self.layout].quote or "")

    @property
    def has_ids(self) -> bool:
        return any(ID in text for text in self.texts)

    def beside_json(self) -> "ToolFormat":
        """For a reply that may be a JSON answer: of the spellings that are JSON themselves, only the first stays."""
        if self.after_text:
            return self
        return replace(self, heads=(self.heads[0], *(head for head in self.heads if not head.startswith("{"))))

    def starts(self, names: Sequence[str]) -> list[str]:
        """How calls of these functions can begin, as far as the text is fixed."""
        heads = [named(head.partition(ID)[0], name) for head in self.heads for name in names]
        return [opening + head for opening in self.openings for head in heads]

    def write(self, calls: Sequence[Call], escape: Callable[[str], str] = str) -> str:
        """As the model would have. `escape` is applied to all that the client wrote."""
        written = [
            named(self.heads[0], call.name, escape) + self._arguments(call, escape) + self.tails[0] for call in calls
        ]
        return self.openings[0] + (self.separators or ("\n",))[0].join(written) + self.closings[0]

    def _arguments(self, call: Call, escape: Callable[[str], str]) -> str:
        layout, arguments = LAYOUTS[self.layout], call.arguments
        if layout.escapes or isinstance(arguments, str):
            return escape(json.dumps(arguments, ensure_ascii=False))
        if layout != XML:
            quote = layout.quote or ""
            parts = (token.removeprefix(quote).removesuffix(quote) for token in layout.tokens(arguments))
            tokens = zip(layout.tokens(arguments), parts, strict=True)
            return "".join(escape(token) if token == part else quote + escape(part) + quote for token, part in tokens)
        before, after = layout.around_key
        texts = {k: v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for k, v in arguments.items()}
        return "".join(escape(f"{before}{k}{after}{v}{PARAMETER_END}\n") for k, v in texts.items()) + layout.closing


def spelled_name(head: str, name: str) -> str:
    return json.dumps(name, ensure_ascii=False)[1:-1] if f'"{NAME}"' in head else name


def named(head: str, name: str, escape: Callable[[str], str] = str) -> str:
    return head.replace(NAME, escape(spelled_name(head, name)))


def _llama_heads() -> tuple[str, ...]:
    members = [
        (*kind, f'"name": "{NAME}"', f'"{key}": ')
        for kind in ((), ('"type": "function"',))
        for key in ("parameters", "arguments")
    ]
    lines = ["{" + ", ".join(each) for each in members]
    indented = ["{\n    " + ",\n    ".join(each) for each in members[::2]]
    compact = lines[0].replace(" ", "")
    return (*lines, compact, *indented, f'{{"type": "function", "function": {lines[0]}', f"<function={NAME}>")


_JSON_HEAD = f'{{"name": "{NAME}", "arguments": '

HERMES = ToolFormat(
    "hermes",
    ("hermes", "qwen3_json", "granite4"),
    r"(?s)\A(?!.*(?:<function=|<arg_key>|<invoke |<tool_calls>)).*<tool_call>",  # others use the tag too
    heads=(f"<tool_call>\n{_JSON_HEAD}", f"<tool_call>{_JSON_HEAD}"),  # the second is SmolLM3's
    tails=("}\n</tool_call>", "}</tool_call>"),
    separators=("\n",),
    triggers=("<tool_call>",),
    reserved=("</tool_call>",),
)
QWEN_XML = replace(
    HERMES,
    name="qwen3_xml",
    parsers=("qwen3_xml", "qwen3_coder"),
    sign=r"(?s)\A(?=.*<tool_call>)(?=.*<function=).*<parameter=",
    heads=(f"<tool_call>\n<function={NAME}>\n", f"<function={NAME}>\n"),  # Qwen3-Coder often omits the tag
    tails=("\n</tool_call>",),
    separators=("\n", ""),
    triggers=("<tool_call>", "<function="),
    layout="xml",
)
LLAMA3 = ToolFormat(
    "llama3",
    ("llama3_json", "llama4_json"),
    r'(?s)\A(?=.*ipython).*"parameters\\?": ',
    openings=("", "<|python_tag|>"),
    heads=_llama_heads(),
    tails=("}", "\n}", "}}", "</function>"),
    separators=("; ", "\n"),
    triggers=('{"name": "', '{"type": "function", ', '{\n    "type": "function"', "<function=", "<|python_tag|>"),
    after_text=False,
    reserved=("<|python_tag|>",),
)
MISTRAL_LIST = ToolFormat(
    "mistral_list",
    ("mistral",),
    r"\[TOOL_CALLS\]",
    openings=("[TOOL_CALLS][", "[TOOL_CALLS] ["),
    heads=(_JSON_HEAD,),
    tails=("}", f', "id": "{ID}"}}'),
    separators=(", ",),
    closings=("]",),
    triggers=("[TOOL_CALLS]",),
)
MISTRAL = ToolFormat(
    "mistral",
    ("mistral",),
    r"(?s)\A(?=.*\[TOOL_CALLS\]).*\[ARGS\]",
    heads=(f"[TOOL_CALLS]{NAME}[ARGS]", f"[TOOL_CALLS]{NAME}[CALL_ID]{ID}[ARGS]"),
    tails=("",),
    separators=("",),
    triggers=("[TOOL_CALLS]",),
    reserved=("[ARGS]", "[CALL_ID]"),
)
GRANITE3 = ToolFormat(
    "granite",
    ("granite",),
    r"(?s)\A(?=.*<\|start_of_role\|>).*<\|tool_call\|>",
    openings=("<|tool_call|>[", "<tool_call>[", "<function_call>["),
    heads=(_JSON_HEAD,),
    tails=("}",),
    separators=(", ",),
    closings=("]",),
    triggers=("<|tool_call|>", "<tool_call>", "<function_call>"),
    result=None,
)
PHI4_MINI = replace(
    GRANITE3,
    name="phi4_mini",
    parsers=("phi4_mini_json",),
    sign=r"<\|/tool\|>",
    openings=("<|tool_call|>[", "functools["),
    closings=("]<|/tool_call|>", "]"),
    triggers=("<|tool_call|>", "functools["),
    reserved=("<|/tool_call|>",),
    tools_in_system=True,
)
GEMMA4 = ToolFormat(
    "gemma4",
    ("gemma4",),
    r"<\|tool_call>call:",
    heads=(f"<|tool_call>call:{NAME}",),
    tails=("<tool_call|>",),
    separators=("",),
    triggers=("<|tool_call>",),
    ending="<|tool_response>",
    reserved=("<tool_call|>", '<|"|>', "<|tool_response>"),
    layout="gemma",
)
HARMONY = ToolFormat(
    "harmony",
    ("openai",),
    r"(?s)\A(?=.*<\|channel\|>commentary).*<\|call\|>",
    heads=tuple(
        f"{start}{kind}<|message|>"
        for start in (
            f"<|channel|>commentary to=functions.{NAME}",
            f" to=functions.{NAME}<|channel|>commentary",
            f"<|channel|>analysis to=functions.{NAME}",
        )
        for kind in (" <|constrain|>json", "<|constrain|>json", " <|constrain|> json", " json", "")
    ),
    tails=("",),
    separators=(),
    triggers=(),
    ending="<|call|>",
    after_text=False,
    reserved=("<|constrain|>", "<|call|>"),
)
# For a template that shows none of the others. After a bare result, a small model repeats its call for ever.
GENERIC = replace(
    HERMES,
    name="generic",
    parsers=(),
    sign="",
    result="The function returned:\n{}\n",
    advice="If that answers my question, tell me the answer in words.",
)

# The first row whose sign is found in the chat template wins, and so does the first with a parser's name.
FORMATS = (
    HARMONY,
    GEMMA4,
    MISTRAL,
    MISTRAL_LIST,
    GRANITE3,
    PHI4_MINI,
    QWEN_XML,
    HERMES,
    LLAMA3,
    GENERIC,
)


def shown_format(chat_template: str | None) -> ToolFormat:
    """The format that the template writes, with the limits that it has."""
    source = chat_template or ""
    row = next(row for row in FORMATS if re.search(row.sign, source))
    if "only supports single tool-calls" in source:  # it would refuse the next turn otherwise
        row = replace(row, separators=())
    if "xml_tools" in source:  # SmolLM3's, which drops all earlier thinking
        row = replace(row, blank_thoughts=True)
    return replace(row, type_lists="json_to_python_type" not in source)  # that macro recurses for ever on "null"


def named_format(parser: str | None, shown: ToolFormat) -> ToolFormat:
    """The format that `--tool-call-parser` asks for; `shown` if that is the same, or if there is no such row."""
    return next((row for row in (shown, *FORMATS) if parser in row.parsers), shown)
