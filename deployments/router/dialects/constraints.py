"""Finds the one grammar that a request's fields hold its answer to."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from deployments.router.dialects.schemas.generation import GenerationRequest, Options
from engine.errors import RequestError
from engine.grammar import spec
from engine.grammar.spec import GrammarSpec


class Schema(NamedTuple):
    param: str
    definition: Any  # None if the field is absent
    strict: bool = True


class Source(NamedTuple):
    param: str
    value: Any  # None if the field is absent
    make: Callable[[Any, str], GrammarSpec]


def answer_grammar(
    options: Options, schemas: Sequence[Schema], as_object: str | None = None, others: Sequence[Source] = ()
) -> GrammarSpec | None:
    """From `structured_outputs` and a dialect's own fields, of which `as_object` asks for any JSON object.

    Raises `RequestError`. A large schema takes time to check, so call this off the event loop.
    """
    outputs = options.structured_outputs
    as_object = as_object or ("structured_outputs.json_object" if outputs.json_object else None)
    schemas = [*schemas, Schema("structured_outputs.json", outputs.json_schema)]
    if as_object and all(each.definition is None for each in schemas):  # beside a schema, it only asks for an object
        schemas = [Schema(as_object, True)]
    from_schema = partial(spec.from_json_schema, within={"type": "object"} if as_object else True)
    sources = [
        *(Source(each.param, each.definition, partial(from_schema, strict=each.strict)) for each in schemas),
        Source("structured_outputs.regex", outputs.regex, spec.from_regex),
        Source("structured_outputs.choice", outputs.choice, spec.from_choice),
        Source("structured_outputs.grammar", outputs.grammar, spec.from_ebnf),
        Source("structured_outputs.structural_tag", outputs.structural_tag, spec.from_structural_tag),
        *others,
    ]
    match [source for source in sources if source.value is not None]:
        case [first, second, *_]:
            message = f"An answer has one grammar, but {first.param} and {second.param} each give one."
            raise RequestError(message, second.param)
        case [only]:
            return only.make(only.value, only.param)
    return None


def response_format_grammar(body: GenerationRequest) -> GrammarSpec | None:
    """Of chat and completions."""
    asked, named = body.response_format, body.response_format.json_schema
    tag = asked.model_dump(include={"format", "structures", "triggers"}) if asked.type == "structural_tag" else None
    schemas = [
        Schema("response_format", named and named.definition, bool(named and named.strict)),
        Schema("guided_json", body.guided_json),
    ]
    others = [
        Source("response_format", tag, spec.from_structural_tag),
        Source("guided_regex", body.guided_regex, spec.from_regex),
        Source("guided_choice", body.guided_choice, spec.from_choice),
        Source("guided_grammar", body.guided_grammar, spec.from_ebnf),
    ]
    return answer_grammar(body, schemas, "response_format" if asked.type == "json_object" else None, others)
