"""Gives a command one flag for each server setting."""

import inspect
import os
from collections.abc import Callable
from dataclasses import fields
from functools import wraps
from typing import Annotated, Any

import typer

from gnnserve.config import ENV_PREFIX, Config
from gnnserve.sizes import format_size


def with_config(*names: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Turn a command's `config` parameter into flags: those named, or else all of them."""
    settings = [setting for setting in fields(Config) if not names or setting.name in names]

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @wraps(command)
        def run(**given: Any) -> None:
            flags = {setting.name: given.pop(setting.name) for setting in settings}
            command(config=Config.parse(flags, os.environ), **given)

        own = [p for p in inspect.signature(command).parameters.values() if p.name != "config"]
        parameters = [*own, *(_flag(each.name, each.default, **each.metadata) for each in settings)]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {each.name: each.annotation for each in parameters}
        return run

    return decorate


def _flag(name: str, default: Any, metavar: str, help: str, parse: object) -> inspect.Parameter:
    """The flag arrives as text, or as None if it is absent, and `Config` checks it."""
    if isinstance(default, bool):
        default = "on" if default else "off"
    elif default and metavar == "SIZE":
        default = format_size(default)
    option = typer.Option(
        help=help if default is None else f"{help} Default: {default}.",
        metavar=metavar or None,
        rich_help_panel=f"Settings (each is also {ENV_PREFIX}<FLAG>)",
    )
    kind = str | None if metavar else bool | None
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind, option]
    )
