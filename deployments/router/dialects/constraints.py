"""Finds the one grammar that a request's fields hold its answer to."""

from collections.abc import Callable
from functools import partial
from typing import Any

from deployments.router.dialects.schemas.generation import GenerationRequest
from engine.errors import RequestError
from engine.grammar import spec
from engine.grammar.spec import GrammarSpec


def answer_grammar(body: GenerationRequest) -> GrammarSpec | None:
    """Raises `RequestError`. A large schema takes time to check, so call this off the event loop."""
    options, named = body.structured_outputs, body.response_format.json_schema
    as_object = "response_format" if body.response_format.type == "json_object" else None
    as_object = as_object or ("structured_outputs.json_object" if options.json_object else None)
    schema = partial(spec.from_json_schema, within={"type": "object"} if as_object else True)
    sources: list[tuple[str, Any, Callable[[Any, str], GrammarSpec]]] = [
        ("response_format", named and named.definition, partial(schema, strict=bool(named and named.strict))),
        ("structured_outputs.json", options.json_schema, schema),
        ("guided_json", body.guided_json, schema),
    ]
    if as_object and all(value is None for _, value, _ in sources):  # beside a schema, it only asks for an object
        sources.append((as_object, True, schema))
    sources += [
        ("structured_outputs.regex", options.regex, spec.from_regex),
        ("structured_outputs.choice", options.choice, spec.from_choice),
        ("structured_outputs.grammar", options.grammar, spec.from_ebnf),
        ("structured_outputs.structural_tag", options.structural_tag, spec.from_structural_tag),
        ("guided_regex", body.guided_regex, spec.from_regex),
        ("guided_choice", body.guided_choice, spec.from_choice),
        ("guided_grammar", body.guided_grammar, spec.from_ebnf),
    ]
    given = [(param, value, make) for param, value, make in sources if value is not None]
    if not given:
        return None
    (param, value, make), *others = given
    if others:
        raise RequestError(f"An answer has one grammar, but {param} and {others[0][0]} each give one.", others[0][0])
    return make(value, param)
