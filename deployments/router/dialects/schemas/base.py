"""The rules that every object of a request follows."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, Field, ValidationInfo, model_validator
from pydantic_core import PydanticCustomError

T = TypeVar("T")

Items = Annotated[list[T], Field(fail_fast=True)]  # a million bad items must not make a million errors


class Fields(BaseModel):
    """`null` means absent. The names of unknown fields are added to the validation's context, if that is a set."""

    # Fields of OpenAI or vLLM that cannot be honoured, each with the values that ask for nothing.
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {}
    _declared: ClassVar[frozenset[str]]

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        cls._declared = frozenset(field.alias or name for name, field in cls.model_fields.items())

    @model_validator(mode="before")
    @classmethod
    def _sort_fields(cls, data: Any, info: ValidationInfo) -> Any:
        if not isinstance(data, dict):
            return data
        given = {name: value for name, value in data.items() if value is not None}
        for name in given.keys() - cls._declared:
            if name in cls.unsupported:
                if given[name] not in cls.unsupported[name]:
                    raise refusal("This route does not support it", name)
            elif isinstance(info.context, set):
                info.context.add(name)
        return given


class LeftOut(Fields):
    """A tool that only its vendor can run. Clients send these unasked, so one is logged and not refused."""

    type: str

    @model_validator(mode="before")
    @classmethod
    def _sort_fields(cls, data: Any, info: ValidationInfo) -> Any:
        if isinstance(data, dict) and isinstance(info.context, set):
            info.context.add(f"the hosted tool {data['type']}")
        return data


def by_type(union: Any, default: str | None = None) -> BeforeValidator:
    """Picks the member whose `type` an object names, so that a fault is blamed within it and not on all of them."""
    members = {kind: member for member in get_args(union) for kind in get_args(member.model_fields["type"].annotation)}
    other = LeftOut if LeftOut in get_args(union) else None

    def pick(data: Any, info: ValidationInfo) -> Any:
        if not isinstance(data, dict):
            raise PydanticCustomError("model_type", "Input should be an object")
        if not isinstance(kind := data.get("type") or default, str):
            raise refusal("It must be a string", "type")
        if (member := members.get(kind, other)) is None:
            raise refusal(f"This server takes {', '.join(members)}, and not {kind[:40]!r}", "type")
        return member.model_validate(data, context=info.context)

    return BeforeValidator(pick)


def at_most(limit: int) -> BeforeValidator:
    """Counts an object's entries first. pydantic would count them only after making an error for each bad one."""

    def count(data: Any) -> Any:
        if isinstance(data, dict) and len(data) > limit:
            raise PydanticCustomError(
                "too_long", "It has {size} entries, and the limit is {limit}", {"size": len(data), "limit": limit}
            )
        return data

    return BeforeValidator(count)


def refusal(reason: str, field: str) -> PydanticCustomError:
    """An error for a whole object's validator to raise, which blames one of its fields."""
    return PydanticCustomError("refused", "{reason}", {"reason": reason, "field": field})
