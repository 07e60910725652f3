"""This module adds shared sets of flags to commands, such as a flag for each server setting."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import Field
from functools import wraps
from typing import Annotated, Any

import typer

from gnnserve.config import ENV_PREFIX, Config
from gnnserve.logs import show_logs
from gnnserve.settings import settings_of
from gnnserve.sizes import format_size

Command = Callable[..., None]


def expand(
    name: str, make: Callable[..., object], flags: Sequence[inspect.Parameter] = ()
) -> Callable[[Command], Command]:
    """Return a decorator that replaces a command's parameter `name` with several flags.

    When the command runs, `make` is called with the flags' values, and the command receives the
    result as its argument `name`. If `flags` is not given, each parameter of `make` becomes a flag.

    For example, `expand("connection", _connection)` gives a command --address, --tls and so on, and
    passes their values to the command as one `Connection`.
    """
    flags = flags or list(inspect.signature(make).parameters.values())

    def decorate(command: Command) -> Command:
        @wraps(command)
        def run(**given: Any) -> None:
            value = make(**{flag.name: given.pop(flag.name) for flag in flags})
            command(**given, **{name: value})

        # Typer reads a function's signature and annotations to find its flags. The wrapper `run` is
        # therefore given a signature that has the new flags in place of `name`.
        declared = inspect.signature(command).parameters.values()
        kept = [parameter for parameter in declared if parameter.name != name]
        parameters = [
            parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in (*kept, *flags)
        ]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def with_config(*names: str) -> Callable[[Command], Command]:
    """Return a decorator that replaces a command's `config` parameter with the settings' flags.

    The command gets a flag for each server setting in `names`. If `names` is empty, it gets a flag
    for every setting except the secret ones, such as tokens.
    """
    settings = {}
    for name, declared in settings_of(Config).items():
        has_flag = "help" in declared.metadata
        if has_flag and (not names or name in names):
            settings[name] = declared
    flags = flags_for(settings, f"Settings (each is also {ENV_PREFIX}<FLAG>)")
    return expand("config", _config, flags)


def flags_for(settings: Mapping[str, Field[Any]], panel: str | None) -> list[inspect.Parameter]:
    """Return a command-line flag for each setting.

    `panel` is the heading under which --help lists the flags. If it is None, --help hides them.

    A flag's value arrives unparsed: as text, as a boolean for a switch, or as None if it is absent.
    """
    return [_flag(name, declared, panel) for name, declared in settings.items()]


def _config(**flags: Any) -> Config:
    """Parse the flags and the environment into a `Config`, and set up logging as it says."""
    if "json" in (flags.get("log_format"), os.environ.get(f"{ENV_PREFIX}LOG_FORMAT")):
        # If the user asked for JSON logs, they are turned on before the settings are parsed. An
        # error about an invalid setting is then logged as JSON too.
        show_logs("json", "info", all_loggers=True)
    config = Config.parse(flags, os.environ)
    show_logs(config.log_format, config.log_level, all_loggers=True)
    return config


def _flag(name: str, declared: Field[Any], panel: str | None) -> inspect.Parameter:
    """Return the Typer parameter for one setting.

    A setting's *metavar* is the placeholder for its value in --help, such as SIZE. A setting with
    no metavar takes no value, and becomes an on/off switch.
    """
    default: Any = declared.default
    metavar = declared.metadata["metavar"]
    help = declared.metadata["help"]
    if isinstance(default, bool):
        default = "on" if default else "off"
    elif default and metavar == "SIZE":
        default = format_size(default)
    repeats_as = declared.metadata["repeats_as"]
    option = typer.Option(
        *[repeats_as] if repeats_as else [],
        help=help if default in (None, ()) else f"{help} Default: {default}.",
        metavar=metavar or None,
        rich_help_panel=panel,
        hidden=not panel,
    )
    kind: Any = (str | None) if metavar else (bool | None)
    if repeats_as:
        kind = list[str] | None
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind, option]
    )
