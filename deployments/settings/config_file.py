"""The YAML file of `--config`. It may hold an API key, so no error here quotes a value or a line."""

import re
from pathlib import Path
from typing import Any

import yaml

from deployments.settings.complaints import Complaints
from deployments.settings.spellings import NAMES
from deployments.settings.values import hint
from engine.errors import StartupError
from engine.saved import read_text

_STANDARD = "tag:yaml.org,2002:"
_TYPED = frozenset(_STANDARD + kind for kind in ("bool", "int", "float", "timestamp"))
_FORM = "not of the form `flag: value`"
_QUOTED_INPUT = re.compile(r""" ['"](?!<[a-z ]+>'|\W'|\\t')""")  # where PyYAML quotes more than a piece of syntax
_API_KEY = re.compile(r"api[-_]key['\"]?\s*[:=]")


class _Loader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        lines: dict[str, int] = {}
        for key, _ in node.value:
            if (name := str(key.value)) in lines:
                raise _Fault(key.start_mark, f"its key stands twice, first in line {lines[name]}")
            lines[name] = key.start_mark.line + 1
        return node


# YAML 1.1 reads 1e6 as text, and JSON and YAML 1.2 as a number.
_Loader.add_implicit_resolver(_STANDARD + "float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), "-+0123456789")


class _Fault(yaml.MarkedYAMLError):
    def __init__(self, mark: Any, problem: str) -> None:
        super().__init__(problem=problem, problem_mark=mark)


def read_config_file(path: Path, complaints: Complaints) -> dict[str, Any]:
    """The file's known flags. The others join the complaints."""
    text = read_text(path)
    try:
        return _flags(_Loader(text), path, complaints)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cause = error.problem if isinstance(error, _Fault) else f"not valid YAML ({_syntax(error)})"
    except yaml.reader.ReaderError as error:
        line, cause = text.count("\n", 0, error.position) + 1, "a control character, which YAML does not allow"
    except RecursionError:
        raise StartupError(f"{path} is nested too deeply.") from None
    raise StartupError(f"{path}, line {line}: {cause}.")


def _syntax(error: yaml.MarkedYAMLError) -> str:
    context, problem = (_QUOTED_INPUT.split(part or "")[0] for part in (error.context, error.problem))
    return f"{context} from line {error.context_mark.line + 1}, {problem}" if error.context_mark else problem


def _flags(loader: _Loader, path: Path, complaints: Complaints) -> dict[str, Any]:
    root = loader.get_single_node()
    if root is None or root.value == "":
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise _Fault(root.start_mark, _FORM)
    given: dict[str, Any] = {}
    for key, node in root.value:
        name = _name(key)
        if name.partition(".")[0] not in NAMES:
            spelled = NAMES if "_" in key.value else [each.replace("_", "-") for each in NAMES]
            line = key.start_mark.line + 1
            complaints.append(f"{path}, line {line}: unknown setting {key.value}{hint(key.value, spelled)}.")
            continue
        if name in given:
            raise _Fault(key.start_mark, f"{key.value} is given twice")
        if node.value == "" and node.tag == _STANDARD + "null":
            raise _Fault(key.start_mark, f"{key.value} has no value; one that begins with # or & needs quotes")
        given[name] = _value(loader, node)
        if name != "api_key" and _API_KEY.search(str(given[name])):  # a later error would quote it
            raise _Fault(key.start_mark, f"the value of {key.value} takes in api_key; check the indents and quotes")
    return given


def _name(key: yaml.Node) -> str:
    if not isinstance(key.value, str) or not re.fullmatch(r"[\w-]+((\.[\w-]+)+\+?)?", key.value):
        raise _Fault(key.start_mark, _FORM)
    flag, dot, member = key.value.partition(".")
    return flag.replace("-", "_") + dot + member


def _value(loader: _Loader, node: yaml.Node) -> Any:
    """A word stays text, as on a command line: YAML would turn 1.10 into 1.1, and 0123 into 83."""
    if isinstance(node, yaml.ScalarNode) and node.tag in _TYPED:
        return node.value
    if isinstance(node, yaml.SequenceNode):
        return [_value(loader, item) for item in node.value]
    try:
        return loader.construct_object(node, deep=True)
    except (ValueError, LookupError, AttributeError):  # what PyYAML lets through for a date or a tagged value
        raise _Fault(node.start_mark, "a value is not of the type that YAML takes it for; quote it") from None
