"""Runs a file or a module as the `python` command does."""

import builtins
import functools
import importlib.machinery
import pkgutil
import runpy
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

#: What `python -m` calls. Unlike `run_module`, it leaves the module in place for exit handlers.
_RUN_AS_MAIN = vars(runpy)["_run_module_as_main"]


def run_module(command: list[str]) -> int:
    _set_up(command, str(Path.cwd()))
    return _run(lambda: _RUN_AS_MAIN(command[0]))


def run_file(command: list[str]) -> int:
    path = Path(command[0]).absolute()
    if pkgutil.get_importer(str(path)):  # a folder or an archive
        _set_up(command, str(path))
        return _run(lambda: _RUN_AS_MAIN("__main__", alter_argv=False))
    try:
        source = path.read_bytes()
    except OSError as error:
        print(f"ebbtide run: cannot open {path}: {error.strerror}", file=sys.stderr)
        return 2
    names = _set_up(command, str(path.resolve().parent))
    loader = importlib.machinery.SourceFileLoader("__main__", str(path))
    names.update(__file__=str(path), __cached__=None, __loader__=loader)
    return _run(lambda: exec(compile(source, str(path), "exec", dont_inherit=True), names))


def _set_up(command: list[str], first_path: str) -> dict[str, Any]:
    sys.argv[:] = command
    if not sys.flags.safe_path:
        sys.path[0] = first_path
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    return vars(main)


def _run(work: Callable[[], object]) -> int:
    """An exception goes on to the interpreter, which knows the exit status for each kind."""
    try:
        work()
    except BaseException:
        sys.excepthook = functools.partial(_without_own_frames, sys.excepthook)
        raise
    return 0


def _without_own_frames(
    hook: Callable[..., object],
    kind: type[BaseException],
    error: BaseException,
    trace: types.TracebackType | None,
) -> None:
    frame = trace
    while frame:
        if frame.tb_frame.f_globals is globals():
            trace = frame.tb_next
        frame = frame.tb_next
    hook(kind, error.with_traceback(trace), trace)
