"""Nothing that a release offered may go.

`surface.txt` holds one line for each such thing. At a release, add the new ones:
`python tests/released/test_surface.py >> tests/released/surface.txt`.
"""

import contextlib
import inspect
import io
import re
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
from ray.serve._private.build_app import build_app

from deployments import app, scaling
from deployments.cli import main
from deployments.scheduler.metrics import Metrics
from deployments.settings import flags
from deployments.worker.placement import Cluster
from engine.config import Config
from engine.protocol import Logprobs
from engine.resolve import resolve
from engine.scheduling.scheduler import Load
from test_support.api import ScriptedBackend, chunks_of, saying, serve
from test_support.models import write_tiny_model

RELEASED = Path(__file__).with_name("surface.txt").read_text().splitlines()
TEMPLATE = "{# <think> </think> <tool_call> #}{% for message in messages %}{{ message.content }}{% endfor %}"
ANSWER = '<think>Hm.</think>Wait.<tool_call>\n{"name": "look", "arguments": {}}\n</tool_call>'


def _help(*command):
    with contextlib.redirect_stdout(io.StringIO()) as text, pytest.raises(SystemExit):
        main([*command, "--help"])
    return text.getvalue()


def commands(plan):
    names = re.findall(r"^    (\w+)  ", _help(), re.MULTILINE)
    for command in [], *([name] for name in names):
        yield (prefix := " ".join(["forerun", *command]))
        for entry in re.findall(r"^  (-\S+(?: \S+)*)", _help(*command), re.MULTILINE):
            spellings = re.findall(r"(?<!\S)--?[a-z][\w-]*", entry)
            yield from (f"{prefix} {spelling}" for spelling in spellings)
            for choices in re.findall(r"\{(.+?)\}", entry):
                yield from (f"{prefix} {max(spellings, key=len)} {choice}" for choice in choices.split(","))
    for key in flags.SPECULATIVE_KEYS:
        yield from (f"speculative-config {key.name} {choice}".strip() for choice in ("", *key.choices))


def _shapes(schema, document, path):
    """Each member of a JSON schema, with each type or constant that it may have."""
    if "$ref" in schema:
        schema = document["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
    if values := [schema["const"]] if "const" in schema else schema.get("enum"):
        yield from (f"{path} = {value}" for value in values)
    elif not schema.keys() & {"anyOf", "oneOf"}:
        yield f"{path}: {schema.get('type', 'anything')}"
    parts = [(branch, path) for branch in schema.get("anyOf", []) + schema.get("oneOf", [])]
    parts += [(member, f"{path}.{name}") for name, member in schema.get("properties", {}).items()]
    parts += [(schema.get("items"), f"{path}[]"), (schema.get("additionalProperties"), f"{path}.*")]
    for part, where in parts:
        if isinstance(part, dict) and part.get("type") != "null":
            yield from _shapes(part, document, where)


def _paths(value, path):
    yield path
    if isinstance(value, list):
        for item in value:
            yield from _paths(item, f"{path}[]")
    elif isinstance(value, dict) and not path.endswith("top_logprobs[]"):  # whose keys may be tokens
        for name, member in value.items():
            yield from _paths(member, f"{path}.{name}")


def routes(plan):
    with serve(replace(plan, tokenizer=replace(plan.tokenizer, chat_template=TEMPLATE)), ScriptedBackend()) as api:
        yield from (f"GET {path}" for path in ("/docs", "/openapi.json") if api.http.get(path).is_success)
        document = api.http.get("/openapi.json").json()
        for path, methods in document["paths"].items():
            for method, operation in methods.items():
                yield f"{method.upper()} {path}"
                bodies = {"request": operation.get("requestBody", {}), "reply": operation["responses"]["200"]}
                for side, body in bodies.items():
                    if schema := body.get("content", {}).get("application/json", {}).get("schema"):
                        yield from _shapes(schema, document, f"{path} {side}")
        yield from _paths(api.complete(n=0).json(), "refusal")

        # The document says nothing of a stream's chunks, so they are read from one that has everything.
        scored = {"logprobs": (Logprobs(-1.0, ((5, -1.0),)),), "drafted_by": ("lookup",)}
        api.backend.play(*(step | scored for step in saying(ANSWER)))
        options = {"stream": True, "stream_options": {"include_usage": True}, "return_token_ids": True}
        tools = [{"type": "function", "function": {"name": "look"}}]
        for response in api.chat(tools=tools, logprobs=True, **options), api.complete(logprobs=1, **options):
            for chunk in chunks_of(response):
                yield from _paths(chunk, f"{response.url.path} chunk")


def metrics(plan):
    replica = Metrics(plan, "a")
    replica.drafts_verified(("lookup",), 1, 1)
    for family in replica.collect(Load(0, 0, 0, 1)):
        for sample in family.samples:
            yield f"{family.type} {sample.name}"
            for label, value in sample.labels.items():
                free = label in ("model_name", "replica", "le", "position")
                yield f"{family.type} {sample.name} {label}" + ("" if free else f"={value}")


def python(plan):
    for function in app.build, scaling.by_load:
        for place, name in enumerate(inspect.signature(function).parameters):
            yield f"{function.__module__}:{function.__name__} argument {place} {name}"
    with mock.patch.object(app, "survey", return_value=Cluster(0, False, cpus=2)):
        built = build_app(app.build({"model": plan.config.model}), name="forerun")
    yield from (f"deployment {deployment.name}" for deployment in built.deployments)


def surface(folder):
    plan = resolve(Config(str(write_tiny_model(folder, max_position_embeddings=512)), kernels="reference"))
    return {line for part in (commands, routes, metrics, python) for line in part(plan)}


def test_everything_that_was_released_is_still_there(tmp_path):
    assert RELEASED
    assert sorted(set(RELEASED) - surface(tmp_path)) == []


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(*sorted(surface(scratch) - set(RELEASED)), sep="\n")
