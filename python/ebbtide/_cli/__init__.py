"""The `ebbtide` command."""

import argparse
import importlib
import inspect
import sys
from collections.abc import Sequence

from .._base.errors import Error

#: Each module has `add_arguments` and `run`. The first line of its docstring is the help.
_COMMANDS = ("run", "doctor", "plan")


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    # The others import PyTorch, which `run` leaves to its script.
    options = _parser(["run"] if "run" in arguments[:1] else _COMMANDS).parse_args(arguments)
    try:
        outcome = options.run(options)
    except (Error, OSError, ValueError) as error:
        print(f"ebbtide {options.command}: {error}", file=sys.stderr)
        return 1
    return int(outcome() if callable(outcome) else outcome)  # a script's errors are its own


def _parser(names: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ebbtide",
        description="Train models inside a memory budget that they do not fit.",
        allow_abbrev=False,
    )
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name in names:
        command = importlib.import_module(f".{name}", __name__)
        description = inspect.getdoc(command) or ""
        subparser = subparsers.add_parser(
            name,
            help=description.partition("\n")[0],
            description=description,
            allow_abbrev=name != "run",  # or a script's own options might be taken for ours
        )
        subparser.set_defaults(run=command.run)
        command.add_arguments(subparser)
    return parser
