"""Tool calls: how a model writes them, the grammar that holds it to that, and the parser that reads them back."""

from engine.text.conversation import Named, Tool, ToolChoice
from engine.text.events import Arguments, CallStart, Content
from engine.text.tools.formats import ToolFormat, pick_format
from engine.text.tools.grammar import tools_grammar
from engine.text.tools.parser import ToolCallParser, ToolEvent

__all__ = [
    "Arguments",
    "CallStart",
    "Content",
    "Named",
    "Tool",
    "ToolCallParser",
    "ToolChoice",
    "ToolEvent",
    "ToolFormat",
    "pick_format",
    "tools_grammar",
]
