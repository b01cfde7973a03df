"""The base class of typed, immutable configs, their validation, and API functions whose keywords are config fields."""

import inspect
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Annotated, Any, ParamSpec, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, PlainValidator, ValidationError

from loopclip.runtime.errors import UserError
from loopclip.runtime.workspace import PathLike

Fields = ParamSpec("Fields")
Result = TypeVar("Result")
Item = TypeVar("Item")
Config = TypeVar("Config", bound="FrozenConfig")


class FrozenConfig(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


def ensure_list(values: Any) -> list[Any]:
    """Convert `values` to a list. A scalar, such as "mse" or 3, becomes a list of one."""
    return [values] if isinstance(values, str | int | float) else list(values)


def _validate_name_or_path(value: Any) -> PathLike:
    if not (isinstance(value, str) or hasattr(value, "__fspath__")):
        raise ValueError(f"give a name, a path, or a bank or run that loopclip returned, not {type(value).__name__}")
    return value


NameOrPath = Annotated[PathLike, PlainValidator(_validate_name_or_path)]  # not coerced: only a str can be a name
OneOrMany = Annotated[list[Item] | Item, BeforeValidator(ensure_list)]


def format_validation_error(error: ValidationError) -> str:
    """Format `error` as one line, with the first message for each top-level key."""
    messages: dict[str, str] = {}
    for details in error.errors():
        reason = "not a known setting" if details["type"] == "extra_forbidden" else details["msg"]
        key = ".".join(map(str, details["loc"]))
        messages.setdefault(key.partition(".")[0], f"{key}: {reason.removeprefix('Value error, ')}".lstrip(": "))
    return "; ".join(messages.values())


def validate_config(config_class: type[Config], flags: Mapping[str, Any]) -> Config:
    """Build a `config_class` from `flags`, or raise UserError. A flag that is None takes its default."""
    try:
        return config_class.model_validate({key: value for key, value in flags.items() if value is not None})
    except ValidationError as error:
        raise UserError(f"In the flags, {format_validation_error(error)}.") from error


def expand_config_to_kwargs(
    config_class: Callable[Fields, Config],
) -> Callable[[Callable[[Config], Result]], Callable[Fields, Result]]:
    """Decorate a function of one `config_class` so that it takes the config's fields as keyword arguments.

    Type checkers and `help` both see the expanded signature.
    """
    model_class: Any = config_class

    def decorate(function: Callable[[Config], Result]) -> Callable[Fields, Result]:
        @wraps(function)
        def call_with_config(**kwargs: Any) -> Result:
            return function(validate_config(model_class, kwargs))

        parameters = [
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=inspect.Parameter.empty if field.is_required() else None,  # `validate_config` drops None
                annotation=field.annotation,
            )
            for name, field in model_class.model_fields.items()
        ]
        signature = inspect.signature(function).replace(parameters=parameters)
        call_with_config.__signature__ = signature  # type: ignore[attr-defined]
        return call_with_config  # type: ignore[return-value]

    return decorate
