"""This module lays out --help. Typer's own tables cut long flags short in a narrow terminal."""

from collections import defaultdict
from typing import Any

from typer.core import TyperCommand


class PlainHelpCommand(TyperCommand):
    """This command lists its flags as wrapped text, under the headings that they ask for."""

    def format_help(self, ctx: Any, formatter: Any) -> None:
        self.format_usage(ctx, formatter)
        self.format_help_text(ctx, formatter)
        sections = defaultdict(list)
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                default = "Arguments" if parameter.param_type_name == "argument" else "Options"
                heading = getattr(parameter, "rich_help_panel", None) or default
                sections[heading].append(record)
        for heading, records in sections.items():
            with formatter.section(heading):
                formatter.write_dl(records, col_max=26)
