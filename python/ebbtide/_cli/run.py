"""Run a Python script or module, unedited, within a memory budget.

It gives the bits that it gives under `python`. At its end the report is printed on stderr.
"""

import argparse
import functools
import importlib
import sys
from collections.abc import Callable
from pathlib import Path

from .._base.errors import Error
from .._base.imports import after_import
from . import script


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (SCRIPT | -m MODULE) [its arguments]"
    add = parser.add_argument
    add("--memory", metavar="SIZE", help="such as 8GiB (default: 80%% of what is available)")
    add("--device-memory", metavar="SIZE", help="for a GPU (default: 90%% of what is free)")
    add("--path", metavar="FOLDER", action="append", help="for swap space; repeat it to stripe")
    add("--margin", metavar="SIZE", help="the part of each budget to keep free")
    add("--picture", metavar="FILE", type=Path, help="draw the last step as SVG")
    add("--chunk-loss", action="store_true", help="compute a language model's loss in slices")
    add("-m", dest="module", nargs=argparse.REMAINDER, help="a module, and its arguments")
    add("script", nargs=argparse.REMAINDER, help="a file, and its arguments")


def run(options: argparse.Namespace) -> Callable[[], int]:
    is_module = options.module is not None
    command = [*(options.module or ()), *options.script]
    command = command[1:] if command[:1] == ["--"] else command
    if not command:
        raise ValueError("name a script or a module, as in: ebbtide run --memory 8GiB train.py")
    if options.picture:
        options.picture = options.picture.absolute()  # the script may change the folder
        if not options.picture.parent.is_dir():
            raise ValueError(f"--picture needs a folder that exists: {options.picture.parent}")
    options.path = options.path and [
        Path(folder).expanduser().absolute() for folder in options.path
    ]
    after_import("torch", functools.partial(_supervise, options))
    return functools.partial(script.run_module if is_module else script.run_file, command)


def _supervise(options: argparse.Namespace) -> None:
    try:
        importlib.import_module(".supervisor", __package__).Supervisor(options)
    except (Error, OSError, ValueError) as error:
        sys.exit(f"ebbtide run: {error}")  # which no `except ImportError` in the script hides
