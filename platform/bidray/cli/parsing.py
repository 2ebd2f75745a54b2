"""Split a command line into its command and the raw values of that command's parameters."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import typer
from typer.core import TyperGroup

from bidray_envs.errors import BidrayError, unknown


@dataclass(frozen=True)
class ParsedCommand:
    names: list[str]  # such as ["pacing", "tune"]
    values: dict[Any, list[Any]]  # by typer parameter, for those that were given; a flag's value is a bool


class StrictGroup(TyperGroup):
    """Rejects a repeated single-valued option on any command below it. typer would keep only the last value."""

    def resolve_command(self, ctx: Any, args: list[str]) -> tuple[Any, Any, list[str]]:
        _, command, arguments = _find_command(self, args)
        if not isinstance(command, TyperGroup):
            _parse_values(command, arguments)
        return super().resolve_command(ctx, args)


def parse_command(app: typer.Typer, arguments: Sequence[str]) -> ParsedCommand:
    """Validate `arguments` as `app` would, without running the command."""
    names, command, remainder = _find_command(typer.main.get_command(app), arguments)
    if isinstance(command, TyperGroup):
        raise unknown("command", remainder[0] if remainder else "", command.commands)
    try:
        command.make_context(names[-1], list(remainder), help_option_names=[])
    except Exception as error:  # typer keeps its parser's error classes private
        if not hasattr(error, "format_message"):
            raise
        raise BidrayError(f"`bidray {' '.join(names)}` would refuse this: {error.format_message()}") from None
    return ParsedCommand(names, _parse_values(command, remainder))


def _find_command(command: Any, arguments: Sequence[str]) -> tuple[list[str], Any, list[str]]:
    """Descend through the groups that `arguments` name. Return the names, the command and its arguments."""
    names: list[str] = []
    remainder = list(arguments)
    while isinstance(command, TyperGroup) and remainder and remainder[0] in command.commands:
        names.append(remainder.pop(0))
        command = command.commands[names[-1]]
    return names, command, remainder


def _parse_values(command: Any, arguments: Sequence[str]) -> dict[Any, list[Any]]:
    # Resilient parsing leaves usage errors to typer's own pass, which reports them with the usage line.
    context = typer.Context(command, resilient_parsing=True, **command.context_settings)
    raw_values, _, occurrences = command.make_parser(context).parse_args(list(arguments))
    values = {}
    for parameter, count in Counter(occurrences).items():
        value = raw_values[parameter.name]
        if count > 1 and not parameter.multiple and (parameter.secondary_opts or not parameter.is_flag):
            spelling = "/".join([*parameter.opts, *parameter.secondary_opts])
            raise BidrayError(f"{spelling} was given {count} times, but takes one value; pass it once")
        if value is not None:
            values[parameter] = list(value) if isinstance(value, list | tuple) else [value]
    return values
