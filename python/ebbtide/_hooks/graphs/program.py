"""Cuts the Python function that a compiler has generated into steps, one for each statement.

That function only allocates tensors, calls kernels on them and drops them. The kernels are left as
they are, so their results cannot change.
"""

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType

from ..._base import torch_private

#: The variables in which a step leaves a result, and in which it finds an `ExitStack`.
RESULT, SCOPES = "_ebbtide_result", "_ebbtide_scopes"
# A tensor that so many kernels in a row do not use may leave. That is more than a transformer's
# layer has, so the scratch that each layer takes over from the last stays.
_IDLE_KERNELS = 32
_LIST_PARAMETERS = ("args", "args_list")
_NOT_STRAIGHT = (ast.Return, ast.Global, ast.With, ast.Yield, ast.Lambda, ast.FunctionDef)


@dataclass(slots=True)
class Step:
    code: CodeType
    #: The variables whose elements it may need.
    uses: Sequence[str]
    #: It puts some of them into a container, through which later steps may use them.
    hands_on: bool
    #: Its kernel's threads add to the same elements, in whatever order they get there.
    races: bool
    #: Which of the function's results it makes.
    result_index: int | None
    #: After it, these variables are not needed again, and these not for a while.
    finished: list[str] = field(default_factory=list)
    idle: list[str] = field(default_factory=list)


@dataclass(slots=True)
class Program:
    #: The name of the list of inputs.
    parameter: str
    steps: list[Step]
    result_count: int


@dataclass(slots=True)
class _Statement:
    node: ast.stmt
    result_index: int | None = None
    reads: list[str] = field(init=False)
    writes: list[str] = field(init=False)

    def __post_init__(self) -> None:
        self.reads, self.writes = (_names(self.node, kind) for kind in (ast.Load, ast.Store))


def cut(source: str, name: str, file_name: str) -> Program | None:
    """None unless the last function of this name runs straight from a list to a tuple."""
    module = ast.parse(source)
    found = [n for n in ast.walk(module) if getattr(n, "name", None) == name]
    if not (found and isinstance(function := found[-1], ast.FunctionDef)):
        return None
    parameters = [parameter.arg for parameter in function.args.args if parameter.arg != "self"]
    *body, last = _without_scopes(function.body)
    if not (
        len(parameters) == 1
        and parameters[0] in _LIST_PARAMETERS
        and isinstance(last, ast.Return)
        and isinstance(last.value, ast.Tuple | ast.List)
        and not any(isinstance(node, _NOT_STRAIGHT) for part in body for node in ast.walk(part))
    ):
        return None
    statements = _with_results(list(map(_Statement, body)), last.value.elts)
    steps = _steps(statements, set(_racing_kernels(module)), file_name)
    return Program(parameters[0], steps, len(last.value.elts))


def _racing_kernels(module: ast.Module) -> Iterator[str]:
    """Not those that also keep a sum for each thread, which one thread would round otherwise."""
    for node in module.body:
        text = ast.unparse(node.value) if isinstance(node, ast.Assign) else ""
        if torch_private.CPU_ATOMIC.search(text) and torch_private.THREADS_SUM not in text:
            yield from _names(node, ast.Store)


def _names(node: ast.AST, kind: type[ast.expr_context]) -> list[str]:
    names = (n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, kind))
    return list(dict.fromkeys(names))


def _without_scopes(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Opens the blocks that select a device. Any other stays, and so keeps the function whole: it
    may select another stream."""
    for node in body:
        scope = ", ".join(map(ast.unparse, node.items)) if isinstance(node, ast.With) else ""
        if isinstance(node, ast.With) and torch_private.DEVICE_SCOPE in scope:
            yield _parsed(f"{SCOPES}.enter_context({scope})", node)
            yield from node.body
            if not isinstance(node.body[-1], ast.Return):
                yield _parsed(f"{SCOPES}.close()", node)
        else:
            yield node


def _parsed(text: str, place: ast.stmt | ast.expr) -> ast.stmt:
    return ast.increment_lineno(ast.parse(text), place.lineno - 1).body[0]


def _called(node: ast.AST | None) -> str:
    return node.func.id if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) else ""


def _viewed(node: ast.AST | None) -> str | None:
    """The variable whose memory this expression merely names."""
    if isinstance(node, ast.Call) and _called(node) == torch_private.VIEW_FUNCTION:
        return _viewed(node.args[0])
    return node.id if isinstance(node, ast.Name) else None


def _with_results(body: list[_Statement], results: list[ast.expr]) -> list[_Statement]:
    """Each result is made as soon as no later statement names its memory."""
    owners: dict[str, str] = {}
    made_at: dict[str, int] = {}
    last_named_at: dict[str, int] = {}
    for index, statement in enumerate(body):
        source = _viewed(getattr(statement.node, "value", None))
        for name in statement.writes:
            made_at[name] = index
            if source in made_at:
                owners[name] = owners.get(source, source)
        for name in (*statement.reads, *statement.writes):
            last_named_at[owners.get(name, name)] = index
    after: list[list[_Statement]] = [[statement] for statement in body]
    for index, result in enumerate(results):
        made = _Statement(_parsed(f"{RESULT} = {ast.unparse(result)}", result), index)
        subjects = [viewed] if (viewed := _viewed(result)) else made.reads
        places = [last_named_at.get(owners.get(name, name), 0) for name in subjects]
        after[max([0, *places, *(made_at.get(name, 0) for name in made.reads)])].append(made)
    return [statement for group in after for statement in group]


def _steps(statements: list[_Statement], racing: set[str], file_name: str) -> list[Step]:
    variables = {name for statement in statements for name in statement.writes} - {RESULT}
    steps = [_step(statement, variables, racing, file_name) for statement in statements]
    named_later: set[str] = set()
    next_use: dict[str, int] = {}
    kernels = 0  # from the end
    for statement, step in zip(reversed(statements), reversed(steps), strict=True):
        if step.result_index is not None:
            step.finished = [name for name in step.uses if name not in named_later]
        for name in dict.fromkeys((*step.uses, *statement.writes)):
            if kernels - next_use.get(name, kernels) > _IDLE_KERNELS:
                step.idle.append(name)
        for name in statement.writes:
            next_use.pop(name, None)
        value = getattr(statement.node, "value", None)
        kernels += bool(step.uses) and isinstance(value, ast.Call) and not _viewed(value)
        next_use.update(dict.fromkeys(step.uses, kernels))
        named_later.update(statement.reads, _names(statement.node, ast.Del))
    return steps


def _step(statement: _Statement, variables: set[str], racing: set[str], file_name: str) -> Step:
    node, value = statement.node, getattr(statement.node, "value", None)
    checks_shapes = _called(value).startswith(torch_private.SHAPE_CHECK)
    # A compound statement may read what it has made, or make it only sometimes.
    own = statement.writes if hasattr(node, "body") else ()
    uses = [name for name in statement.reads if name in variables and name not in own]
    hands_on = isinstance(node, ast.Assign) and (
        isinstance(value, ast.List | ast.Tuple | ast.Dict)
        or isinstance(node.targets[0], ast.Subscript | ast.Attribute)
    )
    code = compile(ast.Module([node], []), file_name, "exec", dont_inherit=True)
    races = not racing.isdisjoint(statement.reads)
    return Step(code, () if checks_shapes else uses, hands_on, races, statement.result_index)
