"""The base of every record that users write, and the wording of its errors."""

import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from enginegate.errors import InputError, unknown
from enginegate.plan.clipping import clipped
from enginegate.plan.keys import KeyPath, dotted, spelled

__all__ = ["KeyPath", "dotted", "spelled"]  # passed on, so that a file's format needs only this module

R = TypeVar("R", bound="Record")
Keyword = Annotated[str, AfterValidator(lambda text: text.strip().lower())]
"""Text in which letter case does not count."""
VariableValue = Annotated[str, BeforeValidator(lambda value: "" if value is None else value)]
"""The value of an environment variable. YAML reads `NAME:` as null, where a shell would read it as empty."""

_PROBLEMS_SHOWN = 10
_INPUT_CHARACTERS_SHOWN = 60


class Record(BaseModel):
    """A frozen mapping that users write. Its keys take any spelling, and an unknown one is an error."""

    # A command uses few of the records, and building all their validators would slow its start.
    model_config = ConfigDict(
        frozen=True, extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        given = {spelled(key): value for key, value in data.items()}
        if len(given) != len(data):
            raise ValueError("two keys differ only in spelling; keep one")
        for key in given:
            if key not in cls.model_fields:
                raise UnknownKey(key, unknown("key", key, cls.model_fields))
        # A list whose last item was commented out leaves its key with no value.
        return {key: value for key, value in given.items() if value is not None or not cls._empty_by_default(key)}

    @classmethod
    def _empty_by_default(cls, key: str) -> bool:
        return cls.model_fields[key].get_default(call_default_factory=True) in ("", (), {})


class UnknownKey(ValueError):
    """A key that the record does not have. It carries the key so that the message can give that key's line."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


def one_of(literal: Any, kind: str, aliases: Mapping[str, str | None]) -> Callable[[Any], Any]:
    """A validator that accepts a Literal's values in any letter case, and their common other names."""
    choices = typing.get_args(literal)

    def normalise(value: Any) -> Any:
        name = spelled(value)
        if name in aliases:
            return aliases[name]
        if name not in choices:
            raise ValueError(unknown(kind, value, choices))
        return name

    return normalise


def problems(error: ValidationError) -> Iterator[tuple[KeyPath, str]]:
    """The place of each mistake, and its message in the terms of a YAML file and not of Python."""
    for item in error.errors():
        cause = item.get("ctx", {}).get("error")
        if isinstance(cause, UnknownKey):
            yield (*item["loc"], cause.key), str(cause)
        elif cause is not None:
            yield item["loc"], str(cause)
        elif item["input"] is None:
            yield item["loc"], "this has no value"
        elif item["type"] == "missing":
            yield item["loc"], "this key is required"
        else:
            given = clipped(str(item["input"]), _INPUT_CHARACTERS_SHOWN)
            yield item["loc"], f"{_reworded(item['msg'])}, got {given!r}"


def _reworded(message: str) -> str:
    message = message.partition(" or instance of")[0]
    message = message.replace("Input should be", "expected")
    return message.replace("valid tuple", "list").replace("valid dictionary", "mapping")


def parse(record: type[R], data: Any, where: Callable[[KeyPath], str] = dotted) -> R:
    """Validate `data`, reporting every mistake at once with the place that `where` names."""
    try:
        return record.model_validate(data)
    except ValidationError as error:
        lines = [f"{where(path)}: {message}".lstrip(": ") for path, message in problems(error)]
        raise InputError("\n".join(lines[:_PROBLEMS_SHOWN])) from None
