"""Every function that a file named *_cases.py in this folder registers with `@case`.

`make test-gpu` runs them all on a GPU, and `make test` on the rig. They use no test framework,
since a machine with a GPU may have none.
"""

import contextlib
import functools
import importlib
from pathlib import Path

CASES = {}
#: The names of those that `make test` leaves out to save time.
THOROUGH = set()


def case(*variants, thorough=(), applies=True):
    """Registers a function once, or once with each variant as its argument.

    `thorough` has further variants, or is True for all of the function. Unless it `applies` to this
    vendor, it is left out.
    """
    further = () if thorough is True else tuple(thorough)

    def register(function):
        def add(name, run, is_thorough):
            assert name not in CASES, f"two cases are named {name}"
            CASES[name] = run
            if is_thorough or thorough is True:
                THOROUGH.add(name)

        for i, variant in enumerate(variants + further):
            run = functools.partial(function, variant)
            add(f"{function.__name__}[{variant}]", run, i >= len(variants))
        if not variants + further:
            add(function.__name__, function, False)
        return function

    return register if applies else lambda function: function


def all_cases():
    for path in sorted(Path(__file__).parent.glob("*_cases.py")):
        importlib.import_module(path.stem)
    return CASES


@contextlib.contextmanager
def raises(kind, words):
    try:
        yield
    except kind as error:
        message = str(error)
    else:
        message = "nothing was raised"
    assert words in message, message
