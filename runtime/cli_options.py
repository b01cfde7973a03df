"""Command-line options that several commands share.

An option group is a function that is never called: its signature declares the options, and `add_option_groups` copies
them to a command.
"""

import inspect
from collections.abc import Callable
from pathlib import Path
from types import GenericAlias
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

from pydantic import BaseModel
from typer import Option

from loopclip.runtime.console import PrintFormat

Command = TypeVar("Command", bound=Callable[..., None])

HomeOption = Annotated[
    Path | None, Option(help="Use this workspace directory. The default is $LOOPCLIP_HOME, or else ./work.")
]
BankOption = Annotated[
    str | None, Option("--bank", help="Use the bank with this name or directory. The default is the newest bank.")
]
ForceOption = Annotated[
    bool, Option("--force", help="Also replace files that this command did not write, or that were edited since.")
]
FormatOption = Annotated[PrintFormat, Option("--format", help="Print the result as a table, as JSON or as CSV.")]


def declare_device_options(
    device: Annotated[
        str | None,
        Option(help="Compute on auto, cpu, mps, cuda or cuda:N. The default, auto, prefers CUDA, then MPS."),
    ] = None,
    precision: Annotated[
        str | None,
        Option(help="Compute in auto, bf16, fp16 or fp32. The default, auto, prefers bf16 where it is native."),
    ] = None,
    home: HomeOption = None,
) -> None: ...


def declare_distributed_options(
    devices: Annotated[
        int | None, Option(help="Use this many GPUs, or CPU processes. The default is every GPU, or one process.")
    ] = None,
) -> None: ...


def build_option_group(config_class: type[BaseModel], panel: str) -> Callable[..., None]:
    """Return a group with an option for each field of `config_class`, under the help heading `panel`.

    The options default to None, and `config_class` validates their values later.
    """
    parameters = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[
                _get_cli_type(field.annotation) | None, Option(help=field.description, rich_help_panel=panel)
            ],
        )
        for name, field in config_class.model_fields.items()
    ]

    def declare_options() -> None: ...

    declare_options.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return declare_options


def _get_cli_type(annotation: Any) -> Any:
    """Return the type that Typer parses for a field's `annotation`: str for a literal, and a union's first member."""
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin is tuple:
        return GenericAlias(tuple, tuple(map(_get_cli_type, arguments)))
    if origin is Literal:
        return str
    return _get_cli_type(arguments[0]) if arguments else annotation


def add_option_groups(*groups: Callable[..., None], exclude: tuple[str, ...] = ()) -> Callable[[Command], Command]:
    """Add the options of `groups`, except those in `exclude`, to a command, which receives them as `**options`."""

    def extend_signature(command: Command) -> Command:
        parameters: dict[str, inspect.Parameter] = {}
        functions: list[Callable[..., None]] = [command, *groups]
        for function in functions:
            for name, parameter in inspect.signature(function).parameters.items():
                if parameter.kind != parameter.VAR_KEYWORD and name not in exclude:
                    parameters.setdefault(name, parameter.replace(kind=parameter.KEYWORD_ONLY))
        command.__signature__ = inspect.Signature(list(parameters.values()))  # type: ignore[attr-defined]
        command.__annotations__ = {name: parameter.annotation for name, parameter in parameters.items()}
        return command

    return extend_signature


def drop_none_values(options: dict[str, Any]) -> dict[str, Any]:
    """Return the `options` that the user set, so that the defaults of the Python API apply to the rest."""
    return {name: value for name, value in options.items() if value is not None}


def pop_group_options(options: dict[str, Any], group: Callable[..., None]) -> dict[str, Any]:
    """Remove from `options` those that `group` declares, and return them."""
    return {name: options.pop(name) for name in inspect.signature(group).parameters if name in options}
