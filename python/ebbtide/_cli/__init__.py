"""The `ebbtide` command."""

import argparse
import inspect
import sys
from collections.abc import Sequence

from .._base.errors import Error
from . import doctor, plan

#: Each has `add_arguments` and `run`. The first line of its docstring is the help.
_COMMANDS = {"doctor": doctor, "plan": plan}


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        return int(_COMMANDS[options.command].run(options))
    except (Error, OSError, ValueError) as error:
        print(f"ebbtide {options.command}: {error}", file=sys.stderr)
        return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ebbtide", description="Train models inside a memory budget that they do not fit."
    )
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in _COMMANDS.items():
        description = inspect.getdoc(command) or ""
        summary = description.partition("\n")[0]
        command.add_arguments(subparsers.add_parser(name, help=summary, description=description))
    return parser
