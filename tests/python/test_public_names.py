"""What is public is kept for good. So it changes only on purpose, and the manual names it."""

import dataclasses
import inspect
import pickle
import re
import traceback
from pathlib import Path

import ebbtide
import pytest
from ebbtide import hf, moe
from ebbtide._trace.report import Advice, DeviceReport, DeviceRoleReport, Report, RoleReport

MODULES = (ebbtide, hf, moe, moe.megatron, moe.mindspeed)
REPORTS = (Report, RoleReport, DeviceReport, DeviceRoleReport, Advice)
LISTED = Path(__file__).parent / "data" / "public-names.txt"
MANUAL = Path(__file__).parents[2] / "docs"


def arguments(function):
    def shown(argument):
        default = argument.default
        plain = default is None or isinstance(default, int | float | str | tuple)
        if not (plain or default is argument.empty):
            argument = argument.replace(default=...)
        return argument.replace(annotation=argument.empty)

    every = inspect.signature(function).parameters.values()
    public = [shown(a) for a in every if a.name != "self" and not a.name.startswith("_")]
    return str(inspect.Signature(public)).replace("Ellipsis", "...")


def described(name, value):
    if inspect.isfunction(value) or (inspect.isclass(value) and "__init__" in vars(value)):
        yield name + arguments(value)
    else:
        yield name
    if inspect.isclass(value):
        for member, item in vars(value).items():
            is_inherited = any(hasattr(base, member) for base in value.__bases__)
            is_field = dataclasses.is_dataclass(value) and member in value.__dataclass_fields__
            if not (member.startswith("_") or is_inherited or is_field):
                yield from described(f"{name}.{member}", item)


def public_names():
    for module in MODULES:
        for name in module.__all__:
            yield from described(f"{module.__name__}.{name}", getattr(module, name))
    for report in REPORTS:
        yield from described(report.__name__, report)


def test_the_public_names_are_the_listed_ones():
    assert sorted(public_names()) == LISTED.read_text().splitlines()


def test_the_manual_names_them_all():
    words = set(re.findall(r"\w+", " ".join(page.read_text() for page in MANUAL.rglob("*.md"))))
    names = {line.partition("(")[0].rpartition(".")[2] for line in public_names()}
    assert names - words - {report.__name__ for report in REPORTS} == set()


@pytest.mark.parametrize("name", ["Error", "BudgetError", "StorageError"])
def test_an_error_prints_with_its_public_name(name):
    error = getattr(ebbtide, name)("why")
    assert traceback.format_exception_only(error) == [f"ebbtide.{name}: why\n"]
    assert type(pickle.loads(pickle.dumps(error))) is type(error)
